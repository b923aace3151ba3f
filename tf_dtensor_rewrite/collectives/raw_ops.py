"""The back end for GPUs and for several processes: TensorFlow's collective ops, and Send/Recv."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives import carriers
from tf_dtensor_rewrite.collectives.backend import Group, PerDevice
from tf_dtensor_rewrite.collectives.groups import (
    FIRST_SHARED_KEY,
    Instance,
    Instances,
    hints,
    ranked,
)
from tf_dtensor_rewrite.collectives.links import Link
from tf_dtensor_rewrite.collectives.local import combine
from tf_dtensor_rewrite.collectives.send_recv import SendRecv
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.layouts.devices import host_of, is_gpu, is_local

_REDUCIBLE = (tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)

Parts = Mapping[str, Sequence[Value]]
"""For each local device, one value from each member of its group, in block order."""


class RawOpsBackend:
    """Every device computes its own copy of a replicated value, and collectives are kernels.

    Args:
        first_shared_key: An instance key from which on no process of the cluster has used any.
    """

    shares_replicas = False

    def __init__(self, first_shared_key: int = FIRST_SHARED_KEY) -> None:
        self._send_recv = SendRecv()
        self.instances = Instances(first_shared_key)
        self._broadcasts: list[tuple[Link, Instance, Value]] = []

    def all_reduce(self, b: Builder, group: Group, reduction: str) -> PerDevice:
        dtype = group.operand.dtype
        if _travels(group) and dtype.is_complex and reduction == "Add":
            pairs = {d: b.on(d).Bitcast(v, type=dtype.real_dtype) for d, v in group.values.items()}
            sums = self.all_reduce(b, Group(group.devices, pairs), reduction)
            return {d: b.on(d).Bitcast(value, type=dtype) for d, value in sums.items()}
        if _travels(group) and dtype in _REDUCIBLE:
            # A GPU keeps int32 in host memory, out of NCCL's reach.
            wide = tf.int64 if dtype == tf.int32 and is_gpu(group.devices[0]) else dtype
            terms = Group(
                group.devices, {d: b.on(d).cast(v, wide) for d, v in group.values.items()}
            )
            sums = self._run(b, "CollectiveReduceV2", terms, merge_op=reduction, final_op="Id")
            return {d: b.on(d).cast(value, dtype) for d, value in sums.items()}
        gathered = self._gather(b, group)
        return {d: combine(b.on(d), parts, reduction) for d, parts in gathered.items()}

    def all_gather(self, b: Builder, group: Group, join: int) -> PerDevice:
        if _travels(group) and join == 0 and _is_in_row_order(group):
            return self._carry(b, "CollectiveGatherV2", group)
        return {d: b.on(d).concat(parts, join) for d, parts in self._gather(b, group).items()}

    def reduce_scatter(self, b: Builder, group: Group, split: int) -> PerDevice:
        received = self._distribute_parts(b, group, split)
        return {d: combine(b.on(d), parts, "Add") for d, parts in received.items()}

    def all_to_all(self, b: Builder, group: Group, join: int, split: int) -> PerDevice:
        received = self._distribute_parts(b, group, split)
        return {d: b.on(d).concat(parts, join) for d, parts in received.items()}

    def _distribute_parts(self, b: Builder, group: Group, split: int) -> Parts:
        """An all-to-all. A reduce-scatter is built on it too, as the CPU has no kernel for one."""
        count, stacks, cuts = len(group.devices), {}, {}
        for device, value in group.values.items():
            b.on(device)
            if _travels(group) and split == 0 and _is_in_row_order(group):
                rows = [count, value.sizes[0] // count, *value.sizes[1:]]
                stacks[device] = b.reshape(value, rows)
                continue
            cuts[device] = b.Split(split, value, num_split=count)
            if _travels(group):
                parts = dict(zip(group.devices, cuts[device]))
                stacks[device] = b.Pack([parts[member] for member in ranked(group.devices)])
        if not stacks:
            return self._one_by_one(b, group, cuts)
        dealt = self._carry(b, "CollectiveAllToAllV2", Group(group.devices, stacks))
        return _unstack(b, group, dealt)

    def move(
        self, b: Builder, value: Value, sender: str, receiver: str, between_meshes: bool
    ) -> Value:
        if not (is_local(sender) and is_local(receiver)):
            link = Link(host_of(sender), host_of(receiver), self.instances, self._broadcasts)
            return link.carry(b, value)
        if value.dtype == tf.string and (is_gpu(sender) or is_gpu(receiver)):
            return value  # A GPU's strings stay on its host.
        return self._send_recv.transfer(b, value, sender, receiver)

    def prepare(self) -> None:
        self.instances.greet_groups()
        for link, instance, like in self._broadcasts:
            link.greet(instance, like)

    def _gather(self, b: Builder, group: Group) -> Parts:
        """Gives each device the values of all."""
        if not _travels(group):
            copies = {d: [value] * len(group.devices) for d, value in group.values.items()}
            return self._one_by_one(b, group, copies)
        rows = {device: b.on(device).ExpandDims(v, 0) for device, v in group.values.items()}
        return _unstack(b, group, self._carry(b, "CollectiveGatherV2", Group(group.devices, rows)))

    def _one_by_one(self, b: Builder, group: Group, outgoing: Parts) -> Parts:
        """Gives the i-th device everyone's i-th value: by an edge, or else by a transfer."""
        like = next(iter(outgoing.values()))[0]
        incoming: dict[str, list[Value]] = {device: [] for device in outgoing}
        for place, receiver in enumerate(group.devices):
            for sender in group.devices:
                value = outgoing[sender][place] if sender in outgoing else like
                if (sender in outgoing) != (receiver in outgoing):
                    value = self.move(b, value, sender, receiver, between_meshes=False)
                if receiver in incoming:
                    incoming[receiver].append(value)
        return incoming

    def _carry(self, b: Builder, op: str, group: Group) -> PerDevice:
        """Runs a collective that only moves data, on any dtype."""
        packed = {d: carriers.pack(b.on(d), value) for d, value in group.values.items()}
        moved = self._run(b, op, Group(group.devices, packed))
        return {d: carriers.unpack(b.on(d), value, group.operand) for d, value in moved.items()}

    def _run(self, b: Builder, op: str, group: Group, **attrs: Any) -> PerDevice:
        operand, instance = group.operand, self.instances.take(ranked(group.devices))
        result = operand.like()
        if op == "CollectiveGatherV2":
            result.shape = (len(group.devices) * operand.sizes[0], *operand.sizes[1:])
        attrs |= {"T": operand.dtype, "Nordering_token": 0} | hints(group.devices[0])
        results = {}
        for device, value in group.values.items():
            keys = list(map(b.on(device).const, instance))
            results[device] = b.add(op, [value, *keys], attrs, [result.like()]).output
        return results


def _travels(group: Group) -> bool:
    """Whether a kernel can take the operand. It fixes the shape at its first run."""
    value = group.operand
    return carriers.has_carrier(value.dtype) and value.is_static and value.size > 0


def _is_in_row_order(group: Group) -> bool:
    """Whether the kernels' rows, one for each rank, are already in block order."""
    return ranked(group.devices) == group.devices


def _unstack(b: Builder, group: Group, stacks: PerDevice) -> Parts:
    """Takes apart values that have one row for each rank, into block order."""
    ranks = list(map(ranked(group.devices).index, group.devices))
    rows = {device: b.on(device).Unpack(stack, num=len(ranks)) for device, stack in stacks.items()}
    return {device: [parts[rank] for rank in ranks] for device, parts in rows.items()}
