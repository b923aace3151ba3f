"""Turns the order of the node list back into control edges, as few as keep its meaning.

    Assign(v, a); Assign(u, b); y = Read(v)      ->      the Read waits for the first Assign only

Ops on one resource keep their order. An op that reaches outside the graph, such as a print, a
check or a py_function, comes after every effect before it and before every effect after it.
"""

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import Effect, effect


def order_effects(graph: Graph) -> Graph:
    barrier: list[Node] = []
    writes: dict[Value, Node] = {}
    reads: dict[Value, list[Node]] = {}
    meetings = []

    def outstanding() -> list[Node]:
        return [*writes.values(), *(node for nodes in reads.values() for node in nodes)] or barrier

    for node in graph.nodes:
        for region in node.regions:
            order_effects(region)
        strength = effect(node)
        waits = []
        if strength == Effect.WORLD:
            waits, barrier, writes, reads = outstanding(), [node], {}, {}
        elif strength >= Effect.READ:
            for handle in dict.fromkeys(value for value in node.inputs if value.is_resource):
                waits += [writes[handle]] if handle in writes else barrier
                if strength == Effect.WRITE:
                    waits += reads.pop(handle, ())
                    writes[handle] = node
                else:
                    reads.setdefault(handle, []).append(node)
            if strength >= Effect.MEET:
                meetings.append(node)
        if waits:
            node.controls = tuple(dict.fromkeys([*node.controls, *waits]))
    graph.targets = list(dict.fromkeys([*barrier, *meetings]))
    return graph
