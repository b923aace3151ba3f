"""Gathers a sharded weight again for its later uses, so that it can be freed in between.

    w = AllGather(v); y = MatMul(x, w); ...; dx = MatMul(dy, w)
    ->  y = MatMul(x, AllGather(v)); ...; dx = MatMul(dy, AllGather(v))

Each gather is put just before its first user. The scheduler then keeps it from starting early.
"""

import dataclasses
from collections.abc import Mapping

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.grappler_like.schedule.weights import Weights
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune

_KEPT = 3
"""A gathered weight is reused while it is among this many used last, as in the top layers."""


def regather_weights(graph: Graph) -> Graph:
    for node in graph.nodes:
        for region in node.regions:
            regather_weights(region)
    if not (gather_of := Weights.of(graph).gather_of):
        return graph

    b = Builder()
    recent: dict[Node, dict[Value, Value]] = {}  # Copies of each gather's values, oldest first.
    for node in graph.nodes:
        for index, value in enumerate(node.inputs if node not in gather_of else ()):
            if value.node and (gather := gather_of.get(value.node)):
                copies = recent[gather] = recent.pop(gather, {})
                node.inputs[index] = _copy(b, value, gather_of, copies)
                if len(recent) > _KEPT:
                    del recent[next(iter(recent))]
        b.nodes.append(node)
    graph.nodes = b.nodes
    return prune(graph)


def _copy(
    b: Builder, value: Value, gather_of: Mapping[Node, Node], copies: dict[Value, Value]
) -> Value:
    """A value of a gather, made anew unless it is among the copies."""
    node = value.node
    if node is None or node not in gather_of:
        return value
    if value not in copies:
        inputs = [_copy(b, operand, gather_of, copies) for operand in node.inputs]
        copies[value] = (
            b.at(node).add(node.op, inputs, node.attrs, [dataclasses.replace(value)]).output
        )
    return copies[value]
