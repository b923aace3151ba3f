"""Merges small collectives of one kind into one, since each has a latency of its own.

    a = AllReduce(p); b = AllReduce(q)      ->      a, b = Split(AllReduce(Concat(p, q)))

Each operand is flattened into a matrix with one row for each device that it is split among, or a
single row if it is not split. The matrices are joined side by side, so that one collective moves
whole rows, and the results are cut apart and shaped as they were.
"""

import collections
import dataclasses
import heapq
from collections.abc import Container, Hashable, Mapping, Sequence

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.abstract import Collective
from tf_dtensor_rewrite.collectives.rows import join_rows, split_into_rows
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.grappler_like.schedule.weights import LARGE_WEIGHT_BYTES
from tf_dtensor_rewrite.layouts import Layout

SMALL_BYTES = 1 << 19
"""A bucket copies its members twice. Above this size, that costs more than a network's latency:
two copies at 10 GB/s take 100 microseconds, which is about one round trip."""

_SMALL_BYTES_IN_SHARED_MEMORY = 1 << 15

_BUCKET_BYTES = 1 << 21
"""A larger bucket saves next to no latency, and starts later, so less of it overlaps with work."""

_FEWEST_BUCKETS = 8
"""A bucket holds weights or gradients whole, so a model's go in at least this many buckets."""


@dataclasses.dataclass(eq=False)
class BucketQueue:
    """The small collectives of one kind that are ready to run.

    Attributes:
        capacity: The most bytes in one bucket.
    """

    capacity: int = _BUCKET_BYTES
    _heap: list[tuple[int, Node]] = dataclasses.field(default_factory=list)
    _waiting: set[Node] = dataclasses.field(default_factory=set)
    _bytes: int = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= self.capacity

    def add(self, node: Node, place: int) -> None:
        """Queues a collective. Those with the lowest place in the program leave first."""
        if node not in self._waiting:
            self._waiting.add(node)
            heapq.heappush(self._heap, (place, node))
            self._bytes += _size(node)

    def take_with(self, node: Node) -> list[Node]:
        """Removes a queued collective, and as many others as fit in a bucket with it."""
        self._waiting.remove(node)
        members, size = [node], _size(node)
        while self._heap:
            _, other = self._heap[0]
            if other in self._waiting:
                if size + _size(other) > self.capacity:
                    break
                self._waiting.remove(other)
                members.append(other)
                size += _size(other)
            heapq.heappop(self._heap)
        self._bytes -= size
        return members


def bucket_queues(
    collectives: Mapping[Node, Collective], weight_gathers: Container[Node], shares_memory: bool
) -> dict[Node, BucketQueue]:
    """An empty queue for each small collective. Those that may share a bucket share a queue."""
    kinds: dict[tuple[bool, Hashable], list[Node]] = collections.defaultdict(list)
    for node, collective in collectives.items():
        if node.inputs[0].is_static and 0 < _size(node) <= _small_bytes(node, shares_memory):
            is_gradient = node.op == abstract.REDUCE_SCATTER and _size(node) >= LARGE_WEIGHT_BYTES
            kind = (node.mesh, node.op, collective.axes, collective.reduction, node.output.dtype)
            kinds[is_gradient or node in weight_gathers, kind].append(node)
    queues: dict[Node, BucketQueue] = {}
    for (is_model, _), nodes in kinds.items():
        share = sum(map(_size, nodes)) // _FEWEST_BUCKETS if is_model else _BUCKET_BYTES
        queues |= dict.fromkeys(nodes, BucketQueue(min(share, _BUCKET_BYTES)))
    return queues


def _size(node: Node) -> int:
    return max(node.inputs[0].nbytes, node.output.nbytes)


def _small_bytes(node: Node, shares_memory: bool) -> int:
    """In shared memory only an all-reduce gains from a bucket, since it needs no reordering."""
    if shares_memory:
        return _SMALL_BYTES_IN_SHARED_MEMORY if node.op == abstract.ALL_REDUCE else 0
    return SMALL_BYTES if node.op in abstract.KINDS else 0


def merge(b: Builder, members: Sequence[Node]) -> Node:
    """Builds one collective in place of several, and returns it.

    The members' results stay the same values, so their users need no change.
    """
    collectives = [each for member in members if (each := Collective.of(member))]
    first, b = collectives[0], b.at(members[0])
    assert b.mesh is not None
    b.origin = dataclasses.replace(b.origin, step="bucket")
    count = b.mesh.count(first.axes)
    dim = 0 if first.op == abstract.ALL_REDUCE else 1
    flat = [_flatten(b, m.inputs[0], each, count) for m, each in zip(members, collectives)]
    merged = _communicate(b, b.concat(flat, dim), first, count)
    assert merged.node is not None
    abstract.explain([merged.node], f"{len(members)} small collectives, run together")

    if first.op == abstract.ALL_TO_ALL:
        rows = b.reshape(merged, [count, merged.size // count])
    else:
        rows = merged
    parts = b.SplitV(rows, [value.sizes[dim] for value in flat], dim, num_split=len(flat))
    for part, member, collective in zip(list(parts), members, collectives):
        _take_over(_unflatten(b, part, member.output, collective.join, count), member.output)
    return merged.node


def _flatten(b: Builder, operand: Value, collective: Collective, count: int) -> Value:
    if collective.op == abstract.ALL_REDUCE:
        return b.reshape(operand, [operand.size])
    if collective.split is None:
        return b.reshape(operand, [1, operand.size])
    return split_into_rows(b, operand, count, collective.split)


def _communicate(b: Builder, flat: Value, collective: Collective, count: int) -> Value:
    assert b.mesh is not None
    axes = collective.axes
    if collective.op == abstract.ALL_REDUCE:
        return abstract.all_reduce(b, flat, axes, collective.reduction or "Add")
    if collective.op == abstract.REDUCE_SCATTER:
        return abstract.reduce_scatter(b, flat, axes, 0)
    if collective.op == abstract.ALL_GATHER:
        return abstract.all_gather(b, flat, axes, 0)
    return abstract.move_axes(b, flat, Layout.of(b.mesh, [(), axes]), axes, join=1, split=0)


def _unflatten(b: Builder, part: Value, like: Value, join: int | None, count: int) -> Value:
    if join is None:
        return b.reshape(part, like.sizes)
    from_each = tuple(size // count if dim == join else size for dim, size in enumerate(like.sizes))
    return join_rows(b, part, from_each, join)


def _take_over(new: Value, old: Value) -> None:
    """Has the op that makes `new` make `old` instead."""
    assert new.node is not None
    old.node, old.index = new.node, new.index
    new.node.outputs[new.index] = old
