"""Lowers candidates with the whole pipeline, and keeps the best program so far."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping

from tf_dtensor_rewrite import progress
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.errors import LayoutError, MemoryLimitError, UnsupportedError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.exporter import export_graph
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.plan.decisions import SearchedLayout
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.report import Program
from tf_dtensor_rewrite.search.solver import Solution

_SETTLING_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a candidate costs once it is lowered.

    Attributes:
        layouts: By the parameters' indices.
        drifts: The state that comes back in another layout, with that layout.
        solution: The solver's whole plan, or None if the rest follows by propagation.
    """

    layouts: Mapping[int, Layout]
    seconds: float
    peak_bytes: int
    drifts: Mapping[int, Layout]
    solution: Solution | None


@dataclasses.dataclass
class Judge:
    """Compares candidates for one simplified graph.

    Attributes:
        free: For each parameter whose layout is open, the one that decides it.
        state: For each parameter that comes back as a result, the index of that result.
        verdicts: All so far, with None for candidates that the pipeline refused.
        best: The fastest plan that fits, or failing that the smallest.
        best_portable: The same among the plans that follow from their layouts alone.
        least_bytes: The least memory found for a candidate that recomputing could not make fit.
        lowered: How many candidates have been lowered.
    """

    graph: Graph
    mesh: Mesh
    memory_limit: float
    hardware: Hardware
    config: Config
    free: Mapping[int, int]
    state: Mapping[int, int]
    verdicts: dict[Hashable, Verdict | None] = dataclasses.field(default_factory=dict)
    best: tuple[Verdict, Program] | None = None
    best_portable: tuple[Verdict, Program] | None = None
    refusal: ValueError | None = None
    least_bytes: float = math.inf
    lowered: int = 0

    def consider_layouts(self, layouts: Mapping[int, Layout]) -> Verdict | None:
        """Judges what propagation makes of the parameters' layouts.

        State that drifts into another layout is tried again as it would lie in the next call.
        """
        for _ in range(_SETTLING_ROUNDS):
            if (key := tuple(layouts.values())) not in self.verdicts:
                self.verdicts[key] = self._judge(layouts, None)
            if (verdict := self.verdicts[key]) is None or not verdict.drifts:
                break
            layouts = {**layouts, **verdict.drifts}
        return verdict

    def consider_solution(self, solution: Solution) -> Verdict | None:
        """Judges a whole plan."""
        if solution.decisions not in self.verdicts:
            layouts = {index: solution.params[index] for index in self.free.values()}
            self.verdicts[solution.decisions] = self._judge(layouts, solution)
        return self.verdicts[solution.decisions]

    def reconsider_in_time(self, count: int) -> None:
        """Judges some candidates that are too large again, now split in time and recomputed.

        Those are the fastest, and the smallest of each kind: with and without the solver.
        """
        too_large = [each for each in self.verdicts.values() if each and not self.fits(each)]
        by_size = sorted(too_large, key=lambda each: -each.peak_bytes)
        smallest = {each.solution is None: each for each in by_size}
        fastest = sorted(too_large, key=lambda each: each.seconds)[:count]
        self.config = dataclasses.replace(self.config, memory_limit=self.memory_limit)
        for verdict in {id(each): each for each in (*fastest, *smallest.values())}.values():
            best = self.best_portable if verdict.solution is None else self.best
            if not (best and self.fits(best[0]) and best[0].seconds <= verdict.seconds):
                self._judge(verdict.layouts, verdict.solution)

    def fits(self, verdict: Verdict | None) -> bool:
        return verdict is not None and verdict.peak_bytes <= self.memory_limit

    def _beats(self, verdict: Verdict, best: tuple[Verdict, Program] | None) -> bool:
        return best is None or self._rank(verdict) < self._rank(best[0])

    def _rank(self, verdict: Verdict) -> tuple[float, ...]:
        """In a tie, layouts that need no decisions win: they can be saved, and edited by hand."""
        excess = max(verdict.peak_bytes - self.memory_limit, 0)
        seconds = float(f"{verdict.seconds:.9e}")  # The same times, added in another order, tie.
        return excess, bool(verdict.drifts), seconds, verdict.solution is not None

    def _judge(self, layouts: Mapping[int, Layout], solution: Solution | None) -> Verdict | None:
        given = layouts
        if solution:
            given = {i: SearchedLayout(layout, solution.decisions) for i, layout in layouts.items()}
        graph = with_layouts(self.graph, {i: given[leader] for i, leader in self.free.items()})
        shapes = [value.shape for value in graph.params + graph.results]
        self.lowered += 1
        try:
            with progress.step(f"Lowering candidate {self.lowered}"):
                graph = pipeline.partition(graph, self.mesh, self.config)
        except MemoryLimitError as error:
            self.least_bytes = min(self.least_bytes, error.least_bytes)
            return None
        except (LayoutError, UnsupportedError) as error:
            self.refusal = self.refusal or error
            return None
        program = Program(graph, functools.partial(export_graph, graph), shapes)
        ends = {i: graph.results[result].layout for i, result in self.state.items() if i in layouts}
        drifts = {i: k for i, k in ends.items() if k and k.mesh == self.mesh and k != layouts[i]}
        seconds = self.hardware.seconds(program)
        verdict = Verdict(layouts, seconds, program.peak_bytes_per_device, drifts, solution)
        if self._beats(verdict, self.best):
            self.best = verdict, program
        if solution is None and self._beats(verdict, self.best_portable):
            self.best_portable = verdict, program
        return verdict


def with_layouts(graph: Graph, layouts: Mapping[int, Layout | None]) -> Graph:
    """A copy of the graph, with these layouts for some of its parameters."""
    graph = graph.copy()
    for index, layout in layouts.items():
        graph.params[index].layout = layout
    return graph
