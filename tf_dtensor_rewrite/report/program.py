"""Program: what a function becomes, and what that costs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Graph, Origin
from tf_dtensor_rewrite.graph.tf_private import GraphDef
from tf_dtensor_rewrite.grappler_like.expand import FALLBACK
from tf_dtensor_rewrite.layouts import Axes


@dataclasses.dataclass(frozen=True)
class Collective:
    """One communication.

    Attributes:
        kind: "all_reduce", "reduce_scatter", "all_gather", "all_to_all" or "exchange".
        bytes: What the busiest device receives.
        why: What made it necessary.
    """

    kind: str
    axes: Axes
    dtype: tf.DType
    bytes: float
    why: str
    origin: Origin = dataclasses.field(repr=False)

    @property
    def source(self) -> str:
        """The user's file and line."""
        return self.origin.source


class Fallback(str):
    """The type of an op that ran on whole tensors, with its origin and the bytes gathered."""

    origin: Origin
    bytes: int

    @property
    def op(self) -> str:
        return str(self)

    @property
    def source(self) -> str:
        return self.origin.source


class Program:
    """The plan for one function on given shapes and layouts.

    Attributes:
        graph: The per-device program, with abstract collectives.
    """

    def __init__(self, graph: Graph, export: Callable[[], GraphDef]) -> None:
        self.graph = graph
        self._export = export

    @functools.cached_property
    def graph_def(self) -> GraphDef:
        """The rewritten graph, with its function library."""
        return self._export()

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        return [
            Collective(
                abstract.KINDS[node.op],
                abstract.axes_of(node),
                node.output.dtype,
                moved,
                node.attrs.get("_why", ""),
                node.origin,
            )
            for node in self.graph.walk()
            if node.op in abstract.KINDS and (moved := float(abstract.bytes_received(node).max()))
        ]

    @functools.cached_property
    def bytes_per_device(self) -> float:
        """What the busiest device receives in one call."""
        totals: dict[object, Any] = {}
        for node in self.graph.walk():
            if node.op in abstract.KINDS:
                totals[node.mesh] = totals.get(node.mesh, 0) + abstract.bytes_received(node)
        return max((float(total.max()) for total in totals.values()), default=0.0)

    @functools.cached_property
    def fallbacks(self) -> list[Fallback]:
        """The ops that had no rule and ran replicated."""
        found = []
        for node in self.graph.walk():
            if FALLBACK in node.attrs:
                found.append(fallback := Fallback(node.op))
                fallback.origin, fallback.bytes = node.origin, node.attrs[FALLBACK]
        return found

    def __str__(self) -> str:
        lines = [
            f"{c.kind} {c.axes} {c.bytes:,.0f} B {c.source}: {c.why}" for c in self.collectives
        ]
        return "\n".join([*lines, f"fallbacks: {self.fallbacks}"])
