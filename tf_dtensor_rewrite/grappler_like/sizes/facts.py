"""What is known of a value in terms of symbols, and the assumptions that this rests on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.graph.shapes import common_shape
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, evaluate, is_never_negative, static_shape

MAX_ENTRIES = 32
"""An integer tensor with more items than this is not taken to hold sizes."""


@dataclasses.dataclass(frozen=True)
class Facts:
    """What holds of a value in every call. For a list or an optional, of all its elements.

    Attributes:
        shape: An int, a Size or None for each dimension. None if the rank is unknown.
        entries: The same for each item of a small integer tensor, in row-major order.
        length: That of a list.
        is_empty: Whether this is a container that no tensor has entered.
        has_gaps: Whether a list may lack elements, which then read as zeros.
    """

    shape: Shape | None
    entries: Shape | None = None
    length: int | Size | None = None
    is_empty: bool = False
    has_gaps: bool = False

    @staticmethod
    def of(value: Value) -> Facts:
        """What the graph itself says. Sizes lose their granules, which are for layouts alone."""
        if value.dtype is tf.variant or value.shape is None:
            return Facts(None)
        if value.symbol:
            return Facts((), (Size.of(value.symbol),))
        shape = tuple(size and size + 0 for size in value.dims)
        if not holds_sizes(value.dtype, shape):
            return Facts(shape)
        known = value.partial if value.const is None else tuple(value.const.ravel().tolist())
        return Facts(shape, known)

    @property
    def array(self) -> np.ndarray:
        """The entries in the value's shape."""
        entries = self.entries or [None] * int(np.prod(self.shape or ()))
        return np.array(entries, object).reshape(self.shape or ())

    def either(self, other: Facts) -> Facts:
        """What is sure of a value that may be one or the other."""
        length = self.length if self.length == other.length else None
        has_gaps = self.has_gaps or other.has_gaps
        if self.is_empty or other.is_empty:
            filled = other if self.is_empty else self
            return dataclasses.replace(filled, length=length, has_gaps=has_gaps)
        shape = common_shape(self.shape, other.shape)
        entries = common_shape(self.entries, other.entries) if self.shape == other.shape else None
        return Facts(shape, entries, length, has_gaps=has_gaps)

    def mapped(self, change: Callable[[Size], Any]) -> Facts:
        """The same with something else in place of each Size."""

        def each(sizes: Shape | None) -> Shape | None:
            return sizes and tuple(change(n) if isinstance(n, Size) else n for n in sizes)

        return dataclasses.replace(self, shape=each(self.shape), entries=each(self.entries))

    def as_operand(self, value: Value) -> Value:
        """A value for TensorFlow's shape function, which knows of numbers only."""
        shape = self.shape and static_shape(self.shape)
        operand = Value(value.dtype, shape, value.content, value.const)
        entries = self.entries and static_shape(self.entries)
        if entries is not None and None not in entries:
            operand.const = np.array(entries, value.dtype.as_numpy_dtype).reshape(operand.sizes)
        elif entries and operand.rank <= 1:
            operand.partial = entries
        return operand


def holds_sizes(dtype: tf.DType, shape: Shape | None) -> bool:
    """Whether a tensor is of a type whose entries are followed."""
    if dtype not in (tf.int32, tf.int64) or shape is None or None in static_shape(shape):
        return False
    return bool(np.prod(shape) <= MAX_ENTRIES)


class Guards:
    """The conditions under which a program is right. Whoever calls it checks them first.

    Args:
        may_assume: Whether there is such a caller.

    Attributes:
        sizes: Each of these must not be negative.
    """

    def __init__(self, may_assume: bool) -> None:
        self._may_assume = may_assume
        self.sizes: set[Size] = set()

    def ordered(self, *sizes: Any) -> bool:
        """Whether no size is less than the one before: for sure, or from now on by assumption."""
        if None in sizes:
            return False
        steps = [high - low for low, high in itertools.pairwise(sizes)]
        open_steps = [step for step in steps if not is_never_negative(step)]
        if not all(map(self._can_assume, open_steps)):
            return False
        self.sizes.update(open_steps)
        return True

    def hold(self, values: Mapping[str, int]) -> bool:
        return all(evaluate(size, values) >= 0 for size in self.sizes)

    def _can_assume(self, size: int | Size) -> bool:
        is_checkable = self._may_assume and isinstance(size, Size) and size.is_given
        return is_checkable and evaluate(size, {}) >= 0
