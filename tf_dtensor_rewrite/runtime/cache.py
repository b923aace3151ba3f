"""A cache of bounded size, for programs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class Cache(Generic[_T]):
    """Drops what was used longest ago, and what names a freed object by its id."""

    def __init__(self, capacity: int, on_drop: Callable[[], object] = lambda: None) -> None:
        self._capacity, self._on_drop, self._clock = capacity, on_drop, itertools.count()
        self.entries: dict[Hashable, _Entry[_T]] = {}

    def get(self, key: Hashable) -> _T | None:
        if (entry := self.entries.get(key)) is None:
            return None
        entry.last_use = next(self._clock)
        return entry.item

    def put(self, key: Hashable, item: _T, objects: Sequence[Any] = ()) -> _T:
        if len(self.entries) >= self._capacity:
            oldest, _ = min(list(self.entries.items()), key=lambda pair: pair[1].last_use)
            self.entries.pop(oldest, None)
            self._on_drop()
        forget = functools.partial(self.entries.pop, key, None)
        self.entries[key] = _Entry(item, next(self._clock), [_watch(x, forget) for x in objects])
        return item


@dataclasses.dataclass(slots=True)
class _Entry(Generic[_T]):
    item: _T
    last_use: int
    watched: list[Any]


def _watch(item: Any, forget: Callable[[], object]) -> Any:
    """Calls `forget` when an object is freed. One that allows no weak reference is kept alive."""
    try:
        return weakref.ref(item, lambda _: forget())
    except TypeError:
        return item
