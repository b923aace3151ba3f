"""The collectives that users call inside `per_device`.

Each takes an axis of the mesh, or a tuple of axes with the major first, and acts within the groups
of devices that differ only along those. `x` is a tensor, or a nest of tensors.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives.markers import current_mesh, mark
from tf_dtensor_rewrite.errors import LayoutError, UnsupportedError, suggestion
from tf_dtensor_rewrite.graph.per_device import Marker
from tf_dtensor_rewrite.layouts import Axes, Mesh

Axis = str | Sequence[str]

_REDUCTIONS = {"sum": "Add", "mean": "Add", "max": "Max", "min": "Min", "any": "Any", "all": "All"}


def axis_size(axis: Axis) -> int:
    """The number of devices along the axis, as a Python integer."""
    mesh, axes = _resolve("axis_size", axis)
    return mesh.count(axes)


def axis_index(axis: Axis) -> tf.Tensor:
    """This device's place along the axis, as an int32 scalar."""
    return mark(Marker("axis_index", *_resolve("axis_index", axis)))


def all_reduce(x: Any, axis: Axis, op: str = "sum") -> Any:
    """Gives every device the "sum", "mean", "max", "min", "any" or "all" of the group's values."""
    mesh, axes = _resolve("all_reduce", axis)
    if op not in _REDUCTIONS:
        raise ValueError(f"The op of all_reduce is one of {list(_REDUCTIONS)}, not {op!r}.")

    def reduce(value: tf.Tensor) -> tf.Tensor:
        _check_dtype("all_reduce", op, value.dtype)
        total = mark(Marker("all_reduce", mesh, axes, reduction=_REDUCTIONS[op]), value)
        return total / mesh.count(axes) if op == "mean" else total

    return _each(reduce, x)


def all_gather(x: Any, axis: Axis, dim: int = 0) -> Any:
    """Gives every device the group's values, concatenated along a dimension."""
    mesh, axes = _resolve("all_gather", axis)
    return _each(lambda v: mark(Marker("all_gather", mesh, axes, join=_dim(v, dim)), v), x)


def reduce_scatter(x: Any, axis: Axis, dim: int = 0) -> Any:
    """Sums the group's values, and gives the i-th device the i-th part of a dimension."""
    mesh, axes = _resolve("reduce_scatter", axis)

    def reduce(value: tf.Tensor) -> tf.Tensor:
        _check_dtype("reduce_scatter", "sum", value.dtype)
        return mark(Marker("reduce_scatter", mesh, axes, split=_dim(value, dim)), value)

    return _each(reduce, x)


def all_to_all(x: Any, axis: Axis, split_dim: int, concat_dim: int) -> Any:
    """Gives the i-th device the i-th part of each value's `split_dim`, along `concat_dim`."""
    mesh, axes = _resolve("all_to_all", axis)

    def swap(value: tf.Tensor) -> tf.Tensor:
        join, split = _dim(value, concat_dim), _dim(value, split_dim)
        return mark(Marker("all_to_all", mesh, axes, join=join, split=split), value)

    return _each(swap, x)


def permute(x: Any, axis: Axis, pairs: Iterable[tuple[int, int]]) -> Any:
    """Sends values from place to place along the axis. A device that is sent none gets zeros.

    Args:
        pairs: The (source, destination) of each transfer. No place is twice a source, or twice a
            destination. A ring of n devices is `[(i, (i + 1) % n) for i in range(n)]`.
    """
    mesh, axes = _resolve("permute", axis)
    moves = tuple(sorted((operator.index(a), operator.index(b)) for a, b in pairs))
    count = mesh.count(axes)
    for role, places in zip(("source", "destination"), zip(*moves)):
        if len(set(places)) < len(places) or not set(places) <= set(range(count)):
            raise ValueError(
                f"Each {role} of permute must be a different place from 0 to {count - 1}, but "
                f"the pairs are {list(moves)}."
            )
    return _each(lambda value: mark(Marker("permute", mesh, axes, pairs=moves), value), x)


def _each(function: Any, x: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: function(tf.convert_to_tensor(leaf)), x)


def _resolve(collective: str, axis: Axis) -> tuple[Mesh, Axes]:
    if (mesh := current_mesh()) is None:
        raise UnsupportedError(
            f"dr.collectives.{collective} was called outside dr.per_device. Elsewhere tensors are "
            "whole: use TensorFlow's own ops, such as tf.reduce_sum, or dr.relayout."
        )
    axes = tuple(axis) if isinstance(axis, list | tuple) else (axis,)
    for name in axes:
        if not isinstance(name, str) or name not in mesh.axes:
            raise LayoutError(
                f"Unknown axis {name!r} in {collective}: the mesh has {list(mesh.axes)}."
                f"{suggestion(str(name), mesh.axes)}"
            )
    if len(set(axes)) < len(axes):
        raise LayoutError(f"{collective} names an axis twice in {axes}.")
    return mesh, axes


def _dim(value: tf.Tensor, dim: int) -> int:
    rank = value.shape.rank or 0
    if not -rank <= operator.index(dim) < rank:
        raise LayoutError(
            f"A tensor of shape {value.shape} has no dimension {dim}. To stack the devices' values "
            "along a new one, add it first, as in x[None]."
        )
    return operator.index(dim) % rank


def _check_dtype(collective: str, op: str, dtype: tf.DType) -> None:
    if op in ("any", "all"):
        fits = dtype.is_bool
    else:
        fits = dtype.is_floating or dtype.is_integer or (dtype.is_complex and op in ("sum", "mean"))
    if not fits:
        raise UnsupportedError(f"{collective} cannot take the {op!r} of {dtype.name} values.")
