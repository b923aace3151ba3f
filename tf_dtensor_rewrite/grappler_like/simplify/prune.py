"""Removes what neither a result nor an effect needs: nodes, and the ports of loops and branches."""

from collections.abc import Iterable
from typing import TypeVar

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import BRANCHES, LOOPS
from tf_dtensor_rewrite.graph.ops import Effect, effect

_T = TypeVar("_T")


def prune(graph: Graph) -> Graph:
    _sweep(graph, graph.results, change=True)
    return graph


def _sweep(graph: Graph, roots: Iterable[Value], *, change: bool) -> set[Value]:
    """The values that the roots and the effects need. With `change`, all else is removed."""
    live: set[Value] = set(roots)
    awaited = set(graph.targets)
    kept = []
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.outputs) and node not in awaited and effect(node) <= Effect.READ:
            continue
        kept.append(node)
        awaited.update(node.controls)
        has_ports = node.op in LOOPS or node.op in BRANCHES
        live.update(_trim(node, live, change) if has_ports else node.inputs)
    if change:
        graph.nodes = kept[::-1]
    return live


def _trim(node: Node, live: set[Value], change: bool) -> list[Value]:
    """The operands of a loop or a branch that its live outputs and its effects need.

    In a loop, a carry that a live one reads is live too, so the search repeats until none is added.
    """
    is_loop = node.op in LOOPS
    outputs = {index for index, value in enumerate(node.outputs) if value in live}
    while True:
        operands = set(outputs) if is_loop else set()
        for region in node.regions:
            is_cond = is_loop and region is node.regions[0]
            needed = _sweep(
                region, region.results if is_cond else _pick(region.results, outputs), change=False
            )
            operands.update(index for index, param in enumerate(region.params) if param in needed)
        if not is_loop or operands == outputs:
            break
        outputs = operands
    predicate = [] if is_loop else node.inputs[:1]
    inputs = predicate + _pick(node.region_inputs, operands)
    if change:
        node.inputs, node.outputs = inputs, _pick(node.outputs, outputs)
        for index, value in enumerate(node.outputs):
            value.index = index
        for region in node.regions:
            region.params = _pick(region.params, operands)
            if not (is_loop and region is node.regions[0]):
                region.results = _pick(region.results, outputs)
            prune(region)
    return inputs


def _pick(items: list[_T], indices: set[int]) -> list[_T]:
    return [items[index] for index in sorted(indices)]
