"""Finds the gathers of weights in a per-device program: those that could run at any time."""

import dataclasses

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.routing import Routing
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import EXCHANGE, VIEWS, Effect, effect

LARGE_WEIGHT_BYTES = 16 << 10
"""A smaller weight is gathered once and kept: it is not worth another collective."""

_MIN_WEIGHTS = 5
"""With fewer large weights than this, most would be in memory at any time anyway."""

_CONVERSIONS = VIEWS | {
    "Cast",
    "Slice",
    "Transpose",
    abstract.ALL_GATHER,
    abstract.ALL_SCATTER,
    abstract.ALL_TO_ALL,
    EXCHANGE,
}


@dataclasses.dataclass(frozen=True)
class Weights:
    """The values of a graph that are there from the start, and the large gathers of them.

    Attributes:
        values: What follows from variables and constants alone, and also each parameter and what a
            cast, a reshape or the like makes of it, since weights may be passed as arguments.
        gather_of: Maps each large gather to itself, and the casts, trims and further gathers
            that follow it to that gather.
    """

    values: set[Value]
    gather_of: dict[Node, Node]

    @staticmethod
    def of(graph: Graph) -> "Weights":
        values = _weight_values(graph)
        gather_of: dict[Node, Node] = {}
        for node in graph.nodes:
            if len(node.outputs) != 1 or node.output not in values:
                continue
            sources = {gather_of[v.node] for v in node.inputs if v.node in gather_of}
            if (len(sources) == 1 or _gathers(node)) and node.output.nbytes >= LARGE_WEIGHT_BYTES:
                gather_of[node] = sources.pop() if sources else node
        return Weights(values, gather_of if len(set(gather_of.values())) >= _MIN_WEIGHTS else {})

    def is_gather(self, node: Node) -> bool:
        """Whether an op is one of the large gathers, rather than one that follows it."""
        return self.gather_of.get(node) is node

    def activation_for(self, user: Node) -> Node | None:
        """The op that makes an operand which is ready only shortly before this user runs."""
        for value in user.inputs:
            if value.node and value not in self.values and not value.is_handle:
                return value.node
        return None


def _gathers(node: Node) -> bool:
    """An exchange counts too, if it stays on its mesh and at least doubles what a device holds."""
    if node.op == EXCHANGE and not Routing.of(node).crosses_meshes:
        return node.output.nbytes >= 2 * sum(value.nbytes for value in node.inputs)
    return node.op == abstract.ALL_GATHER


def _weight_values(graph: Graph) -> set[Value]:
    from_variables = {param for param in graph.params if param.is_resource}
    values = set(graph.params)
    for node in graph.nodes:
        if node.regions or effect(node) not in (Effect.NONE, Effect.READ):
            continue
        if from_variables.issuperset(node.inputs):
            from_variables.update(node.outputs)
            values.update(node.outputs)
        elif node.op in _CONVERSIONS and values.issuperset(node.inputs):
            values.update(node.outputs)
    return values
