"""The back end for the CPU devices of one process, where a graph edge shares a buffer for free."""

import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.backend import Group, PerDevice
from tf_dtensor_rewrite.collectives.send_recv import SendRecv
from tf_dtensor_rewrite.graph import Builder, Value

_PAIRWISE = {"Add": "AddV2", "Mul": "Mul", "Max": "Maximum", "Min": "Minimum"}
_PAIRWISE |= {"Any": "LogicalOr", "All": "LogicalAnd"}

_SMALL_BYTES = 1 << 16
"""Up to here an edge costs more than a copy, so one device merges for all of its group."""


class LocalBackend:
    """Lowers the collectives of one program to ordinary ops that read other devices' values."""

    shares_replicas = True

    def __init__(self) -> None:
        self._send_recv = SendRecv()

    def all_reduce(self, b: Builder, group: Group, reduction: str) -> PerDevice:
        total = combine(b.on(group.devices[0]), list(group.values.values()), reduction)
        return dict.fromkeys(group.devices, total)

    def all_gather(self, b: Builder, group: Group, join: int) -> PerDevice:
        whole = b.on(group.devices[0]).concat(list(group.values.values()), join)
        return dict.fromkeys(group.devices, whole)

    def reduce_scatter(self, b: Builder, group: Group, split: int) -> PerDevice:
        return self._merge_parts(b, group, split, lambda parts: combine(b, parts, "Add"))

    def all_to_all(self, b: Builder, group: Group, join: int, split: int) -> PerDevice:
        return self._merge_parts(b, group, split, lambda parts: b.concat(parts, join))

    def _merge_parts(
        self, b: Builder, group: Group, split: int, merge: Callable[[Sequence[Value]], Value]
    ) -> PerDevice:
        """Gives the i-th device everyone's i-th part, merged."""
        values = list(group.values.values())
        if self.shares_replicas and values[0].is_static and values[0].nbytes <= _SMALL_BYTES:
            b.on(group.devices[0])
            return dict(zip(group.devices, b.Split(split, merge(values), num_split=len(values))))
        merged = {}
        for device, parts in self._distribute_parts(b, group, split).items():
            b.on(device)
            merged[device] = merge(parts)
        return merged

    def _distribute_parts(
        self, b: Builder, group: Group, split: int
    ) -> Mapping[str, Sequence[Value]]:
        """Splits each device's value, and gives the i-th device everyone's i-th part."""
        count = len(group.devices)
        parts = [b.on(d).Split(split, v, num_split=count) for d, v in group.values.items()]
        return dict(zip(group.devices, zip(*parts)))

    def move(
        self, b: Builder, value: Value, sender: str, receiver: str, between_meshes: bool
    ) -> Value:
        return self.send(b, value, sender, receiver) if between_meshes else value

    def send(self, b: Builder, value: Value, sender: str, receiver: str) -> Value:
        """Moves a value between meshes, where the transfer should show in the graph."""
        return self._send_recv.transfer(b, value, sender, receiver)

    def prepare(self) -> None:
        """Graph edges need no preparation."""


def combine(b: Builder, values: Sequence[Value], reduction: str) -> Value:
    """Reduces values on the builder's device."""
    if reduction == "Add" and values[0].dtype != tf.string:
        return b.AddN(list(values))
    return functools.reduce(lambda x, y: b.op(_PAIRWISE[reduction], x, y), values)
