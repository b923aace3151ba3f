"""Keeps the ops that we build within the ranks that TensorFlow's kernels take.

A user's graph may hold tensors of any rank: the gradient of a rank-5 `tile` reshapes to rank 10.
`Reshape` and `Sum` take that, but the `Slice` that cuts out a block does not. So the builder asks
here before it emits an op. An op that treats each dimension apart is applied to one dimension at a
time, with the dimensions before it merged into one, and those after it into another:

    Slice(x: [2, 2, 2, 2, 6, 2, 2, 2, 2], rows 0 to 3 of dimension 4)
    ->  Reshape(Slice(Reshape(x, [16, 6, 16]), rows 0 to 3), [2, 2, 2, 2, 3, 2, 2, 2, 2])

An op that broadcasts has its operands broadcast in that way, and then runs on flat vectors.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_dtensor_rewrite.graph import ops
from tf_dtensor_rewrite.graph.ir import Value
from tf_dtensor_rewrite.graph.selection import GRADIENT, Selection, known_entries, select

if TYPE_CHECKING:
    from tf_dtensor_rewrite.graph.builder import Builder

_BROADCAST_LIMIT = 5
"""The highest rank at which arithmetic broadcasts, after alike dimensions have been merged."""

_Size = int | Value
"""A size or an index: a number if it is known now, and otherwise an int64 scalar."""

_Attrs = Mapping[str, Any]


def in_lower_rank(b: Builder, op: str, inputs: Sequence[Value], attrs: _Attrs) -> Value | None:
    """Builds the op's result from ops of lower rank. None if the kernel takes the op as it is."""
    if op in _LIMITS:
        limit, build = _LIMITS[op]
        rank = inputs[0].size if op == GRADIENT else max(value.rank for value in inputs)
        return build(b, op, inputs, attrs) if rank > limit else None
    if op == "BroadcastTo" and _broadcasts_too_much(inputs[0].shape, known_entries(inputs[1])):
        return _broadcast(b, inputs[0], _entries(b, inputs[1]))
    if _is_binary(op) and _broadcasts_too_much(inputs[0].shape, inputs[1].shape):
        return _on_vectors(b, op, inputs, attrs)
    return None


@functools.cache
def _is_binary(op: str) -> bool:
    """TensorFlow declares its broadcasting arithmetic and comparisons as `z = op(x, y)`."""
    signature = ops.op_def(op)
    return [arg.name for arg in (*signature.input_arg, *signature.output_arg)] == ["x", "y", "z"]


def _broadcasts_too_much(left: Sequence[Any] | None, right: Sequence[Any] | None) -> bool:
    """A kernel merges neighbouring dimensions that broadcast alike. Are too many still left?"""
    if left is None or right is None or max(len(left), len(right)) <= _BROADCAST_LIMIT:
        return False
    dims = itertools.zip_longest(left[::-1], right[::-1], fillvalue=1)
    patterns = [(m == 1, n == 1) for m, n in dims if (m, n) != (1, 1)]
    return len(list(itertools.groupby(patterns))) > _BROADCAST_LIMIT


def _entries(b: Builder, vector: Value) -> list[_Size]:
    known = known_entries(vector) or []
    if None not in known:
        return [entry or 0 for entry in known]
    measured = b.Unpack(b.cast(vector, tf.int64), num=len(known))
    return [value if entry is None else entry for entry, value in zip(known, measured)]


def _sizes(b: Builder, x: Value) -> list[_Size]:
    return _entries(b, b.shape(x))


def _vector(b: Builder, entries: Sequence[_Size]) -> Value:
    return b.Pack(entries) if any(isinstance(e, Value) for e in entries) else b.const(entries)


def _merged(b: Builder, sizes: Sequence[_Size], dim: int) -> Value:
    """The shape that has one size for all dimensions before `dim`, and one for all after it."""

    def product(run: Sequence[_Size]) -> _Size:
        known = math.prod(size for size in run if isinstance(size, int))
        measured = [size for size in run if isinstance(size, Value)]
        return functools.reduce(b.Mul, measured, known) if measured else known

    before, after = product(sizes[:dim]), product(sizes[dim + 1 :])
    return _vector(b, [before, sizes[dim], after])


def _view(b: Builder, x: Value, dim: int) -> Value:
    return b.Reshape(x, _merged(b, _sizes(b, x), dim))


def _unview(b: Builder, view: Value, like: Value, dim: int) -> Value:
    """Undoes `_view(like, dim)`, after an op that may have changed the size of the middle."""
    sizes = _sizes(b, like)
    sizes[dim] = _sizes(b, view)[1]
    return b.Reshape(view, _vector(b, sizes))


def _slice(b: Builder, op: str, inputs: Sequence[Value], attrs: _Attrs) -> Value:
    x, begin, size = inputs
    for dim, (start, count) in enumerate(zip(_entries(b, begin), _entries(b, size))):
        if start != 0 or count not in (-1, x.sizes[dim]):
            bounds = _vector(b, [0, start, 0]), _vector(b, [-1, count, -1])
            x = _unview(b, b.Slice(_view(b, x, dim), *bounds), x, dim)
    return x


