"""Solves a problem one mesh axis at a time, with the uses of the other axes held as they are.

For one axis a decision has a handful of options, where for all together it has their product.
Memory has a price instead of a bound: the real peak is known only once a plan is lowered.
"""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.search.integer_program import Tables, minimise
from tf_dtensor_rewrite.search.prices import UNUSED, Choice, Prices
from tf_dtensor_rewrite.search.problem import Cost, Hold, Problem

_SWEEPS = 2


class Solver:
    def __init__(self, problem: Problem, prices: Prices) -> None:
        self._problem, self._prices = problem, prices
        self._table = functools.cache(self._tabulate)

    def solve(self, order: Sequence[int], byte_price: float) -> list[Layout]:
        """A layout for each parameter.

        Args:
            order: The indices of the mesh axes, in the order in which they are dealt out.
            byte_price: The seconds that one byte of memory is worth.
        """
        stages = self._problem.decisions
        choices = [(UNUSED,) * len(self._prices.mesh.axes)] * len(stages)
        for turn, axis in enumerate(list(order) * (_SWEEPS if order[1:] else 1)):
            before, choices = choices, self._deal(axis, choices, byte_price)
            if turn >= len(order) and choices == before:
                break
        params = self._problem.params
        return [self._prices.layouts(stages[each], choices[each]).results[0] for each in params]

    def _deal(self, axis: int, choices: Sequence[Choice], byte_price: float) -> list[Choice]:
        """The best use of one axis in every decision."""
        pairs = zip(self._problem.decisions, choices)
        options = [tuple(self._prices.options(stage, choice, axis)) for stage, choice in pairs]
        singles = [np.zeros(len(each)) for each in options]
        doubles: Tables = collections.defaultdict(int)
        for (cost, decisions), weight in self._problem.costs.items():
            first, last = decisions[0], decisions[-1]
            weight *= byte_price if isinstance(cost, Hold) else 1
            if weight and first == last:
                singles[first] += weight * self._table(cost, options[first], None)
            elif weight:
                table = weight * self._table(cost, options[first], options[last])
                doubles[min(decisions), max(decisions)] += table if first < last else table.T
        return [each[pick] for each, pick in zip(options, minimise(singles, doubles))]

    def _tabulate(
        self, cost: Cost, firsts: Sequence[Choice], lasts: Sequence[Choice] | None
    ) -> np.ndarray:
        price = functools.partial(self._prices.of, cost)
        if lasts is None:
            return np.array([price(choice, choice) for choice in firsts], float)
        return np.array([[price(first, last) for last in lasts] for first in firsts], float)
