"""Finds which sizes of a function's arguments vary, from the calls that it has had.

    first call      ids [8, 5]     mask [8, 5]     splits [4]
    second call     ids [8, 7]     mask [8, 7]     splits [9]
    pattern         ids [8, n0]    mask [8, n0]    splits [n1]

A size that has never changed stays static. Sizes that have always changed by the same amount share
a symbol, as the n + 1 row splits of a ragged tensor do with its n labels. A call that does not fit
widens the pattern, which can happen only as often as there are dimensions.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, Symbol


class Sample(NamedTuple):
    """What may differ among calls that share a program.

    Attributes:
        shapes: That of each tensor.
        types: The TypeSpec of each composite, such as a ragged tensor.
        features: The places of the tensors that hold a ragged or sparse one's values or indices.
    """

    shapes: tuple[Shape, ...]
    types: tuple[Any, ...] = ()
    features: frozenset[int] = frozenset()

    @property
    def sizes(self) -> list[int]:
        return list(itertools.chain.from_iterable(self.shapes))


class Pattern:
    """The most specific description that some samples all fit.

    Attributes:
        shapes: That of each tensor, with a Size wherever they differ.
        types: That of each composite, with None wherever they differ.
        symbols: Those of the shapes. Their examples are from the last sample.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        histories = list(zip(*(sample.sizes for sample in samples)))
        changes = [tuple(size - history[0] for size in history) for history in histories]
        # A symbol stands for the smallest of the sizes that change together.
        places: dict[tuple[int, ...], int] = {}
        for place in sorted(range(len(changes)), key=lambda place: histories[place]):
            if any(changes[place]):
                places.setdefault(changes[place], place)
        self._places = sorted(places.values())
        symbols = {
            place: Symbol(f"n{index}", histories[place][-1], is_given=True)
            for index, place in enumerate(self._places)
        }
        self.symbols = list(symbols.values())
        self._offsets: list[tuple[int | None, int]] = []
        for history, change in zip(histories, changes):
            base = places.get(change)
            self._offsets.append((base, history[0] - (0 if base is None else histories[base][0])))
        sizes = (n if base is None else Size.of(symbols[base]) + n for base, n in self._offsets)
        self.shapes = [tuple(next(sizes) for _ in shape) for shape in samples[0].shapes]
        each = zip(*(sample.types for sample in samples))
        self.types = [first.most_specific_common_supertype(others) for first, *others in each]

    @staticmethod
    def first(sample: Sample) -> Pattern:
        """The pattern after one call. How many values a feature has is sure to vary."""
        shapes = tuple(
            (2 * shape[0] + 1, *shape[1:]) if place in sample.features else shape
            for place, shape in enumerate(sample.shapes)
        )
        return Pattern([sample._replace(shapes=shapes), sample])

    def values(self, sample: Sample) -> dict[str, int] | None:
        """The value of each symbol in a sample, or None if that does not fit."""
        sizes = sample.sizes
        for size, (base, offset) in zip(sizes, self._offsets):
            if size != offset + (0 if base is None else sizes[base]):
                return None
        if not all(
            own == wide or own.is_subtype_of(wide) for own, wide in zip(sample.types, self.types)
        ):
            return None
        return {symbol.name: sizes[place] for symbol, place in zip(self.symbols, self._places)}

    def widened(self, sample: Sample) -> Pattern:
        return Pattern([*self._samples, sample])
