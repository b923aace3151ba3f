"""Runs a scatter or a slice assignment on a sharded variable, outside any function.

Each runs as a small partitioned function. Its indices and values are arguments, so that one
program serves all updates of one shape.
"""

import functools
import inspect
from collections.abc import Hashable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.runtime.arguments import Arguments
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor
from tf_dtensor_rewrite.tf_private import SLICE_ASSIGN, BaseResourceVariable

SPARSE_UPDATES = (*(name for name in vars(BaseResourceVariable) if "scatter" in name), SLICE_ASSIGN)
"""The names of the methods of a variable that update a part of it."""


class _Slices(NamedTuple):
    """The parts of an IndexedSlices."""

    values: Any
    indices: Any


def update_partitioned(
    variable: tf.Variable, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    given = _signature(method).bind(variable, *args, **kwargs).arguments
    operands = {
        name: _as_operand(name, value, variable.dtype)
        for name, value in given.items()
        if name not in ("self", "name")
    }
    _function(method, Arguments((), operands).key)(variable, operands)


@functools.cache
def _signature(method: str) -> inspect.Signature:
    return inspect.signature(getattr(BaseResourceVariable, method))


def _as_operand(name: str, value: Any, dtype: tf.DType) -> Any:
    """Python's numbers and lists become tensors. Otherwise each would be traced as a constant."""
    if isinstance(value, ShardedTensor):
        return value
    if isinstance(value, tf.IndexedSlices):  # As an argument, it would need a value for each index.
        values = _as_operand("updates", value.values, dtype)
        return _Slices(values, _as_operand("indices", value.indices, dtype))
    if name in ("updates", "value"):
        return tf.convert_to_tensor(value, dtype)
    if name in ("indices", "begin", "end", "strides"):
        return as_indices(value)
    return value


def as_indices(indices: Any) -> tf.Tensor:
    """An empty list would become a tensor of floats."""
    return tf.convert_to_tensor(indices, dtype_hint=None if tf.nest.flatten(indices) else tf.int32)


@functools.lru_cache(maxsize=64)
def _function(method: str, operand_types: Hashable) -> Function:
    """One function for each set of shapes, so that those not used for long are freed."""

    def update(variable: tf.Variable, operands: dict[str, Any]) -> None:
        given = {
            name: tf.IndexedSlices(*value) if isinstance(value, _Slices) else value
            for name, value in operands.items()
        }
        getattr(BaseResourceVariable, method)(variable, name=None, **given)

    return Function(tf.function(update, autograph=False))
