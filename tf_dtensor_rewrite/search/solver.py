"""Solves a problem one mesh axis at a time, with the uses of the other axes held as they are.

For one axis a decision has a handful of options, where for all together it has their product.
Memory has a price instead of a bound: the real peak is known only once a plan is lowered.
"""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.search.integer_program import Tables, minimise
from tf_dtensor_rewrite.search.prices import UNUSED, Choice, Prices
from tf_dtensor_rewrite.search.problem import Cost, Hold, Problem

_SWEEPS = 2


class Terms(NamedTuple):
    """How to solve.

    Attributes:
        order: The indices of the mesh axes, in the order in which they are dealt out.
        byte_price: The seconds that one byte of memory is worth.
        data_axes: If given, only these axes shard the batch, and only the others shard weights.
        toll: Seconds added to each reshard. A high one leaves only all-reduces, and so a plan that
            follows from the parameters' layouts alone, as the pipeline's will.
    """

    order: Sequence[int]
    byte_price: float = 0
    data_axes: Collection[int] | None = None
    toll: float = 0


class Solver:
    """Solves one problem on various terms.

    Args:
        batch: The parameters that are taken for the batch.
    """

    def __init__(self, problem: Problem, prices: Prices, batch: Collection[int]) -> None:
        self._problem, self._prices = problem, prices
        self._batch = {problem.params[index] for index in batch}
        self._weights = set(problem.params) - self._batch
        self._table = functools.cache(self._tabulate)

    def solve(self, terms: Terms) -> list[Layout]:
        """A layout for each parameter."""
        stages, order = self._problem.decisions, list(terms.order)
        choices = [(UNUSED,) * len(self._prices.mesh.axes)] * len(stages)
        for turn, axis in enumerate(
            order * (_SWEEPS if order[1:] and terms.data_axes is None else 1)
        ):
            before, choices = choices, self._deal(axis, choices, terms)
            if turn >= len(order) and choices == before:
                break
        params = self._problem.params
        return [self._prices.layouts(stages[each], choices[each]).results[0] for each in params]

    def _deal(self, axis: int, choices: Sequence[Choice], terms: Terms) -> list[Choice]:
        """The best use of one axis in every decision."""
        pairs = zip(self._problem.decisions, choices)
        options = [self._prices.options(stage, choice, axis) for stage, choice in pairs]
        if terms.data_axes is not None:
            for decision in self._weights if axis in terms.data_axes else self._batch:
                options[decision] = options[decision][:1]
        singles = [np.zeros(len(each)) for each in options]
        doubles: Tables = collections.defaultdict(int)
        for (cost, decisions), weight in self._problem.costs.items():
            first, last = decisions[0], decisions[-1]
            weight *= terms.byte_price if isinstance(cost, Hold) else 1
            if weight and first == last:
                singles[first] += weight * self._table(cost, options[first], None, terms.toll)
            elif weight:
                table = weight * self._table(cost, options[first], options[last], terms.toll)
                doubles[min(decisions), max(decisions)] += table if first < last else table.T
        return [each[pick] for each, pick in zip(options, minimise(singles, doubles))]

    def _tabulate(
        self, cost: Cost, firsts: Sequence[Choice], lasts: Sequence[Choice] | None, toll: float
    ) -> np.ndarray:
        price = functools.partial(self._prices.of, cost, toll=toll)
        if lasts is None:
            return np.array([price(choice, choice) for choice in firsts], float)
        return np.array([[price(first, last) for last in lasts] for first in firsts], float)
