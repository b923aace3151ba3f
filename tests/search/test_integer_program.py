import itertools

import numpy as np
import pytest

from tf_dtensor_rewrite.search.integer_program import minimise


@pytest.mark.parametrize("seed", range(12))
def test_the_picks_cost_what_the_best_of_all_combinations_does(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 7)
    singles = [rng.random(size) for size in sizes]
    linked = [pair for pair in itertools.combinations(range(7), 2) if rng.random() < seed / 11]
    doubles = {(a, b): rng.random((sizes[a], sizes[b])) for a, b in linked}

    def total(picks):
        paired = sum(table[picks[a], picks[b]] for (a, b), table in doubles.items())
        return paired + sum(costs[pick] for costs, pick in zip(singles, picks))

    best = min(map(total, itertools.product(*map(range, sizes))))
    assert total(minimise(singles, doubles)) == pytest.approx(best, rel=1e-3)
