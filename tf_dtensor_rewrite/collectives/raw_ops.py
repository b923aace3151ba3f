"""The back end for GPUs and for several processes: TensorFlow's collective ops, and Send/Recv.

The kernels gather and scatter the rows of a matrix, one row for each rank. So an all-to-all on n
devices, which splits dimension 1 of an [a, n * c] block and joins dimension 0, goes like this:

    [a, n * c] -> [n, a * c]      one row for each receiver
    pack, and put the rows in rank order
    CollectiveAllToAllV2          now one row for each sender
    put the rows in block order, and unpack
    [n, a * c] -> [n * a, c]

An all-gather starts from a single row, and a reduce-scatter ends with one. Where no kernel takes
the operands, such as strings or blocks of unknown size, each device sends to each of the others.
"""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract, any_size, carriers, kernels
from tf_dtensor_rewrite.collectives.backend import Group, PerDevice
from tf_dtensor_rewrite.collectives.groups import FIRST_SHARED_KEY, Instances
from tf_dtensor_rewrite.collectives.links import Broadcast, Link
from tf_dtensor_rewrite.collectives.local import combine
from tf_dtensor_rewrite.collectives.ranks import permute_rows, query_group
from tf_dtensor_rewrite.collectives.reductions import Reduction
from tf_dtensor_rewrite.collectives.rows import join_rows, split_into_rows
from tf_dtensor_rewrite.collectives.send_recv import SendRecv
from tf_dtensor_rewrite.graph import Builder, Graph, Value
from tf_dtensor_rewrite.graph.ops import EXCHANGE
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.devices import host_of, is_gpu, is_local

Parts = Mapping[str, Sequence[Value]]
"""For each local device, one value for each member of its group, in block order."""


