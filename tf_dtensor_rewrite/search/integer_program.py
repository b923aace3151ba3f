"""Picks an option for each decision, so that the costs of single picks and of pairs are least.

As in Alpa, a binary variable stands for each option, and a continuous one for each pair of options
of two linked decisions. Decisions with at most two links are first folded into their neighbours.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_dtensor_rewrite.errors import UnsupportedError

Tables = dict[tuple[int, int], Any]
"""For two decisions, the lower first, the cost of each pair of their options."""

_Links = dict[int, dict[int, np.ndarray]]

# A count of nodes and not a time, so that every process stops at the same answer.
_EFFORT = {"node_limit": 50, "mip_rel_gap": 1e-4}
_SCALE = 1e6


def minimise(singles: Sequence[np.ndarray], doubles: Tables) -> list[int]:
    own = dict(enumerate(singles))
    links: _Links = {decision: {} for decision in own}
    for (first, second), table in doubles.items():
        if table.any():
            _link(links, first, second, table)
    folded = []
    while easy := [each for each in own if len(links[each]) <= 2 or len(own[each]) == 1]:
        for decision in easy:
            folded.append((decision, *_fold(decision, own, links)))
    picks = _solve(own, links) if own else {}
    for (
        decision,
        costs,
    ) in own.items():  # The solver stops near the optimum, and ignores tiny costs.
        picks[decision] = _best_option(costs, links[decision], picks)
    for decision, costs, around in reversed(folded):
        picks[decision] = _best_option(costs, around, picks)
    return [picks[decision] for decision in range(len(singles))]


def _best_option(costs: np.ndarray, around: dict[int, np.ndarray], picks: dict[int, int]) -> int:
    """The cheapest option of one decision, given the picks of its neighbours."""
    return int(np.argmin(sum((table[:, picks[other]] for other, table in around.items()), costs)))


def _link(links: _Links, first: int, second: int, table: np.ndarray) -> None:
    links[first][second] = links[first].get(second, 0) + table
    links[second][first] = links[first][second].T


def _fold(
    decision: int, own: dict[int, np.ndarray], links: _Links
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Leaves the neighbours with what the decision costs at best, and returns what it had."""
    costs, around = own.pop(decision), links.pop(decision)
    for other in around:
        del links[other][decision]
    if len(around) == 2 and len(costs) > 1:
        (first, left), (second, right) = around.items()
        together = costs[:, None, None] + left[:, :, None] + right[:, None, :]
        _link(links, first, second, together.min(axis=0))
    else:
        for other, table in around.items():
            own[other] = own[other] + (costs[:, None] + table).min(axis=0)
    return costs, around


def _solve(own: dict[int, np.ndarray], links: _Links) -> dict[int, int]:
    try:
        from scipy import optimize, sparse
    except ImportError:
        raise UnsupportedError(
            "Automatic layouts need SciPy: pip install 'tf-dtensor-rewrite[auto]'."
        ) from None

    objective: list[float] = []
    entries: list[tuple[int, int, int]] = []
    totals: list[int] = []

    def variables(costs: np.ndarray) -> np.ndarray:
        objective.extend((costs - costs.min()).flat)
        return np.arange(len(objective) - costs.size, len(objective)).reshape(costs.shape)

    def require(summed: np.ndarray, equal_to: int | None = None) -> None:
        """The variables add up to another, or else to one."""
        entries.extend((len(totals), column, 1) for column in summed.tolist())
        if equal_to is not None:
            entries.append((len(totals), equal_to, -1))
        totals.append(int(equal_to is None))

    picked = {decision: variables(costs) for decision, costs in own.items()}
    binaries = len(objective)
    for first, around in links.items():
        require(picked[first])
        for second in (other for other in around if other > first):
            pairs = variables(around[second])
            for line, option in zip([*pairs, *pairs.T], [*picked[first], *picked[second]]):
                require(line, option)
    rows, columns, values = np.array(entries, np.int32).T
    result = optimize.milp(
        np.array(objective) * (_SCALE / (max(objective) or 1)),
        integrality=np.arange(len(objective)) < binaries,
        bounds=optimize.Bounds(0, 1),
        constraints=(sparse.csr_array((values, (rows, columns))), totals, totals),
        options=dict(_EFFORT),
    )
    shares = np.zeros(binaries) if result.x is None else result.x  # The first option is no axis.
    return {decision: int(np.argmax(shares[options])) for decision, options in picked.items()}
