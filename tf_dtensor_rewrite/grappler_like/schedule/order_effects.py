"""Turns the order of the node list back into control edges, as few as keep its meaning.

    Assign(v, a); Assign(u, b); y = Read(v)      ->      the Read waits for the first Assign only

Ops on one resource keep their order. An op that reaches outside the graph, such as a print, a
check or a py_function, comes after every effect before it and before every effect after it.
"""

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import LOOPS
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
        if node.op in LOOPS:
            _decide_last(node.regions[0])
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
    # Reads too: what follows a region, or its next iteration, waits only for its targets.
    graph.targets = list(dict.fromkeys([*barrier, *meetings, *outstanding()]))
    return graph


def _decide_last(cond: Graph) -> None:
    """A loop's body starts as soon as the verdict is in, so that must wait for any effects."""
    if cond.targets:
        b, verdict = Builder(cond.nodes).at(cond.targets[-1]), cond.results[0]
        last = b.add("Identity", [verdict], {"T": verdict.dtype}, [verdict.like()])
        last.controls, cond.results = tuple(cond.targets), [last.output]
