"""Merges small all-reduces into one, since each collective has a latency of its own.

    a = AllReduce(p); ...; b = AllReduce(q)      ->      a, b = Split(AllReduce(Concat(p, q))); ...

A reduction moves up to join an earlier one only if its operand is there already, so nothing else
changes place, and no effect changes order.
"""

import dataclasses
from collections.abc import Hashable

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes

# A bucket copies its members twice. That pays up to a size that depends on a collective's latency.
SMALL_BYTES, SMALL_BYTES_IN_SHARED_MEMORY = 1 << 17, 1 << 15
BUCKET_BYTES = 1 << 22


@dataclasses.dataclass
class _Bucket:
    place: int
    members: list[Node]
    size: int = 0


def bucket_reductions(graph: Graph, *, shared_memory: bool = False) -> Graph:
    buckets = _buckets(graph, SMALL_BYTES_IN_SHARED_MEMORY if shared_memory else SMALL_BYTES)
    reduced: dict[Node, Value] = {}

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if len(members := buckets.get(node, [])) > 1:
            reduced.update(zip(members, _reduce_together(b, members)))
        return [reduced[node]] if node in reduced else None

    for node in graph.nodes:
        for region in node.regions:
            bucket_reductions(region, shared_memory=shared_memory)
    return rewrite_nodes(graph, visit, regions=False)


def _buckets(graph: Graph, small: int) -> dict[Node, list[Node]]:
    """The members of each bucket, by its first."""
    places: dict[Node | None, int] = {None: -1}
    opened: dict[Hashable, _Bucket] = {}
    buckets = {}
    for place, node in enumerate(graph.nodes):
        places[node] = place
        if node.op != abstract.ALL_REDUCE:
            continue
        operand = node.inputs[0]
        if not operand.is_static or operand.nbytes > small or _is_reduction(operand):
            continue
        kind = (node.mesh, node.attrs["_axes"], node.attrs["reduce_op"], operand.dtype)
        bucket = opened.get(kind)
        if not bucket or places[operand.node] >= bucket.place or bucket.size > BUCKET_BYTES:
            bucket = opened[kind] = _Bucket(place, [])
            buckets[node] = bucket.members
        bucket.members.append(node)
        bucket.size += operand.nbytes
    return buckets


def _is_reduction(value: Value) -> bool:
    """Whether the value may itself be replaced, after a bucket has taken it as an operand."""
    return value.node is not None and value.node.op == abstract.ALL_REDUCE


def _reduce_together(b: Builder, members: list[Node]) -> list[Value]:
    operands, attrs = [member.inputs[0] for member in members], members[0].attrs
    start = len(b.nodes)
    flat = b.concat([b.reshape(value, [value.size]) for value in operands], 0)
    total = abstract.all_reduce(b, flat, attrs["_axes"], attrs["reduce_op"])
    abstract.explain(b.nodes[start:], f"{len(members)} partial results, reduced together")
    parts = b.SplitV(total, [value.size for value in operands], 0, num_split=len(operands))
    results = [b.reshape(part, value.sizes) for part, value in zip(parts, operands)]
    for result, member in zip(results, members):
        result.layout = member.output.layout
    return results
