"""The back end for GPUs and for several processes: TensorFlow's collective ops, and Send/Recv."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives.local import Group, LocalBackend, PerDevice, combine
from tf_dtensor_rewrite.graph import Builder, Value

_REDUCIBLE = (tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)

# The kernels know few dtypes. The others travel as the same bits under another name, or for one
# byte, as the same number in half precision.
_SAME_BITS = {tf.bfloat16: tf.float16, tf.int16: tf.float16, tf.uint16: tf.float16}
_SAME_BITS |= {tf.uint32: tf.float32, tf.uint64: tf.float64}
_SAME_BITS |= {tf.complex64: tf.float64, tf.complex128: tf.float64}
_ONE_BYTE = (tf.bool, tf.int8, tf.uint8)

# The runtime remembers each instance key with its shape for as long as the process lives.
_instance_keys = itertools.count(1 << 24)


class RawOpsBackend(LocalBackend):
    """Every device computes its own copy of a replicated value, and collectives are kernels."""

    shares_replicas = False

    def __init__(self) -> None:
        super().__init__()
        self._groups: dict[int, tuple[str, ...]] = {}

    def all_reduce(self, b: Builder, group: Group, reduction: str) -> PerDevice:
        if not _travels(group):
            return super().all_reduce(b, group, reduction)
        if _operand(group).dtype in _REDUCIBLE:
            return self._run(b, "CollectiveReduceV2", group, merge_op=reduction, final_op="Id")
        gathered = self._gather(b, group)
        return {d: combine(b.on(d), parts, reduction) for d, parts in gathered.items()}

    def all_gather(self, b: Builder, group: Group, join: int) -> PerDevice:
        if not _travels(group):
            return super().all_gather(b, group, join)
        if join == 0 and _ranked(group) == group.devices:
            return self._carry(b, "CollectiveGatherV2", group)
        return {d: b.on(d).concat(parts, join) for d, parts in self._gather(b, group).items()}

    def deal(self, b: Builder, group: Group, split: int) -> Mapping[str, Sequence[Value]]:
        """An all-to-all. A reduce-scatter is built on it too, as the CPU has no kernel for one."""
        if not _travels(group):
            return super().deal(b, group, split)
        count, ranked, operand = len(group.devices), _ranked(group), _operand(group)
        stacks = {}
        for device, value in group.values.items():
            b.on(device)
            if split == 0 and ranked == group.devices and operand.is_static:
                stacks[device] = b.reshape(
                    value, [count, value.sizes[0] // count, *value.sizes[1:]]
                )
            else:
                parts = dict(zip(group.devices, b.Split(split, value, num_split=count)))
                stacks[device] = b.Pack([parts[member] for member in ranked])
        dealt = self._carry(b, "CollectiveAllToAllV2", Group(group.devices, stacks))
        return _unstack(b, group, dealt)

    def move(
        self, b: Builder, value: Value, sender: str, receiver: str, between_meshes: bool
    ) -> Value:
        return self.send(b, value, sender, receiver)

    def prepare(self) -> None:
        """Uses each group once: if a failed call were its first use, it would stay broken."""

        def greet() -> list[tf.Tensor]:
            sums = []
            for key, devices in self._groups.items():
                instance = next(_instance_keys)
                for device in devices:
                    with tf.device(device):
                        # A token for each device keeps tf.function from chaining their ops.
                        token = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])
                        sums.append(
                            tf.raw_ops.CollectiveReduceV2(
                                input=[1.0], group_size=len(devices), group_key=key,
                                instance_key=instance, ordering_token=[token],
                                merge_op="Add", final_op="Id",
                            )
                        )  # fmt: skip
            return sums

        if self._groups:
            tf.function(greet, autograph=False).get_concrete_function()()

    def _gather(self, b: Builder, group: Group) -> Mapping[str, Sequence[Value]]:
        """Gives each device the values of all, in block order."""
        stacks = {device: b.on(device).ExpandDims(v, 0) for device, v in group.values.items()}
        return _unstack(
            b, group, self._carry(b, "CollectiveGatherV2", Group(group.devices, stacks))
        )

    def _carry(self, b: Builder, op: str, group: Group) -> PerDevice:
        """Runs a collective that only moves data, on any dtype."""
        dtype = _operand(group).dtype

        def convert(values: PerDevice, to: tf.DType) -> PerDevice:
            if dtype in _SAME_BITS:
                return {d: b.on(d).Bitcast(value, type=to) for d, value in values.items()}
            return {d: b.on(d).cast(value, to) for d, value in values.items()}

        carrier = tf.float16 if dtype in _ONE_BYTE else _SAME_BITS.get(dtype, dtype)
        return convert(
            self._run(b, op, Group(group.devices, convert(group.values, carrier))), dtype
        )

    def _run(self, b: Builder, op: str, group: Group, **attrs: Any) -> PerDevice:
        ranked, operand = _ranked(group), _operand(group)
        group_key, instance_key = zlib.crc32(",".join(ranked).encode()) >> 1, next(_instance_keys)
        self._groups[group_key] = ranked
        result = operand.like()
        if op == "CollectiveGatherV2":
            result.shape = (len(ranked) * operand.sizes[0], *operand.sizes[1:])
        attrs |= {"T": operand.dtype, "Nordering_token": 0}
        results = {}
        for device, value in group.values.items():
            keys = [b.on(device).const(key) for key in (len(ranked), group_key, instance_key)]
            results[device] = b.add(op, [value, *keys], attrs, [result.like()]).output
        return results


def _operand(group: Group) -> Value:
    return next(iter(group.values.values()))


def _travels(group: Group) -> bool:
    """Whether a kernel can take the operand. It fixes the shape at its first run."""
    value = _operand(group)
    numeric = value.dtype in _REDUCIBLE or value.dtype in _SAME_BITS or value.dtype in _ONE_BYTE
    return numeric and value.is_static and value.size > 0


def _ranked(group: Group) -> tuple[str, ...]:
    """The devices in the order in which the runtime numbers them, which is by name."""

    def parts(device: str) -> tuple[Any, ...]:
        spec = tf.DeviceSpec.from_string(device)
        return spec.job, spec.replica, spec.task, spec.device_index

    return tuple(sorted(group.devices, key=parts))


def _unstack(b: Builder, group: Group, stacks: PerDevice) -> Mapping[str, Sequence[Value]]:
    """Takes apart values that have one row for each rank, into block order."""
    ranks = [_ranked(group).index(device) for device in group.devices]
    rows = {device: b.on(device).Unpack(stack, num=len(ranks)) for device, stack in stacks.items()}
    return {device: [parts[rank] for rank in ranks] for device, parts in rows.items()}
