import pytest

from tests.random_programs.program import check_seed


@pytest.mark.timeout(120)
@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_gives_the_unsharded_result_on_both_back_ends(seed):
    check_seed(seed)
