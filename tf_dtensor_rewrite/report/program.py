"""Program: what a function becomes, and what that costs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost import memory
from tf_dtensor_rewrite.cost.flops import flops
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.trips import RARE, assumptions, runs, trips
from tf_dtensor_rewrite.layouts import Mesh, Shape
from tf_dtensor_rewrite.report import holdings, page, records, stages, text
from tf_dtensor_rewrite.report.records import Collective, Fallback, Placement
from tf_dtensor_rewrite.tf_private import GraphDef


class Program:
    """The plan for one function on given shapes and layouts.

    A loop counts for all its trips if a constant bounds them, and otherwise once. Of several
    branches the costliest counts. A size that is unknown before the call counts as one.

    Args:
        graph: The per-device program, with abstract collectives.
        export: Makes the GraphDef, when it is asked for.
        shapes: The whole shapes of the graph's parameters, and then those of its results.
    """

    def __init__(
        self, graph: Graph, export: Callable[[], GraphDef], shapes: Sequence[Shape | None] = ()
    ) -> None:
        self.graph = graph
        self._export, self._shapes = export, shapes

    @functools.cached_property
    def graph_def(self) -> GraphDef:
        """The rewritten graph, with its function library."""
        return self._export()

    @functools.cached_property
    def meshes(self) -> list[Mesh]:
        return self.graph.meshes()

    @functools.cached_property
    def placements(self) -> list[Placement]:
        """Where each input, variable and result lies."""
        entries = [(v.name, "variable" if v.is_resource else "input", v) for v in self.graph.params]
        entries += [(f"result {i}", "result", v) for i, v in enumerate(self.graph.results)]
        shapes = itertools.chain(self._shapes, itertools.repeat(None))
        return [records.place(*entry, shape) for entry, shape in zip(entries, shapes)]

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        return records.find_collectives(self.graph)

    @functools.cached_property
    def fallbacks(self) -> list[Fallback]:
        """The ops that ran on gathered operands, for want of a rule that could divide them."""
        return records.find_fallbacks(self.graph)

    @functools.cached_property
    def bytes_per_device(self) -> float:
        """What the busiest device receives in one call."""
        return float(self._devices.total(self.graph, _received).max(initial=0))

    @functools.cached_property
    def flops_per_device(self) -> int:
        """An estimate of the floating-point operations of the busiest device in one call."""
        return int(self._devices.total(self.graph, flops).max(initial=0))

    @property
    def peak_bytes_per_device(self) -> int:
        """An estimate of the most that one device holds, arguments and variables included."""
        return int(self.memory.bytes.max())

    @functools.cached_property
    def memory(self) -> memory.Timeline:
        """What the fullest device holds over the call."""
        return memory.timeline(self.graph, self._devices)

    @functools.cached_property
    def memory_by_kind(self) -> dict[str, np.ndarray]:
        """The same for "weights", "optimizer state", "inputs", "activations" and "buffers"."""
        return holdings.memory_by_kind(self.graph, self.memory)

    @functools.cached_property
    def recomputed(self) -> list[holdings.Recomputed]:
        """The ops that run a second time, so that their results need not be kept."""
        return holdings.find_recomputed(self.graph)

    @functools.cached_property
    def microbatches(self) -> stages.Microbatches | None:
        """How the batch is split in time, with the stages of its pipeline."""
        return stages.find_microbatches(self.graph, self.memory)

    @functools.cached_property
    def caveats(self) -> list[str]:
        """Why the figures may be lower than a real call's."""
        notes = assumptions(self.graph)
        usual = [node for node, _ in runs(self.graph) if RARE not in node.attrs]
        if any(None in (placement.shape or ()) for placement in self.placements):
            notes.append("Unknown sizes count as 1.")
        if any(node.op in LOOPS and trips(node) is None for node in usual):
            notes.append("A loop whose length depends on data counts once.")
        return notes

    @functools.cached_property
    def _devices(self) -> Devices:
        return Devices(self.meshes)

    def __str__(self) -> str:
        return text.describe(self)

    def to_html(self) -> str:
        """The plan as one self-contained web page."""
        return page.render({"Sharding plan": self})

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())

    def __repr__(self) -> str:
        return f"<Program on {', '.join(map(str, self.meshes))}>"


def _received(node: Node) -> Any:
    return abstract.bytes_received(node) if node.op in abstract.KINDS else 0
