import pytest

from tf_dtensor_rewrite.layouts.sizes import Size, Symbol, evaluate, is_never_negative, quotient

N, M = (Size.of(Symbol(name, 8)) for name in "nm")


def test_sizes_are_equal_if_their_polynomials_are():
    assert (N + 1) * (M - 1) == N * M - N + M - 1
    assert (N + 3) - N == 3
    assert evaluate(N * (M - 1), {"n": 3}) == 21
    assert str(N * (M - 1)) == "m*n - n"


def test_division_is_exact_or_none():
    assert quotient(4 * N * (M - 1), 2 * M - 2) == 2 * N
    assert [quotient(N + 1, N), quotient(3 * N, 2), quotient(N, 0)] == [None] * 3


def test_a_size_cannot_be_taken_for_a_number():
    assert is_never_negative(N * M + 1) and not is_never_negative(N - 1)
    for use in (int, range, lambda n: n < 3, lambda n: n // 2):
        with pytest.raises(TypeError):
            use(N)