class RawOpsBackend:
    """Every device computes its own copy of a replicated value, and collectives are kernels.

    Args:
        first_shared_key: An instance key from which on no process of the cluster has used any.
    """

    shares_replicas = False

    def __init__(self, first_shared_key: int = FIRST_SHARED_KEY) -> None:
        self.kernels = kernels.Kernels(Instances(first_shared_key))
        self.send_recv = SendRecv()
        self._broadcasts: list[Broadcast] = []

    @property
    def instances(self) -> Instances:
        return self.kernels.instances

    @instances.setter
    def instances(self, instances: Instances) -> None:
        self.kernels.instances = instances

    def query_devices(self, program: Graph) -> None:
        """Asks the runtime for the ranks in each group, so that the graph need not ask."""
        collectives = [n for n in program.walk() if n.op in abstract.KINDS and n.op != EXCHANGE]
        for mesh, axes in dict.fromkeys((n.mesh, abstract.axes_of(n)) for n in collectives):
            assert mesh is not None
            for places in mesh.groups(axes).tolist():
                devices = [mesh.devices[place] for place in places]
                if any(map(is_local, devices)):
                    self.kernels.query(devices)

    def all_reduce(self, b: Builder, group: Group, reduction: str) -> PerDevice:
        how = Reduction(reduction, group.operand.dtype, is_gpu(group.devices[0]))
        if _fits_kernels(group) and how.has_kernel:
            return self._reduce(b, kernels.REDUCE, group, how).values
        if _fits_kernels(group):
            terms = _unstack(b, self._gather_rows(b, group), group.operand.sizes)
        else:
            terms = self._send_copies(b, group)
        return {d: combine(b.on(d), parts, reduction) for d, parts in terms.items()}

    def all_gather(self, b: Builder, group: Group, join: int) -> PerDevice:
        if not _fits_kernels(group):
            return {d: b.on(d).concat(v, join) for d, v in self._send_copies(b, group).items()}
        rows = self._gather_rows(b, group)
        return rows.map(b, lambda matrix: join_rows(b, matrix, group.operand.sizes, join)).values

    def reduce_scatter(self, b: Builder, group: Group, split: int) -> PerDevice:
        how = Reduction("Add", group.operand.dtype, is_gpu(group.devices[0]))
        if _fits_kernels(group) and how.has_kernel and self.kernels.has_nccl(group.devices):
            rows = group.map(b, lambda value: split_into_rows(b, value, len(group.devices), split))
            sums = self._reduce(b, kernels.REDUCE_SCATTER, rows, how)
            return sums.map(b, lambda row: b.reshape(row, _part_shape(group, split))).values
        if _fits_kernels(group) and self.kernels.has_all_to_all(group.devices):
            terms = _unstack(b, self._exchange_rows(b, group, split), _part_shape(group, split))
        else:
            terms = self._send_parts(b, group, split)
        return {d: combine(b.on(d), parts, "Add") for d, parts in terms.items()}

    def all_to_all(self, b: Builder, group: Group, join: int, split: int) -> PerDevice:
        if not (_fits_kernels(group) and self.kernels.has_all_to_all(group.devices)):
            received = self._send_parts(b, group, split)
            return {d: b.on(d).concat(parts, join) for d, parts in received.items()}
        rows, shape = self._exchange_rows(b, group, split), _part_shape(group, split)
        return rows.map(b, lambda matrix: join_rows(b, matrix, shape, join)).values

    def move(
        self, b: Builder, value: Value, sender: str, receiver: str, between_meshes: bool
    ) -> Value:
        if not (is_local(sender) and is_local(receiver)):
            link = Link(host_of(sender), host_of(receiver), self.instances, self._broadcasts)
            return link.carry(b, value)
        if value.dtype == tf.string and (is_gpu(sender) or is_gpu(receiver)):
            return value  # A GPU's strings stay on its host.
        return self.send_recv.transfer(b, value, sender, receiver)

    def prepare(self) -> None:
        """Uses each group and each broadcast once, since a first use must not be cancelled."""
        for devices in self.instances.groups:
            query_group(devices)
        for broadcast in self._broadcasts:
            broadcast.warm_up()

    def _reduce(self, b: Builder, op: str, group: Group, how: Reduction) -> Group:
        terms = group.map(b, lambda term: how.encode(b, term))
        if op == kernels.REDUCE_SCATTER:
            terms = self._to_rank_order(b, terms)
        reduced = self.kernels.run(b, op, terms, **how.attrs)
        return reduced.map(b, lambda value: how.decode(b, value))

    def _gather_rows(self, b: Builder, group: Group) -> Group:
        """Gives each device a matrix whose i-th row is the i-th device's operand."""
        rows = group.map(b, lambda value: b.reshape(value, [1, value.size]))
        return self._move_rows(b, kernels.GATHER, rows)

    def _exchange_rows(self, b: Builder, group: Group, split: int) -> Group:
        """Gives the j-th device a matrix whose i-th row is the j-th part of the i-th operand."""
        rows = group.map(b, lambda value: split_into_rows(b, value, len(group.devices), split))
        return self._move_rows(b, kernels.ALL_TO_ALL, rows)

    def _move_rows(self, b: Builder, op: str, rows: Group) -> Group:
        """Runs a gather or an all-to-all on matrices of any dtype, with rows in block order."""
        packed = rows.map(b, lambda matrix: carriers.pack(b, matrix))
        if op == kernels.ALL_TO_ALL:
            packed = self._to_rank_order(b, packed)
        orders = self.kernels.row_orders(b, rows)
        moved = self.kernels.run(b, op, packed)
        moved = moved.map(b, lambda matrix: permute_rows(b, matrix, orders[b.device].rank_of_block))
        return moved.map(b, lambda matrix: carriers.unpack(b, matrix, rows.operand))

    def _to_rank_order(self, b: Builder, rows: Group) -> Group:
        orders = self.kernels.row_orders(b, rows)
        return rows.map(b, lambda matrix: permute_rows(b, matrix, orders[b.device].block_at_rank))

    def _send_copies(self, b: Builder, group: Group) -> Parts:
        """Gives each device all the operands, which no kernel takes as they are."""
        if _has_numbers_of_any_size_on_hosts(group):
            ((host, order),) = self.kernels.row_orders(b, group).items()
            ranked = any_size.gather(b.on(host), group.operand, self.instances, group.devices)
            stack = permute_rows(b, ranked, order.rank_of_block)
            return {host: b.Unpack(stack, num=len(group.devices))}
        copies = {d: [value] * len(group.devices) for d, value in group.values.items()}
        return self._send_each(b, group, copies)

    def _send_parts(self, b: Builder, group: Group, split: int) -> Parts:
        """Gives the i-th device the i-th part of each operand, without a kernel."""
        count = len(group.devices)
        parts = {d: b.on(d).Split(split, v, num_split=count) for d, v in group.values.items()}
        return self._send_each(b, group, parts)

    def _send_each(self, b: Builder, group: Group, outgoing: Parts) -> Parts:
        """Gives the i-th device everyone's i-th value: by a graph edge, or between processes."""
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


def _fits_kernels(group: Group) -> bool:
    """Whether a kernel can take the operands. Its first run fixes their shape for good."""
    value = group.operand
    return carriers.has_carrier(value.dtype) and value.is_static and value.size > 0


def _has_numbers_of_any_size_on_hosts(group: Group) -> bool:
    """Whether each member is a process's host, and only the run knows the operands' sizes."""
    value = group.operand
    is_on_hosts = len(group.devices) > 1 and all(d == host_of(d) for d in group.devices)
    has_unknown_size = value.shape is not None and not value.is_static
    return is_on_hosts and has_unknown_size and carriers.has_carrier(value.dtype)


def _part_shape(group: Group, split: int) -> Shape:
    """The shape of the part of an operand that goes to one device."""
    sizes = enumerate(group.operand.sizes)
    return tuple(size // len(group.devices) if dim == split else size for dim, size in sizes)


def _unstack(b: Builder, matrices: Group, part: Shape) -> Parts:
    """The parts that are the rows of each device's matrix, in their own shape."""
    count = len(matrices.devices)
    stacks = matrices.map(b, lambda matrix: b.reshape(matrix, [count, *part]))
    return {d: b.on(d).Unpack(stack, num=count) for d, stack in stacks.values.items()}
