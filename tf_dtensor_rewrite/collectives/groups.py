"""Numbers the groups and instances of TensorFlow's collectives, alike in every process.

A group is a set of devices, and an instance is one collective among them. The ops of several
devices take part in the same collective if they have the same group key and instance key.
"""

import collections
import itertools
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from tf_dtensor_rewrite.layouts.devices import is_local, sort_key

# Instance keys below 1 << 24 are for fixed purposes.
RANK_QUERY_KEY, ROLL_CALL_KEY = 1, 2
FIRST_SHARED_KEY = 1 << 30

# The runtime remembers each instance key with its shape for as long as the process lives.
_private_keys = itertools.count(1 << 24)


class Instance(NamedTuple):
    """The operands that tell one collective from all others."""

    group_size: int
    group_key: int
    instance_key: int

    @staticmethod
    def of(devices: tuple[str, ...], instance_key: int) -> "Instance":
        return Instance(len(devices), zlib.crc32(",".join(devices).encode()) >> 1, instance_key)


def members(devices: Iterable[str]) -> tuple[str, ...]:
    """The devices sorted by name, so that the same set is always the same group."""
    return tuple(sorted(devices, key=sort_key))


class Instances:
    """Hands out the instances of one program.

    A group within this process takes its keys from one counter for the whole process. A group that
    spans processes needs keys on which they all agree, although each lowers only the collectives
    that it takes part in. But all members of a group see that group's collectives in one order, so
    they count for each group, from `first_shared_key` on.
    """

    def __init__(self, first_shared_key: int) -> None:
        self._first = first_shared_key
        self._used: collections.Counter[tuple[str, ...]] = collections.Counter()

    def take(self, devices: tuple[str, ...], count: int = 1) -> Instance:
        """A new instance. Between processes, the next `count - 1` keys are reserved with it."""
        is_private = all(map(is_local, devices))
        key = next(_private_keys) if is_private else self._first + self._used[devices]
        self._used[devices] += count
        return Instance.of(devices, key)

    @property
    def groups(self) -> list[tuple[str, ...]]:
        """The groups that have an instance, in the order of their first ones."""
        return list(self._used)

    @property
    def next_shared_key(self) -> int:
        """A key above all those that have been handed out."""
        return self._first + max(self._used.values(), default=0)
