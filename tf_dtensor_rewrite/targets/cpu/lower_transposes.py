"""Writes a transpose that leaves the last dimension in place as a gather of whole rows.

    Transpose(x: [2, 3, 64], [1, 0, 2])
    ->  Reshape(GatherV2(Reshape(x, [6, 64]), [0, 3, 1, 4, 2, 5]), [3, 2, 64])

Attention has eight of these in each layer. The kernel of Transpose works out where each item goes,
and shares even a few kilobytes among its threads. That of GatherV2 copies each row in one piece.
Where sizes vary, the program works out the indices itself, by transposing a range of them.

The pass comes after `order_effects`, which would take a gather for an op that may fail.
"""

import functools
import math

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.targets.cpu.placement import is_float32_on_cpu

_MIN_ROW_BYTES = 32
"""A shorter row takes longer to find than to copy."""

_MAX_ROWS = 1 << 14
"""The graph holds an index for each row."""


def lower_transposes(graph: Graph) -> Graph:
    constants = Builder()

    @functools.cache  # Repeated layers share their indices.
    def indices(device: str, outer: Shape, order: tuple[int, ...]) -> Value:
        rows = np.arange(math.prod(outer), dtype=np.int32)
        return constants.on(device).const(rows.reshape(outer).transpose(order))

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op != "Transpose" or not (order := _order_of_rows(node)):
            return None
        x = node.inputs[0]
        if not x.is_static:
            return [_gather_varying_rows(b, x, order)]
        rows = indices(node.device, x.sizes[: len(order)], order)
        matrix = b.view(x, [rows.size, x.size // rows.size])
        return [b.reshape(b.GatherV2(matrix, rows, 0), node.output.sizes)]

    for node in graph.nodes:
        for region in node.regions:
            lower_transposes(region)
    rewrite_nodes(graph, visit, regions=False)
    graph.nodes[:0] = constants.nodes
    return prune(graph) if constants.nodes else graph


def _gather_varying_rows(b: Builder, x: Value, order: tuple[int, ...]) -> Value:
    outer = b.Slice(b.Shape(x, out_type=tf.int64), [0], [len(order)])
    rows = b.Reshape(b.iota(b.Prod(outer, 0), dtype=tf.int64), outer)
    return b.GatherV2(b.Reshape(x, [-1, *x.sizes[len(order) :]]), b.Transpose(rows, order), 0)


def _order_of_rows(transpose: Node) -> tuple[int, ...]:
    """The permutation without its last dimensions that stay. Empty if a gather would not gain."""
    x, order = transpose.inputs[0], transpose.inputs[1].tolist()
    if order is None or x.shape is None or not is_float32_on_cpu(transpose):
        return ()
    order = [dim % x.rank for dim in order]
    while order and order[-1] == len(order) - 1:
        order.pop()
    outer, row = x.sizes[: len(order)], x.sizes[len(order) :]
    if None in row or math.prod(row) * x.dtype.size < _MIN_ROW_BYTES:
        return ()
    if None in outer:
        return () if transpose.origin.jit_compile else tuple(order)
    return tuple(order) if 0 < math.prod(outer) <= _MAX_ROWS else ()
