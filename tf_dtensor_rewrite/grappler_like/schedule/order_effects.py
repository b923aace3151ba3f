"""Turns the order of the node list back into control edges, as few as keep its meaning.

    Assign(v, a); Assign(u, b); y = Read(v)      ->      the Read waits for the first Assign only

Ops on one resource keep their order. An op that reaches outside the graph, such as a print, a
check or a py_function, comes after every effect before it and before every effect after it.
Control edges that the graph already has are kept.
"""

from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.schedule.order_failures import order_failures


def order_effects(graph: Graph) -> Graph:
    for node in graph.nodes:
        order_regions(node)
    edges, last_effects = _trace_effects(graph.nodes)
    for node, waits in edges.items():
        node.controls = tuple(dict.fromkeys([*node.controls, *waits]))
    graph.targets = last_effects
    return order_failures(graph)


def order_regions(node: Node) -> None:
    """Orders the effects inside a loop, a branch or a call."""
    for region in node.regions:
        order_effects(region)
    if node.op in LOOPS:
        _delay_predicate(node.regions[0])


def effect_edges(nodes: Sequence[Node]) -> dict[Node, tuple[Node, ...]]:
    """The earlier nodes of a flat list that each node must wait for, because of their effects.

    A node that waits for none is left out. Nothing is changed.
    """
    return _trace_effects(nodes)[0]


def _trace_effects(nodes: Sequence[Node]) -> tuple[dict[Node, tuple[Node, ...]], list[Node]]:
    """The edges, and the nodes to wait for in order to know that every effect has happened."""
    edges: dict[Node, tuple[Node, ...]] = {}
    barrier: list[Node] = []  # The latest op that reached outside the graph, if there is one.
    last_write: dict[Value, Node] = {}
    reads_since_write: dict[Value, list[Node]] = {}
    collectives = []

    def unfinished() -> list[Node]:
        reads = [node for group in reads_since_write.values() for node in group]
        return [*last_write.values(), *reads] or barrier

    for node in nodes:
        strength = effect(node)
        waits = []
        if strength == Effect.WORLD:
            waits = unfinished()
            barrier, last_write, reads_since_write = [node], {}, {}
        elif strength >= Effect.READ:
            for handle in dict.fromkeys(value for value in node.inputs if value.is_resource):
                waits += [last_write[handle]] if handle in last_write else barrier
                if strength == Effect.WRITE:
                    waits += reads_since_write.pop(handle, ())
                    last_write[handle] = node
                else:
                    reads_since_write.setdefault(handle, []).append(node)
            if strength >= Effect.MEET:
                collectives.append(node)
        if waits:
            edges[node] = tuple(dict.fromkeys(waits))
    # Reads count too: what follows a region, or its next iteration, waits only for its targets.
    return edges, list(dict.fromkeys([*barrier, *collectives, *unfinished()]))


def _delay_predicate(cond: Graph) -> None:
    """A loop's body starts as soon as the predicate is known, so that must wait for any effects."""
    if cond.targets:
        b, predicate = Builder(cond.nodes).at(cond.targets[-1]), cond.results[0]
        delayed = b.add("Identity", [predicate], {"T": predicate.dtype}, [predicate.like()])
        delayed.controls, cond.results = tuple(cond.targets), [delayed.output]
