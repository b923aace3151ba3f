"""Chooses the program for each call of a function, and keeps a bounded number of them.

The first shapes get programs of their own. Once sizes are seen to vary, one general program serves
them all. A size is specialised after all if it keeps coming back, if it makes tensors large, or if
the function cannot be partitioned without knowing it.

Every choice follows from the calls alone, and never from a clock or from free memory. So all the
processes of a cluster make the same.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from tf_dtensor_rewrite.runtime import gradient
from tf_dtensor_rewrite.runtime.cache import Cache
from tf_dtensor_rewrite.runtime.general import GeneralProgram, Values, log
from tf_dtensor_rewrite.runtime.patterns import Pattern, Sample
from tf_dtensor_rewrite.tf_private import could_possibly_record

CAPACITY = 64
"""The most specialised programs that a function keeps, and the most families."""

RECURRING, RECENT = 12, 96
"""A size keeps coming back if it had this many of so many last calls of the general program."""

_MOST_GENERAL = 4
"""A general program may rest on a guard, such as n0 >= 10. Other sizes then need another."""


class Call(Protocol):
    """The arguments of one call, as `Arguments` has them."""

    key: Any
    tensors: list[Any]
    objects: list[Any]

    def without_sizes(self) -> tuple[Hashable, Sample]: ...


@dataclasses.dataclass
class _Family:
    """The calls that differ only in their sizes.

    Attributes:
        count: How many of them had no program of their own.
        general: The programs for the pattern. None stands for one that could not be made.
    """

    pattern: Pattern
    count: int = 0
    general: list[GeneralProgram | None] = dataclasses.field(default_factory=list)
    recent: collections.deque[Sample] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=RECENT)
    )


class Maker(Protocol):
    """Makes the programs of one function."""

    def specialise(self, call: Any) -> Any: ...

    def generalise(self, call: Any, pattern: Pattern) -> GeneralProgram: ...


class Programs:
    """The programs of one function.

    Args:
        patience: How many shapes are specialised before sizes count as varying. None for a
            function that has to be traced for each.
        on_drop: Called when a program is dropped to make room.
    """

    def __init__(self, patience: int | None, on_drop: Callable[[], object] = lambda: None) -> None:
        self._patience, self._lock = patience, threading.RLock()
        self._special = Cache[Any](CAPACITY, on_drop)
        self._families = Cache[_Family](CAPACITY)
        # A plan may be asked for in one process only, so it must not sway a later choice.
        self._planned = Cache[Any](CAPACITY // 8, on_drop)

    def run(self, call: Call, maker: Maker) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        """The flat results of a call, and what puts them into the function's own structure."""
        found: Any = self._special.get(call.key)
        if found is None:
            with self._lock:
                general = self._general(call, maker)
                found = None if general else self._specialised(call, maker)
            if general:
                program, values = general
                return program.run(values, call.tensors), program.traced.pack
        return found.run(call.tensors), found.pack

    def planned(self, call: Call, maker: Maker) -> Any:
        """The program that is specialised for a call, to look at."""
        with self._lock:
            if entry := self._special.entries.get(call.key):
                return entry.item
            found = self._planned.get(call.key)
            return found or self._planned.put(call.key, maker.specialise(call), call.objects)

    def _specialised(self, call: Call, maker: Maker) -> Any:
        if made_meanwhile := self._special.get(call.key):
            return made_meanwhile
        planned = self._planned.entries.pop(call.key, None)
        found = planned.item if planned else maker.specialise(call)
        return self._special.put(call.key, found, call.objects)

    def _general(self, call: Call, maker: Maker) -> tuple[GeneralProgram, Values] | None:
        """The general program and the values of its symbols, unless the call needs its own."""
        if self._patience is None or call.key in self._special.entries:
            return None
        key, sample = call.without_sizes()
        family = self._families.get(key)
        family = family or self._families.put(key, _Family(Pattern.first(sample)), call.objects)
        if (values := family.pattern.values(sample)) is None:
            family.pattern, family.general = family.pattern.widened(sample), []
            values = family.pattern.values(sample)
        family.count += 1
        family.recent.append(sample)
        recurs = family.recent.count(sample) >= RECURRING
        is_early = family.count <= self._patience and not sample.features
        if is_early or recurs or not values:
            return None
        program = next((p for p in family.general if p and p.is_right_for(values)), None)
        if program is None and None not in family.general and len(family.general) < _MOST_GENERAL:
            pattern = family.pattern.widened(sample)  # It makes this call the example.
            program = _generalised(maker, call, pattern)
            family.general.append(program)
        if program is None or not program.suits(values) or _is_taped(program, call):
            return None
        return program, values


def _generalised(maker: Maker, call: Call, pattern: Pattern) -> GeneralProgram | None:
    """None if the user's code or a rule needs a static size. A real fault shows in either case."""
    try:
        return maker.generalise(call, pattern)
    except Exception as error:
        log.info("Each size gets its own program, since %s", error, exc_info=True)
        return None


def _is_taped(program: GeneralProgram, call: Call) -> bool:
    traced = program.traced
    return could_possibly_record() and gradient.is_watched(
        [*call.tensors, *traced.captures], traced.concrete.trainable_variables
    )
