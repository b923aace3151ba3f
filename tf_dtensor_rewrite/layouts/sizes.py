"""Sizes that are known only at run time, as polynomials in symbols.

A batch of n0 sequences of n1 tokens has the shape [n0, n1]. Without its first token that is
[n0, n1 - 1], and flattened [n0*n1 - n0]. Two sizes are equal if their polynomials are, and then
they are equal in every call. A polynomial without symbols is an ordinary int.

A Size is no number: to compare it, or to index with it, is a TypeError. So code that needs a
static size fails, and never computes with a wrong one.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, order=True)
class Symbol:
    """One unknown size.

    Attributes:
        example: A typical value, by which layouts are chosen.
        is_given: Whether the program is told its value. Otherwise an op decides it, as Where does.
    """

    name: str
    example: int
    is_given: bool = False


_Term = tuple[tuple[Symbol, ...], int]
"""A product of symbols, and its coefficient."""


@dataclasses.dataclass(frozen=True)
class Size:
    """A polynomial with integer coefficients.

    Attributes:
        terms: The highest comes first.
        granule: A dimension of this size is cut into blocks only at multiples of this. When
            [n0, n1] is flattened, the granule n1 lets each device keep its own rows.
    """

    terms: tuple[_Term, ...]
    granule: int | Size = 1

    @staticmethod
    def of(symbol: Symbol) -> Size:
        return Size((((symbol,), 1),))

    @property
    def symbols(self) -> set[Symbol]:
        return {symbol for product, _ in self.terms for symbol in product}

    @property
    def is_given(self) -> bool:
        """Whether it follows from the sizes of the arguments. Only then can it be sharded."""
        return all(symbol.is_given for symbol in self.symbols)

    def __add__(self, other: int | Size) -> int | Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: int | Size) -> int | Size:
        return _sum(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in _terms(other)
        )

    def __sub__(self, other: int | Size) -> int | Size:
        return self + other * -1

    def __rsub__(self, other: int) -> int | Size:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        def text(product: tuple[Symbol, ...], count: int) -> str:
            names = [symbol.name for symbol in product]
            factors = names if names and abs(count) == 1 else [str(abs(count)), *names]
            return "-" * (count < 0) + "*".join(factors)

        return " + ".join(text(*term) for term in self.terms).replace("+ -", "- ")


def evaluate(size: int | Size, values: Mapping[str, int]) -> int:
    """The number that a size comes to, given values by name. Other symbols take their examples."""
    return sum(
        count * math.prod([values.get(symbol.name, symbol.example) for symbol in product])
        for product, count in _terms(size)
    )


def quotient(size: int | Size, divisor: int | Size) -> int | Size | None:
    """The result of a long division, or None if that leaves a remainder."""
    if divisor == 0:
        return None
    (lead, lead_count), result = _terms(divisor)[0], _sum([])
    while size != 0:
        product, count = _terms(size)[0]
        rest = collections.Counter(product)
        rest.subtract(lead)
        if count % lead_count or min(rest.values(), default=0) < 0:
            return None
        term = _sum([(tuple(sorted(rest.elements())), count // lead_count)])
        size, result = size - term * divisor, result + term
    return result


def granules(size: Any) -> Any:
    """How many granules a dimension has. It is they that are dealt out to the devices."""
    return quotient(size, size.granule) if isinstance(size, Size) else size


def is_never_negative(size: int | Size) -> bool:
    """Whether that is plain to see: no symbol is negative, so it is if no coefficient is."""
    return all(count >= 0 for _, count in _terms(size))


def static_shape(shape: Iterable[Any]) -> tuple[Any, ...]:
    """A shape with None for each Size."""
    return tuple([None if isinstance(size, Size) else size for size in shape])


def _terms(size: int | Size) -> tuple[_Term, ...]:
    return size.terms if isinstance(size, Size) else (((), size),)


def _sum(terms: Iterable[_Term]) -> int | Size:
    totals: dict[tuple[Symbol, ...], int] = collections.defaultdict(int)
    for product, count in terms:
        totals[product] += count
    kept = [term for term in totals.items() if term[1]]
    if not any(product for product, _ in kept):
        return totals[()]
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), term[0]))))
