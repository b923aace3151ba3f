"""Says where the real items lie in a tensor whose varying sizes are padded to fixed ones.

Usually they come first. But a dimension that was merged from several has their padding all through
it. With n0 = 2 and n1 = 3, both padded to 4, the size n0*n1 has the parts (n0, n1), and the mask

    1 1 1 0  1 1 1 0  0 0 0 0  0 0 0 0
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, evaluate, quotient


def require(holds: object, what: str) -> None:
    if not holds:
        raise UnsupportedError(f"padding would change the result of {what}")


class Padding:
    """The padded sizes of one graph.

    Args:
        capacities: What each symbol is padded to, by name: a number, or a Size.
    """

    def __init__(self, capacities: Mapping[str, Any]) -> None:
        self._capacities = capacities
        self._parts: dict[Size, Shape] = {}

    def shape(self, value: Value) -> Shape:
        """A value's padded shape."""
        is_known = all(n.is_given if isinstance(n, Size) else n is not None for n in value.dims)
        require(value.shape is not None and is_known, "an op whose shape depends on data")
        return tuple(math.prod(map(self._padded, self.parts(size))) for size in value.dims)

    def _padded(self, part: int | Size) -> int | Size:
        grows = not isinstance(part, Size) or all(n > 0 for symbols, n in part.terms if symbols)
        require(grows, f"an op with a dimension of size {part}")
        return evaluate(part, self._capacities)

    def parts(self, size: int | Size) -> Shape:
        """The dimensions that one was merged from. Whatever is seen first of a size holds."""
        if not isinstance(size, Size):
            return (size,)
        return self._parts.setdefault(Size(size.terms), (Size(size.terms),))

    def has_items_first(self, value: Value) -> bool:
        """Whether all padding lies at the end of each dimension."""
        minor = [part for size in value.dims for part in self.parts(size)[1:]]
        return not any(isinstance(part, Size) for part in minor)

    def note_reshape(self, before: Shape, after: Shape) -> None:
        """Finds the parts of a reshape's result, which must be those of its operand in order."""
        rest = collections.deque(_tidy(part for size in before for part in self.parts(size)))
        for size in after:
            taken, left = [], size
            while left != 1:
                require(rest, "a reshape")
                part = rest.popleft()
                if isinstance(part, int) and isinstance(left, int) and not part % left:
                    rest.extendleft([part // left] if part != left else [])
                    part = left
                taken.append(part)
                left = quotient(left, part)
                require(left is not None, "a reshape")
            if isinstance(size, Size):
                known = self._parts.setdefault(Size(size.terms), _tidy(taken))
                require(known == _tidy(taken), "a reshape")

    def masked(
        self, b: Builder, padded: Value, value: Value, fill: Any, dims: Iterable[int]
    ) -> Value:
        """The padded form of a value, with `fill` in its padding along some dimensions."""
        for dim in (dim for dim in dims if isinstance(value.dims[dim], Size)):
            parts = self.parts(value.dims[dim])
            tests = [
                b.Less(b.iota(b.size(self._padded(part)), place, len(parts)), b.size(part))
                for place, part in enumerate(parts)
            ]
            shape = [size if d == dim else 1 for d, size in enumerate(padded.sizes)]
            is_real = b.reshape(functools.reduce(b.LogicalAnd, tests), shape)
            padded = b.SelectV2(is_real, padded, fill)
        return padded


def _tidy(parts: Iterable[Any]) -> Shape:
    """The same parts, with each run of static ones as one, and without ones."""
    runs = itertools.groupby(parts, lambda part: isinstance(part, Size))
    merged = [part for varies, run in runs for part in (run if varies else [math.prod(run)])]
    return tuple(part for part in merged if part != 1)
