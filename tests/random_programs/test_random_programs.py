import pytest

from tests.random_programs.program import check_seed

# Each of these has a rare shape of graph that none of the first twenty has.
RARE = {
    143: "the least memory needs micro-batches",
    272: "a chunk has no op of its own",
    509: "a slice in a micro-batch has one bound that only the run knows",
    1082: "a recomputed op waits for a collective that joins a bucket",
    1685: "an inner loop has an operand of unknown size",
}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("seed", [*range(20), *RARE])
def test_a_random_program_gives_the_unsharded_result_on_both_back_ends(seed):
    check_seed(seed)
