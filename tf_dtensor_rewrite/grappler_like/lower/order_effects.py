"""Turns the order of the node list back into control edges, as few as keep its meaning.

    Assign(v, a); Assign(u, b); y = Read(v)      ->      the Read waits for the first Assign only

`graph/effects.py` says which ops must wait. Control edges that the graph already has are kept.
"""

from tf_dtensor_rewrite.graph import Builder, Graph, Node
from tf_dtensor_rewrite.graph.effects import trace_effects
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.grappler_like.lower.order_failures import order_failures


def order_effects(graph: Graph) -> Graph:
    for node in graph.nodes:
        order_regions(node)
    edges, last_effects = trace_effects(graph.nodes)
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


def _delay_predicate(cond: Graph) -> None:
    """A loop's body starts as soon as the predicate is known, so that must wait for any effects."""
    if cond.targets:
        b, predicate = Builder(cond.nodes).at(cond.targets[-1]), cond.results[0]
        delayed = b.add("Identity", [predicate], {"T": predicate.dtype}, [predicate.like()])
        delayed.controls, cond.results = tuple(cond.targets), [delayed.output]
