"""Turns each device's `MapRows` back into a loop, which runs on that device alone.

    y = MapRows[f](count, x)      ->      for i in range(count): y[i] = f(x[i])

Unlike a loop of the per-device program it holds no collective, so the devices need not keep in
step: they may have different numbers of rows, and take different branches.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import filled
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.attrs import defaults
from tf_dtensor_rewrite.graph.ops import MAP_ROWS
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import inline
from tf_dtensor_rewrite.rules.row_loops import ROW_FUNCTION, RowFunction
from tf_dtensor_rewrite.tf_private import RUN_ACROSS_DEVICES


def open_row_loops(graph: Graph) -> Graph:
    if not any(node.op == MAP_ROWS for node in graph.walk()):
        return graph
    return rewrite_nodes(graph, lambda b, node: _loop(b, node) if node.op == MAP_ROWS else None)


def _loop(b: Builder, node: Node) -> list[Value]:
    """The loop carries the row's index, the op's operands, a list for each stack, and the sums."""
    function: RowFunction = node.attrs[ROW_FUNCTION]
    length = node.inputs[1].sizes[0]
    items, terms = _split(function.body.results, function.stacked)
    lists = [b.TensorListReserve(v.sizes, length, element_dtype=v.dtype) for v in items]
    carries = [b.const(0), *node.inputs, *lists, *(filled(b, v, {}, 0) for v in terms)]

    cond = Graph([value.like() for value in carries])
    cond.results = [Builder(cond.nodes).at(node).Less(*cond.params[:2])]
    regions = (cond, _body(node, function, carries))
    outputs = [value.like() for value in carries]
    b.add("While", carries, defaults("While") | RUN_ACROSS_DEVICES, outputs, regions)

    lists, sums = _split(outputs[1 + len(node.inputs) :], function.stacked)
    stacks = [
        b.TensorListStack(each, b.const(v.sizes, tf.int32), element_dtype=v.dtype)
        for each, v in zip(lists, items)
    ]
    for stack, output in zip(stacks, node.outputs):
        stack.shape = output.shape
    return stacks + sums


def _body(node: Node, function: RowFunction, carries: Sequence[Value]) -> Graph:
    body = Graph([value.like() for value in carries])
    b = Builder(body.nodes).at(node)
    (index, count, *operands), totals = _split(body.params, 1 + len(node.inputs))
    mapped, shared = _split(operands, function.mapped)
    row = function.body.copy()
    for inner in row.walk():
        inner.device, inner.mesh = node.device, node.mesh
        inner.attrs = inner.attrs | RUN_ACROSS_DEVICES if inner.regions else inner.attrs
    results = inline(b, row, [b.GatherV2(value, index, 0) for value in mapped] + shared)
    totals = [
        b.TensorListSetItem(total, index, v) if total.is_handle else b.AddV2(total, v)
        for total, v in zip(totals, results, strict=True)
    ]
    body.results = [b.AddV2(index, 1), count, *operands, *totals]
    return body


def _split(values: Sequence[Value], count: int) -> tuple[list[Value], list[Value]]:
    return list(values[:count]), list(values[count:])
