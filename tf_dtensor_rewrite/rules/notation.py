"""Reads the einsum-like notation in which a rule maps dimensions to factors.

    mk,kn->mn     A letter is a factor. One that a result lacks is reduced.
    ...c->...c    The dots stand for any leading dimensions, which broadcast.
    (ab)c->abc    A dimension made of several factors, major first.
    b_,*->b       `_` is a dimension, and `*` a whole tensor, that is never sharded.

Operands and results that the notation leaves off the end count as `*`.
"""

import dataclasses
import functools
import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, evaluate, static_shape

Term = tuple[str, ...]
"""For each dimension of a tensor, the letters of its factors; none if it is never sharded."""

LETTERS = string.ascii_letters + "".join(map(chr, range(0x100, 0x200)))
_BROADCAST = 0xE000  # The dots get letters that nobody types, counted from the last dimension.
_DIM = re.compile(r"\.\.\.|\([^\W\d_]+\)|[^\W\d]")
_TERM = re.compile(rf"\*|(?:{_DIM.pattern})*")


@dataclasses.dataclass(frozen=True, eq=False)
class Factors:
    """A rule's notation, bound to the shapes of one op.

    Attributes:
        sizes: The size of each factor that can be sharded. For one that varies, a typical size.
        varying: The `Size` of each of those that vary.
    """

    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    sizes: Mapping[str, int]
    varying: Mapping[str, Size] = dataclasses.field(default_factory=dict)

    def at_run_time(self) -> "Factors":
        """The same without typical sizes, which must not find their way into a program."""
        sizes: dict[str, Any] = {**self.sizes, **self.varying}
        return dataclasses.replace(self, sizes=sizes) if self.varying else self

    @functools.cached_property
    def compounds(self) -> list[str]:
        """The dimensions that have several factors."""
        return [dim for term in self.operands + self.results for dim in term if len(dim) > 1]

    @functools.cached_property
    def reduced(self) -> tuple[str, ...]:
        """For each result, the operands' factors that it lacks."""
        given = dict.fromkeys("".join(dim for term in self.operands for dim in term))
        return tuple("".join(f for f in given if f not in "".join(term)) for term in self.results)


def letters(rank: int, without: Iterable[int] = (), blank: str = "") -> str:
    """A term with a letter for each dimension, and `blank` in place of some."""
    left_out = set(without)
    return "".join(blank if dim in left_out else LETTERS[dim] for dim in range(rank))


@functools.lru_cache(maxsize=4096)
def parse(mapping: str) -> tuple[list[list[str] | None], ...]:
    """The dimensions of each operand and of each result; None for a `*`."""
    sides = [side.split(",") for side in mapping.replace(" ", "").split("->")]
    terms = [term for side in sides for term in side]
    if len(sides) != 2 or not all(_TERM.fullmatch(t) and t.count("...") < 2 for t in terms):
        raise ValueError(f"Cannot parse the rule {mapping!r}. It should look like 'mk,kn->mn'.")
    return tuple([None if t == "*" else _DIM.findall(t) for t in side] for side in sides)


@functools.lru_cache(maxsize=1 << 14)
def bind(
    mapping: str, whole: str, operands: tuple[Shape | None, ...], results: tuple[Shape | None, ...]
) -> Factors | None:
    """Matches a mapping with shapes. None if a rank that matters is unknown.

    A factor with a `Size` can be sharded if all its dimensions have just that, or broadcast.
    """
    written = [
        (side[index] if index < len(side) else None, shape)
        for side, shapes in zip(parse(mapping), (operands, results))
        for index, shape in enumerate(shapes)
    ]
    if any(dims is not None and shape is None for dims, shape in written):
        return None
    terms = [(_spell(dims, shape or (), mapping), shape or ()) for dims, shape in written]
    sizes: dict[str, Any] = {}
    blocked = set(whole)
    for term, shape in terms:
        spelt = "".join(term)
        blocked.update(factor for factor in spelt if spelt.count(factor) > 1)
        for dim, size in zip(term, shape):
            if size is None or (isinstance(size, Size) and len(dim) > 1):
                blocked.update(dim)
            elif len(dim) == 1 and sizes.get(dim, 1) == 1:
                sizes[dim] = size
    varying = {factor: size for factor, size in sizes.items() if isinstance(size, Size)}
    sizes |= {factor: max(evaluate(size, {}), 2) for factor, size in varying.items()}
    for term, shape in terms:
        _size_compounds(term, static_shape(shape), sizes)

    def broadcasts(dim: str, size: int) -> bool:
        return len(dim) == 1 and ord(dim) >= _BROADCAST and size == 1 and sizes.get(dim) != 1

    bound = [tuple("" if broadcasts(d, n) else d for d, n in zip(*pair)) for pair in terms]
    for term, (_, shape) in zip(bound, terms):
        for dim, size in zip(term, shape):
            if isinstance(size, Size) or not varying.keys().isdisjoint(dim):
                blocked.update(dim if varying.get(dim) != size else "")
    shardable = {factor: size for factor, size in sizes.items() if factor not in blocked}
    varying = {factor: size for factor, size in varying.items() if factor not in blocked}
    return Factors(tuple(bound[: len(operands)]), tuple(bound[len(operands) :]), shardable, varying)


def _spell(dims: list[str] | None, shape: Shape, mapping: str) -> Term:
    if dims is None:
        return ("",) * len(shape)
    spare = len(shape) - len(dims) + ("..." in dims)
    if spare < 0 or (spare and "..." not in dims):
        raise ValueError(
            f"The rule {mapping!r} gives {''.join(dims)!r} to a tensor of shape {shape}."
        )
    dots = [chr(_BROADCAST + place) for place in reversed(range(spare))]
    return tuple(f for dim in dims for f in (dots if dim == "..." else [dim.strip("(_)")]))


def _size_compounds(term: Term, shape: Shape, sizes: dict[str, int]) -> None:
    """Finds the size of a factor that never stands alone, from the others in its dimension."""
    for dim, size in zip(term, shape):
        unknown = [factor for factor in dim if factor not in sizes]
        if len(dim) > 1 and len(unknown) == 1 and size:
            for factor in dim:
                size //= sizes.get(factor) or 1
            sizes[unknown[0]] = size
