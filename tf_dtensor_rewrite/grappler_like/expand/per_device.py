"""Expands an op inside `per_device`. Its edges vanish, and its collectives become abstract ones.

    b = Tanh(enter(x)); y = leave(all_reduce(b, data))      ->      y = AllReduce(Tanh(x), data)

Along an axis where the operand is the same on all devices, a sum is a product, and nothing is sent.
"""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.block import Block, block_index
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.collectives.routing import Piece, everything
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import ON_EACH_DEVICE
from tf_dtensor_rewrite.graph.per_device import Marker
from tf_dtensor_rewrite.layouts import Axes, Layout


def expand_per_device(b: Builder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    if (marker := Marker.of(node)) is None:
        return _copy(b, node, inputs)
    if marker.kind == "axis_index":
        return [block_index(b, marker.axes)]
    variation, start = node.inputs[0].variation, len(b.nodes)
    result = _expand_marker(b, marker, inputs[0], variation.axes if variation else ())
    abstract.explain(b.nodes[start:], "per_device asks for it")
    return [result]


def _copy(b: Builder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    """The op as it is. In a loop or a branch, each device goes its own way."""
    regions = tuple(region.copy() for region in node.regions)
    attrs = node.attrs | {ON_EACH_DEVICE: True} if regions else node.attrs
    copy = b.add(node.op, inputs, attrs, [value.like() for value in node.outputs], regions)
    for each in Graph(nodes=[copy]).walk():
        for value in itertools.chain(each.outputs, *(region.params for region in each.regions)):
            value.layout = value.variation = value.symbolic = None
    return copy.outputs


def _expand_marker(b: Builder, marker: Marker, x: Value, varying: Axes) -> Value:
    axes = marker.axes
    differing = tuple(axis for axis in axes if axis in varying)
    copies = marker.mesh.count(axes) // marker.mesh.count(differing)
    whole = Layout.replicated(marker.mesh, x.rank)
    match marker.kind, marker.join, marker.split:
        case "enter" | "leave", _, _:
            return _times(b, x, copies)
        case "all_reduce", _, _:
            combined = abstract.all_reduce(b, x, differing, marker.reduction)
            return _times(b, combined, copies) if marker.reduction == "Add" else combined
        case "all_gather", int(join), _:
            return abstract.all_gather(b, x, axes, join)
        case "reduce_scatter", _, int(split) if differing:
            return abstract.reduce_scatter(b, x, axes, split)
        case "reduce_scatter", _, int(split):
            return _times(b, abstract.move_axes(b, x, whole, axes, None, split), copies)
        case "all_to_all", int(join), int(split) if join != split:
            return abstract.move_axes(b, x, whole.with_dim(join, axes), axes, join, split)
        case "all_to_all", int(dim), _:
            return _swap_parts(b, marker, x, dim)
    return _permute(b, marker, x)


def _times(b: Builder, x: Value, count: int) -> Value:
    """The sum of so many copies. Narrow integers wrap around, as they would in the sum."""
    return x if count == 1 else b.Mul(x, b.cast(b.const(count, tf.int64), x.dtype))


def _swap_parts(b: Builder, marker: Marker, x: Value, dim: int) -> Value:
    """An all-to-all that splits and joins one dimension, which becomes [1, n, m] and [n, 1, m]."""
    count, sizes = marker.mesh.count(marker.axes), x.sizes
    parts = b.reshape(x, (*sizes[:dim], 1, count, sizes[dim] // count, *sizes[dim + 1 :]))
    layout = Layout.replicated(marker.mesh, parts.rank).with_dim(dim, marker.axes)
    return b.reshape(abstract.move_axes(b, parts, layout, marker.axes, dim, dim + 1), sizes)


def _permute(b: Builder, marker: Marker, x: Value) -> Value:
    """An exchange, with the devices' values as the blocks of one tensor.

    Neighbours that send equally far share a piece, so a ring has two pieces however long it is.
    """
    block = b.reshape(x, x.sizes or (1,))
    rows, *rest = block.sizes
    shape = (rows * marker.mesh.count(marker.axes), *rest)
    layout = Layout.replicated(marker.mesh, block.rank).with_dim(0, marker.axes)
    pieces = []
    for _, run in itertools.groupby(enumerate(marker.pairs), _offsets):
        pairs = [pair for _, pair in run]
        source, target = (range(first * rows, (first + len(pairs)) * rows) for first in pairs[0])
        pieces.append(Piece(0, (source, *everything(shape[1:])), (target, *everything(shape[1:]))))
    moved = exchange(b, [Block(block, layout, shape)], pieces, layout, shape).value
    return b.reshape(moved, x.sizes)


def _offsets(numbered: tuple[int, tuple[int, int]]) -> tuple[int, int]:
    """Equal for a run of pairs whose sources and destinations both count up."""
    number, (source, destination) = numbered
    return source - number, destination - number
