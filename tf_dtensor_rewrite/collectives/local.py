"""The back end for the CPU devices of one process, where a graph edge shares a buffer for free."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.backend import Group, PerDevice
from tf_dtensor_rewrite.collectives.send_recv import SendRecv
from tf_dtensor_rewrite.graph import Builder, Graph, Value

PAIRWISE = {"Add": "AddV2", "Mul": "Mul", "Max": "Maximum", "Min": "Minimum"}
PAIRWISE |= {"Any": "LogicalOr", "All": "LogicalAnd"}

_SLAB_BYTES = 1 << 16
"""Below this size, an edge between two devices costs more than copying what it carries."""

_SUMMED_SLAB_BYTES = 1 << 20
"""Slabs that are summed can be larger, since cutting up their sum copies only one slab more."""


class LocalBackend:
    """Lowers the collectives of one program to ordinary ops that read other devices' values."""

    shares_replicas = True

    def __init__(self) -> None:
        self._send_recv = SendRecv()

    def query_devices(self, program: Graph) -> None:
        """Graph edges are the same in every process."""

    def all_reduce(self, b: Builder, group: Group, reduction: str) -> PerDevice:
        total = combine(b.on(group.devices[0]), list(group.values.values()), reduction)
        return dict.fromkeys(group.devices, total)

    def all_gather(self, b: Builder, group: Group, join: int) -> PerDevice:
        whole = b.on(group.devices[0]).concat(list(group.values.values()), join)
        return dict.fromkeys(group.devices, whole)

    def reduce_scatter(self, b: Builder, group: Group, split: int) -> PerDevice:
        add = functools.partial(combine, b, reduction="Add")
        return self._merge_parts(b, group, split, add, _SUMMED_SLAB_BYTES)

    def all_to_all(self, b: Builder, group: Group, join: int, split: int) -> PerDevice:
        return self._merge_parts(b, group, split, lambda parts: b.concat(parts, join), _SLAB_BYTES)

    def _merge_parts(
        self,
        b: Builder,
        group: Group,
        split: int,
        merge: Callable[[Sequence[Value]], Value],
        slab_bytes: int,
    ) -> PerDevice:
        """Gives the i-th device the i-th parts of all operands, merged.

        If each of n devices fetched its own parts, that would take n * n edges, however small the
        operands. So only as many devices merge as the operands have slabs of `slab_bytes`, and
        each does so for its neighbours too. Of 8 devices with 2 slabs, the first merges the first
        half of all operands and splits it among devices 0 to 3, and the fifth does the rest.
        """
        count = len(group.devices)
        slab_count = (
            max(1, group.operand.nbytes // slab_bytes) if group.operand.is_static else count
        )
        mergers = max(n for n in range(1, min(count, slab_count) + 1) if count % n == 0)
        slabs = [_split(b.on(d), value, split, mergers) for d, value in group.values.items()]
        served = count // mergers
        results: list[Value] = []
        for device, own_slabs in zip(group.devices[::served], zip(*slabs)):
            b.on(device)
            results += _split(b, merge(own_slabs), split, served)
        return dict(zip(group.devices, results))

    def move(
        self, b: Builder, value: Value, sender: str, receiver: str, between_meshes: bool
    ) -> Value:
        return self.send(b, value, sender, receiver) if between_meshes else value

    def send(self, b: Builder, value: Value, sender: str, receiver: str) -> Value:
        """Moves a value between meshes, where the transfer should show in the graph."""
        return self._send_recv.transfer(b, value, sender, receiver)

    def prepare(self) -> None:
        """Graph edges need no preparation."""


def _split(b: Builder, value: Value, dim: int, count: int) -> Sequence[Value]:
    return [value] if count == 1 else b.Split(dim, value, num_split=count)


def combine(b: Builder, values: Sequence[Value], reduction: str) -> Value:
    """Reduces values on the builder's device."""
    if reduction == "Add" and values[0].dtype != tf.string:
        return b.AddN(list(values))
    return functools.reduce(lambda x, y: b.op(PAIRWISE[reduction], x, y), values)