def _pad(b: Builder, op: str, inputs: Sequence[Value], attrs: _Attrs) -> Value:
    x, paddings, *fill = inputs
    margins = _entries(b, b.reshape(paddings, [2 * x.rank]))
    for dim, (before, after) in enumerate(zip(margins[::2], margins[1::2])):
        if before != 0 or after != 0:
            table = b.reshape(_vector(b, [0, 0, before, after, 0, 0]), [3, 2])
            x = _unview(b, b.op(op, _view(b, x, dim), table, *fill), x, dim)
    return x


def _reverse(b: Builder, op: str, inputs: Sequence[Value], attrs: _Attrs) -> Value | None:
    x, axes = inputs
    if axes.const is None:
        return None
    for dim in axes.const.ravel() % x.rank:
        x = _unview(b, b.ReverseV2(_view(b, x, dim), [1]), x, dim)
    return x


def _strided_op(b: Builder, op: str, first: Value, indices: range, *last: Value) -> Value:
    """A strided op that takes these indices of the middle of three dimensions."""
    indices = indices or range(0)
    bounds = [0, indices.start, 0], [0, indices.stop, 0], [1, indices.step, 1]
    end_mask = 0b111 if indices.stop < 0 else 0b101  # A stop of -1 would count from the end.
    return b.op(op, first, *bounds, *last, begin_mask=0b101, end_mask=end_mask)


def _cut(b: Builder, x: Value, dim: int, indices: range) -> Value:
    return _unview(b, _strided_op(b, "StridedSlice", _view(b, x, dim), indices), x, dim)


def _updated(b: Builder, x: Value, cuts: Sequence[tuple[int, range]], new: Value) -> Value:
    """Takes out the part under the first cut, updates it under the others, and puts it back."""
    if not cuts:
        return _broadcast(b, new, _sizes(b, x))
    (dim, indices), *others = cuts
    part = _view(b, _updated(b, _cut(b, x, dim, indices), others, new), dim)
    whole = _strided_op(b, "TensorStridedSliceUpdate", _view(b, x, dim), indices, part)
    return _unview(b, whole, x, dim)


def _with_tensor_rank(b: Builder, part: Value, taken: Selection) -> Value:
    """A value that broadcasts to a slice, without the new axes and with the dropped dimensions."""
    rank = len(taken.result)
    sizes = dict(zip(taken.result, ([1] * rank + _sizes(b, part))[-rank:]))
    return b.Reshape(part, _vector(b, [sizes.get(dim, 1) for dim in range(len(taken.shape))]))


def _strided(b: Builder, op: str, inputs: Sequence[Value], attrs: _Attrs) -> Value | None:
    taken, x = select(op, inputs, attrs), inputs[0]
    if taken is None or taken.late:  # Only the user's own ops have such bounds.
        return None
    if op == "StridedSlice":
        for dim, indices in taken.cuts.items():
            x = _cut(b, x, dim, indices)
        sizes = _sizes(b, x)
        return b.Reshape(x, _vector(b, [1 if d is None else sizes[d] for d in taken.result]))
    if op == GRADIENT:
        x = b.Fill(inputs[0], b.const(0, inputs[4].dtype))
    return _updated(b, x, list(taken.cuts.items()), _with_tensor_rank(b, inputs[4], taken))


def _broadcast(b: Builder, x: Value, sizes: Sequence[_Size]) -> Value:
    x = b.Reshape(x, _vector(b, [1] * (len(sizes) - x.rank) + _sizes(b, x)))
    for dim, size in enumerate(sizes):
        if size not in (x.sizes[dim], 1):
            wider = _sizes(b, x)
            wider[dim] = size
            x = _unview(b, b.BroadcastTo(_view(b, x, dim), _merged(b, wider, dim)), x, dim)
    return x


def _on_vectors(b: Builder, op: str, inputs: Sequence[Value], attrs: _Attrs) -> Value:
    shape = functools.reduce(b.BroadcastArgs, map(b.shape, inputs))
    sizes = _entries(b, shape)
    flat = [b.Reshape(_broadcast(b, x, sizes), [-1]) if x.rank else x for x in inputs]
    return b.Reshape(b.emit(op, flat, dict(attrs))[0], shape)


_Build = Callable[["Builder", str, Sequence[Value], _Attrs], Value | None]

# The highest rank that each kernel takes. Above it, StridedSliceGrad does not even raise an error.
_LIMITS: dict[str, tuple[int, _Build]] = {
    "Slice": (8, _slice),
    "StridedSlice": (8, _strided),
    "StridedSliceGrad": (8, _strided),
    "TensorStridedSliceUpdate": (8, _strided),
    "Pad": (6, _pad),
    "PadV2": (6, _pad),
    "ReverseV2": (8, _reverse),
    "SelectV2": (8, _on_vectors),
}
