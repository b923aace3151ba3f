"""Says what a plan's memory holds, and what is computed twice so that it holds less."""

import collections
import dataclasses

import numpy as np

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.flops import flops, reaching_products
from tf_dtensor_rewrite.cost.memory import Buffer, Timeline
from tf_dtensor_rewrite.graph import Graph, Origin
from tf_dtensor_rewrite.graph.ir import BRANCHES
from tf_dtensor_rewrite.graph.ops import RECOMPUTED
from tf_dtensor_rewrite.graph.trips import repeats

KINDS = ("weights", "optimizer state", "inputs", "activations", "buffers")


@dataclasses.dataclass(frozen=True)
class Recomputed:
    """An op of the user's that runs again, so that its result need not be kept.

    Attributes:
        flops: What one device computes for that in a call.
    """

    origin: Origin
    flops: int

    @property
    def source(self) -> str:
        return self.origin.source


def memory_by_kind(graph: Graph, timeline: Timeline) -> dict[str, np.ndarray]:
    """The bytes of each kind at each step.

    A variable is a weight if it reaches a product or a result. Other variables only help to update
    weights, or count something. Buffers are the results of collectives, and unsummed gradients.
    """
    used = reaching_products(graph)

    def kind(buffer: Buffer) -> str:
        value, node = buffer.value, buffer.value.node
        if node is None and value.is_resource:
            return "weights" if value in used else "optimizer state"
        if node is None or node.op == "Const":
            return "inputs"
        is_buffer = node.op in abstract.KINDS or (value.layout and value.layout.pending)
        return "buffers" if is_buffer and not node.regions else "activations"

    groups = collections.defaultdict(list)
    for buffer in timeline.buffers:
        groups[kind(buffer)].append(buffer)
    return {name: timeline.part(groups[name]) for name in KINDS}


def find_recomputed(graph: Graph) -> list[Recomputed]:
    totals: collections.Counter[Origin] = collections.Counter()

    def visit(graph: Graph, times: int, is_repeated: bool) -> None:
        for node in graph.nodes:
            repeated = is_repeated or RECOMPUTED in node.attrs
            if repeated and not node.regions:
                totals[node.origin] += times * flops(node)
            # The last branch of a chunk is the one that skips nothing.
            for region in node.regions[-1:] if node.op in BRANCHES else node.regions:
                visit(region, times * repeats(node), repeated)

    visit(graph, 1, False)
    return [Recomputed(origin, count) for origin, count in totals.items() if count]
