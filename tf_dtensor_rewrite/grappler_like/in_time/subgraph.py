"""Copies some ops of a graph into a graph of their own, and such a graph back into another."""

import dataclasses
from collections.abc import Container, Iterable, Sequence

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.inference import FOLD_LIMIT
from tf_dtensor_rewrite.graph.ops import RECOMPUTED
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import inline


def operands_of(nodes: Sequence[Node], results: Iterable[Value] = ()) -> list[Value]:
    """What the ops and the results take from other ops, apart from small constants."""
    members = set(nodes)
    read = dict.fromkeys([*(value for node in nodes for value in node.inputs), *results])
    return [value for value in read if value.node not in members and not _is_small_constant(value)]


def extract(
    nodes: Sequence[Node],
    params: Sequence[Value],
    results: Sequence[Value],
    marked: Container[Node] = (),
) -> Graph:
    """A copy of the ops. Whatever else they read is among `params`, or is a small constant.

    Args:
        marked: The ops whose copies the plan is to list as recomputed.
    """
    new = {value: dataclasses.replace(value.like(), layout=value.layout) for value in params}
    graph = Graph([new[value] for value in params])
    b = Builder(graph.nodes)

    def copy_of(value: Value) -> Value:
        if value not in new:
            new[value] = b.const(value.const, value.dtype)
        return new[value]

    for node in nodes:
        b.at(node)
        inputs = [copy_of(value) for value in node.inputs]
        outputs = [dataclasses.replace(value) for value in node.outputs]
        regions = tuple(region.copy() for region in node.regions)
        attrs = node.attrs | {RECOMPUTED: True} if node in marked else node.attrs
        b.add(node.op, inputs, attrs, outputs, regions)
        new.update(zip(node.outputs, outputs))
    graph.results = [copy_of(value) for value in results]
    return graph


def call(b: Builder, graph: Graph, operands: Sequence[Value]) -> list[Value]:
    """Adds a copy of a graph's ops, and returns its results."""
    return inline(b, graph.copy(), operands)


def ancestors(nodes: Sequence[Node], values: Iterable[Value]) -> list[Node]:
    """Those of the nodes that the values need, in order."""
    needed = {value.node for value in values}
    for node in reversed(nodes):
        if node in needed:
            needed.update(value.node for value in node.inputs)
    return [node for node in nodes if node in needed]


def descendants(nodes: Sequence[Node], values: Iterable[Value]) -> list[Node]:
    """Those of the nodes that need any of the values, in order."""
    reached, found = set(values), []
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found


def _is_small_constant(value: Value) -> bool:
    return value.const is not None and value.size <= FOLD_LIMIT
