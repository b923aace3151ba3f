"""Emits TensorFlow's collective ops, and knows which of their implementations are right where.

GPUs use NCCL. CPUs use TensorFlow's own implementations, and so do logical GPUs of one card, which
NCCL refuses. Between processes these go over gRPC, so large operands are cut into several messages.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_dtensor_rewrite.collectives import messages
from tf_dtensor_rewrite.collectives.backend import Group, PerDevice
from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.collectives.groups import Instances, members
from tf_dtensor_rewrite.collectives.ranks import GroupFacts, RowOrder, query_group
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.layouts.devices import host_of, is_gpu, is_local, share_a_card

REDUCE, REDUCE_SCATTER = "CollectiveReduceV2", "CollectiveReduceScatterV2"
GATHER, ALL_TO_ALL = "CollectiveGatherV2", "CollectiveAllToAllV2"

_MAX_LOCAL_ALL_TO_ALL = 11
"""TensorFlow's all-to-all names a transfer by its two ranks with nothing between them. In a process
that has both rank 1 and rank 11, the transfers from 1 to 10 and from 11 to 0 get mixed up."""

_MAX_RINGS = 64
"""An all-reduce can divide its operand among several rings, without copying it. It takes as many
as keep each message within 4 MiB, and this many are enough for `messages.MAX_BYTES`."""


class Kernels:
    """The collective ops of one program.

    Attributes:
        uses_nccl: Whether any op so far does. A failed call of such a program destroys all NCCL
            communicators of the process, also those of other programs.
        uses_nccl_between_processes: Whether any needs a communicator that cannot be made again.
    """

    def __init__(self, instances: Instances) -> None:
        self.instances = instances
        self.uses_nccl = self.uses_nccl_between_processes = False
        self._facts: dict[frozenset[str], GroupFacts] = {}
        self._row_orders: dict[tuple[Builder, tuple[str, ...]], dict[str, RowOrder]] = {}

    def query(self, devices: Sequence[str]) -> None:
        """Asks this process's runtime about a group, which ties the graph to this process."""
        self._facts[frozenset(devices)] = query_group(members(devices))

    def has_nccl(self, devices: Sequence[str]) -> bool:
        """Whether the group uses NCCL, which alone has a reduce-scatter."""
        facts = self._facts.get(frozenset(devices))
        return is_gpu(devices[0]) and not (facts.shares_a_card if facts else share_a_card(devices))

    @staticmethod
    def has_all_to_all(devices: Sequence[str]) -> bool:
        """Whether the group should use the all-to-all op, which never runs on NCCL.

        TensorFlow's NCCL all-to-all reaches only the GPUs of its own process, and it orders rows by
        the GPUs' numbers, not by rank. The GPUs of one process can copy to each other directly.
        """
        per_process = collections.Counter(map(host_of, devices))
        if is_gpu(devices[0]) and len(per_process) == 1:
            return False
        return max(per_process.values()) <= _MAX_LOCAL_ALL_TO_ALL

    def row_orders(self, b: Builder, group: Group) -> dict[str, RowOrder]:
        """For each local device, how blocks and ranks correspond. Found once in each function."""
        if (b, group.devices) not in self._row_orders:
            self._row_orders[b, group.devices] = self._find_row_orders(b, group)
        return self._row_orders[b, group.devices]

    def _find_row_orders(self, b: Builder, group: Group) -> dict[str, RowOrder]:
        if facts := self._facts.get(frozenset(group.devices)):
            return dict.fromkeys(group.values, RowOrder.known(b, group.devices, facts.ranked))
        one_hot = np.eye(len(group.devices), dtype=np.float32)
        rows = {d: b.on(d).const(one_hot[[group.devices.index(d)]]) for d in group.values}
        matrices = self.run(b, GATHER, Group(group.devices, rows)).values
        return {d: RowOrder.from_matrix(b.on(d), matrix) for d, matrix in matrices.items()}

    def run(self, b: Builder, op: str, group: Group, **attrs: Any) -> Group:
        """Runs a collective on operands that it takes as they are. Rows are in rank order."""
        on_nccl = op != ALL_TO_ALL and self.has_nccl(group.devices)
        spans_processes = not all(map(is_local, group.devices))
        self.uses_nccl |= on_nccl
        self.uses_nccl_between_processes |= on_nccl and spans_processes
        attrs["communication_hint"] = "nccl" if on_nccl else "ring"
        operand, rows = group.operand, len(group.devices) if op == ALL_TO_ALL else 1
        if on_nccl or not spans_processes:
            return Group(group.devices, self._emit(b, op, group, attrs))
        if op == REDUCE:
            attrs["max_subdivs_per_device"] = _MAX_RINGS
        limit = None if op == REDUCE else messages.FAST_BYTES
        chunks = messages.chunks(operand.size // rows, operand.dtype, limit)
        if len(chunks) == 1:
            return Group(group.devices, self._emit(b, op, group, attrs))
        matrices = group.map(b, lambda value: b.reshape(value, [rows, operand.size // rows]))
        parts = [self._emit(b, op, _columns(b, matrices, chunk), attrs) for chunk in chunks]
        joined = {}
        for device in group.values:
            own = [part[device] for part in parts]
            messages.send_in_turn(own)
            joined[device] = b.reshape(b.on(device).concat(own, 1), _result_shape(op, group))
        return Group(group.devices, joined)

    def _emit(self, b: Builder, op: str, group: Group, attrs: dict[str, Any]) -> PerDevice:
        instance = self.instances.take(members(group.devices))
        result = Value(group.operand.dtype, _result_shape(op, group))
        attrs = attrs | {"T": result.dtype, "Nordering_token": 0}

        def emit(operand: Value) -> Value:
            return b.add(op, [operand, *map(b.const, instance)], attrs, [result.like()]).output

        return group.map(b, emit).values


def _columns(b: Builder, matrices: Group, columns: range) -> Group:
    return matrices.map(b, lambda matrix: cut(b, matrix, {1: columns}))


def _result_shape(op: str, group: Group) -> tuple[int, ...]:
    shape, count = group.operand.sizes, len(group.devices)
    if op == GATHER:
        return (shape[0] * count, *shape[1:])
    if op == REDUCE_SCATTER:
        return (shape[0] // count, *shape[1:])
    return shape
