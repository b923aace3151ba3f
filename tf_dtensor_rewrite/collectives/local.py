"""The back end for the CPU devices of one process, where a graph edge shares a buffer for free.

It also defines what a back end is: the others override what they do differently.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Value

_PAIRWISE = {"Add": "AddV2", "Mul": "Mul", "Max": "Maximum", "Min": "Minimum"}
_PAIRWISE |= {"Any": "LogicalOr", "All": "LogicalAnd"}

_SMALL_BYTES = 1 << 16
"""Up to here an edge costs more than a copy, so one device merges for all of its group."""

PerDevice = Mapping[str, Value]


class Group(NamedTuple):
    """The devices of one collective, in block order, and the operands of those in this process."""

    devices: tuple[str, ...]
    values: PerDevice


class LocalBackend:
    """Lowers the collectives of one program to ordinary ops that read other devices' values.

    Attributes:
        shares_replicas: Whether a value that is the same on several devices is computed once.
    """

    shares_replicas = True

    def __init__(self) -> None:
        self._transfers = itertools.count()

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
        for device, parts in self.deal(b, group, split).items():
            b.on(device)
            merged[device] = merge(parts)
        return merged

    def deal(self, b: Builder, group: Group, split: int) -> Mapping[str, Sequence[Value]]:
        """Splits each device's value, and gives the i-th device everyone's i-th part."""
        count = len(group.devices)
        parts = [b.on(d).Split(split, v, num_split=count) for d, v in group.values.items()]
        return dict(zip(group.devices, zip(*parts)))

    def move(
        self, b: Builder, value: Value, sender: str, receiver: str, between_meshes: bool
    ) -> Value:
        """Makes one device's value available on another, for an exchange."""
        return self.send(b, value, sender, receiver) if between_meshes else value

    def send(self, b: Builder, value: Value, sender: str, receiver: str) -> Value:
        """Moves a value through a Send and a Recv, keyed by their place in the program."""
        attrs = {
            "tensor_name": f"transfer_{next(self._transfers)}",
            "send_device": sender,
            "send_device_incarnation": 0,
            "recv_device": receiver,
        }
        send = b.on(sender).add("Send", [value], attrs | {"T": value.dtype}, [])
        recv = b.on(receiver).add("Recv", [], attrs | {"tensor_type": value.dtype}, [value.like()])
        recv.controls = (send,)  # In a loop or a branch, this also tells the Recv when to run.
        return recv.output

    def prepare(self) -> None:
        """Does what must happen once before the program's first run."""


def combine(b: Builder, values: Sequence[Value], reduction: str) -> Value:
    """Reduces values on the builder's device."""
    if reduction == "Add" and values[0].dtype != tf.string:
        return b.AddN(list(values))
    return functools.reduce(lambda x, y: b.op(_PAIRWISE[reduction], x, y), values)
