"""Finds which ops must keep their order because of their effects.

Ops on one resource keep their order. An op that reaches outside the graph, such as a print, a
check or a py_function, comes after every effect before it and before every effect after it.
"""

from collections.abc import Sequence

from tf_dtensor_rewrite.graph.ir import Node, Value
from tf_dtensor_rewrite.graph.ops import Effect, effect


def effect_edges(nodes: Sequence[Node]) -> dict[Node, tuple[Node, ...]]:
    """The earlier nodes of a flat list that each node must wait for, because of their effects.

    A node that waits for none is left out. Nothing is changed.
    """
    return trace_effects(nodes)[0]


def trace_effects(nodes: Sequence[Node]) -> tuple[dict[Node, tuple[Node, ...]], list[Node]]:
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
