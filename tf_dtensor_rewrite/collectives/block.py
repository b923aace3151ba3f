"""A device's block of a tensor, as the per-device program sees it: where it lies, and its padding.

All devices hold blocks of one shape. What lies in the padding of a short block is arbitrary, so
whatever could see it must mask it first. Where a sharded dimension has a `Size`, the program
computes the length of the blocks and their mask on each call.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.graph.ops import BLOCK_INDEX
from tf_dtensor_rewrite.layouts import Axes, Layout, Shape, block_size
from tf_dtensor_rewrite.layouts.sizes import Size, granules


class Block(NamedTuple):
    """A local value, with the layout and the shape of the whole tensor that it is part of."""

    value: Value
    layout: Layout
    shape: Shape


def whole_shape(value: Value, layout: Layout | None) -> Shape:
    """The shape for a value's Block: only a sharded dimension keeps its `Size`."""
    if value.symbolic is None or layout is None:
        return value.sizes
    return tuple(dim if axes else n for dim, n, axes in zip(value.dims, value.sizes, layout.dims))


def block_length(b: Builder, size: int | Size, count: int) -> int | Value:
    """The items in each of `count` blocks, padding included."""
    if not isinstance(size, Size):
        return block_size(size, count)
    each = b.FloorDiv(b.size(granules(size) + count - 1), count)
    return each if size.granule == 1 else b.Mul(each, b.size(size.granule))


def block_index(b: Builder, axes: Axes) -> Value:
    """The device's place along the axes, as an int32 scalar. Nothing else tells devices apart."""
    if not axes:
        return b.const(0)
    return b.add(BLOCK_INDEX, (), {"_axes": axes}, [Value(tf.int32, ())]).output


def offset(b: Builder, layout: Layout, shape: Shape, dim: int, dtype: tf.DType = tf.int32) -> Value:
    """The global index of the block's first item along a dimension.

    It is int64 along a dimension that int32 could not index.
    """
    size, axes = shape[dim], layout.dims[dim]
    dtype = tf.int64 if not isinstance(size, Size) and (size or 0) >= 2**30 else dtype
    index = b.cast(block_index(b, axes), dtype)
    return b.Mul(index, block_length(b, size, layout.counts[dim])) if axes else index


def positions(
    b: Builder, layout: Layout, shape: Shape, dim: int, dtype: tf.DType = tf.int32
) -> Value:
    """The global index of each item along a dimension, shaped to broadcast against the block."""
    first = offset(b, layout, shape, dim, dtype)
    length = block_length(b, shape[dim], layout.counts[dim])
    return b.AddV2(b.iota(length, dim, len(shape), first.dtype), first)


def mask_padding(b: Builder, block: Block, fill: Any, dims: Iterable[int] | None = None) -> Value:
    """The block with `fill` in its padding along the dimensions, by default along all."""
    value, layout, shape = block
    uneven = layout.uneven_dims(shape)
    for dim in uneven if dims is None else [dim for dim in dims if dim in uneven]:
        is_real = b.Less(positions(b, layout, shape, dim), b.size(shape[dim]))
        value = b.SelectV2(is_real, value, fill)
    return value


def resize(b: Builder, value: Value, dim: int, size: int) -> Value:
    """Cuts off or pads the end of a dimension."""
    extra = size - value.sizes[dim]
    if extra > 0:
        return b.concat([value, filled(b, value, {dim: extra}, zero(value.dtype))], dim)
    return cut(b, value, {dim: range(size)})


def lengthen(b: Builder, value: Value, dim: int, extra: Value) -> Value:
    """Pads the end of a dimension with a number of items that is known only at run time."""
    sizes = list(b.Unpack(b.shape(value), num=value.rank))
    sizes[dim] = extra
    return b.concat([value, b.Fill(b.Pack(sizes), b.const(zero(value.dtype), value.dtype))], dim)


def window(b: Builder, value: Value, dim: int, start: Any, length: Any) -> Value:
    """A run of items along a dimension, whose bounds may be known only at run time."""
    begin, sizes = [0] * value.rank, [-1] * value.rank
    begin[dim], sizes[dim] = start, length
    return b.Slice(value, b.Pack(begin), b.Pack(sizes))


def cut(b: Builder, value: Value, ranges: dict[int, range]) -> Value:
    """The items at a range of indices along some dimensions."""
    ranges = {d: r for d, r in ranges.items() if r != range(value.sizes[d])}
    if not ranges:
        return value
    if all(r.step == 1 for r in ranges.values()):
        begin = [ranges[d].start if ranges.get(d) else 0 for d in range(value.rank)]
        sizes = [len(ranges[d]) if d in ranges else -1 for d in range(value.rank)]
        return b.Slice(value, *_indices([begin, sizes]))
    bounds, masks = strided_bounds(ranges, value.rank)
    return b.StridedSlice(value, *bounds, **masks)


def strided_bounds(ranges: Mapping[int, range], rank: int) -> tuple[list[Any], dict[str, int]]:
    """The begin, end and strides of a strided op that takes these ranges, and its masks."""
    taken = [ranges.get(dim) or range(0) for dim in range(rank)]
    whole = sum(1 << dim for dim in range(rank) if dim not in ranges)
    # A backward range that ends at index 0 stops at -1, which TensorFlow counts from the end.
    to_start = sum(1 << dim for dim, r in enumerate(taken) if r.stop < 0)
    bounds = [[r.start for r in taken], [r.stop for r in taken], [r.step for r in taken]]
    return list(_indices(bounds)), {"begin_mask": whole, "end_mask": whole | to_start}


def _indices(vectors: list[list[int]]) -> np.ndarray:
    """Index vectors of one dtype, which is int32 unless a dimension is too long for it."""
    table = np.array(vectors, np.int64)
    return table if np.abs(table).max(initial=0) >= 2**31 else table.astype(np.int32)


def filled(b: Builder, like: Value, sizes: dict[int, int], fill: Any) -> Value:
    """A tensor full of `fill`, shaped like another but for some sizes."""
    return b.Fill(b.shape(like, sizes), b.const(fill, like.dtype))


def zero(dtype: tf.DType) -> Any:
    return b"" if dtype == tf.string else 0


def identity(reduction: str, dtype: tf.DType) -> Any:
    """The element that leaves a reduction unchanged. For a sum, -0.0: -0.0 + 0.0 is 0."""
    if reduction == "Add":
        return -0.0 if dtype.is_floating else complex(-0.0, -0.0) if dtype.is_complex else 0
    if reduction == "Max":
        return -np.inf if dtype.is_floating else dtype.min
    if reduction == "Min":
        return np.inf if dtype.is_floating else dtype.max
    return {"Mul": 1, "Any": False, "All": True}[reduction]
