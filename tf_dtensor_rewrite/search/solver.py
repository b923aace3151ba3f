"""Solves a problem one mesh axis at a time, with the uses of the other axes held as they are.

For one axis a decision has a handful of options, where for all together it has their product.
Memory has a price instead of a bound: the real peak is known only once a plan is scheduled.
"""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.grappler_like.plan.decisions import Decision, Decisions
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.search.integer_program import Tables, minimise
from tf_dtensor_rewrite.search.prices import UNUSED, Option, Prices
from tf_dtensor_rewrite.search.problem import Cost, Hold, Problem, Source

_SWEEPS = 2

_TIE_BREAKING_PRICE = 1e-16
"""Seconds a byte. Too little to buy any time, but of two equally fast plans the smaller wins."""


class Terms(NamedTuple):
    """How to solve.

    Attributes:
        order: The indices of the mesh axes, in the order in which they are given out.
        byte_price: The seconds that one byte of memory is worth.
        data_axes: If given, only these axes shard the batch, and only the others shard weights.
    """

    order: Sequence[int]
    byte_price: float = _TIE_BREAKING_PRICE
    data_axes: Collection[int] | None = None


class Solution(NamedTuple):
    """A whole plan.

    Attributes:
        params: The layout of each parameter.
        seconds: The solver's own estimate of a call's time.
    """

    params: Sequence[Layout]
    decisions: Decisions
    seconds: float


class Solver:
    """Solves one problem on various terms.

    Args:
        batch: The parameters that are taken for the batch.
    """

    def __init__(self, problem: Problem, prices: Prices, batch: Collection[int]) -> None:
        self._problem, self._prices = problem, prices
        params = [problem.values[param].decision for param in problem.graph.params]
        self._batch = {params[index] for index in batch}
        self._weights = set(params) - self._batch
        self._table = functools.cache(self._tabulate)
        self._solutions = functools.cache(self._solution)

    def solve(self, terms: Terms) -> Solution:
        order = list(terms.order)
        picks = [(UNUSED,) * len(self._prices.mesh.axes)] * len(self._problem.decisions)
        sweeps = _SWEEPS if len(order) > 1 and terms.data_axes is None else 1
        for turn, axis in enumerate(order * sweeps):
            before, picks = picks, self._best_use_of(axis, picks, terms)
            if turn >= len(order) and picks == before:
                break
        return self._solutions(tuple(picks))

    def _best_use_of(self, axis: int, picks: Sequence[Option], terms: Terms) -> list[Option]:
        """The best use of one axis in every decision."""
        pairs = zip(self._problem.decisions, picks)
        options = [self._prices.options(subject, pick, axis) for subject, pick in pairs]
        if terms.data_axes is not None:
            for decision in self._weights if axis in terms.data_axes else self._batch:
                options[decision] = options[decision][:1]  # The first leaves the axis unused.
        singles = [np.zeros(len(each)) for each in options]
        doubles: Tables = collections.defaultdict(int)
        for (cost, decisions), weight in self._problem.costs.items():
            first, last = decisions[0], decisions[-1]
            weight *= terms.byte_price if isinstance(cost, Hold) else 1
            if weight and first == last:
                singles[first] += weight * self._table(cost, options[first], None)
            elif weight:
                table = weight * self._table(cost, options[first], options[last])
                doubles[min(decisions), max(decisions)] += table if first < last else table.T
        return [each[pick] for each, pick in zip(options, minimise(singles, doubles))]

    def _tabulate(
        self, cost: Cost, firsts: Sequence[Option], lasts: Sequence[Option] | None
    ) -> np.ndarray:
        price = functools.partial(self._prices.of, cost)
        if lasts is None:
            return np.array([price(option, option) for option in firsts], float)
        return np.array([[price(first, last) for last in lasts] for first in firsts], float)

    def _solution(self, picks: Sequence[Option]) -> Solution:
        """Spells out what the picked options mean for every op and value of the graph."""
        problem, prices = self._problem, self._prices

        def layout(source: Source) -> Layout:
            return prices.assignment(source.subject, picks[source.decision]).results[source.result]

        def decision(node: Node) -> Decision:
            results = tuple(layout(problem.values[value]) for value in node.outputs)
            if node.regions:
                return Decision({}, (), results)
            source = problem.ops[node]
            axes, operands, _ = prices.assignment(source.subject, picks[source.decision])
            return Decision(axes, next((k.pending for k in operands if k.pending), ()), results)

        graph = problem.graph
        decided = {n: decision(n) for n in graph.walk() if n.regions or n in problem.ops}
        params = [layout(problem.values[param]) for param in graph.params]
        given = [k if _is_on(p.layout, k) else p.layout for p, k in zip(graph.params, params)]
        results = [
            layout(source) if _is_on(value.layout, layout(source)) and not value.is_handle else None
            for value, source in zip(graph.results, problem.results)
        ]
        seconds = sum(
            weight * prices.of(cost, picks[decisions[0]], picks[decisions[-1]])
            for (cost, decisions), weight in problem.costs.items()
            if not isinstance(cost, Hold)
        )
        return Solution(params, Decisions.of(graph, given, decided, results), seconds)


def _is_on(actual: Layout | None, solved: Layout) -> bool:
    """Whether a value lies on the mesh that is searched. The problem takes any other for whole."""
    return actual is not None and actual.mesh == solved.mesh
