"""Writes the ops of `graph/lookup_ops.py` with the stock ops that are fastest on their device.

    y = PoolRows(table, ids)     ->   y = Compiled { table[ids[:, 0]] + table[ids[:, 1]] + ... }
    UpdateRows(v, ids, bags)     ->   Compiled { ResourceScatterAdd(v, ids, Broadcast(bags)) }

That is for many ids on a CPU. XLA makes one loop of each, which has no row for each id, and which
waits for several rows of the table at a time. That is three to five times as fast as TensorFlow's
kernels, which other lookups on a CPU get, on just the device's own ids. Accelerators gather a row
for every id and mask the others', in static shapes.

The pass comes after `order_effects`, which thus sees an update as one write that cannot fail.
"""

import functools
import itertools

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.kernels import is_tpu_build
from tf_dtensor_rewrite.graph.lookup_ops import (
    CHECK_IDS,
    POOL_ROWS,
    READ_IN_PLACE,
    SIGNATURES,
    UPDATE_ROWS,
    UPDATE_SEGMENTS,
)
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.cluster.compile import compile_clusters
from tf_dtensor_rewrite.rules.indexing import checked
from tf_dtensor_rewrite.targets.traits import traits_of

_COMPILED_IDS = 1024
"""From this many ids on, an op saves more by being compiled than the call costs."""

_UNROLLED_IDS = 64
"""The longest bag that is compiled. The time to compile it grows with its length."""


def open_lookups(graph: Graph, *, compiles: bool) -> Graph:
    for node in graph.nodes:
        for region in node.regions:
            open_lookups(region, compiles=compiles)
    if not any(node.op in SIGNATURES or READ_IN_PLACE in node.attrs for node in graph.nodes):
        return graph
    _finish_lookups_before_writes(graph)
    clusters: list[list[Node]] = []

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if READ_IN_PLACE in node.attrs:
            return [_read_in_place(b, node)]
        if not (compiles and _is_worth_compiling(node)):
            return open_lookup(b, node) if node.op in SIGNATURES else None
        start = len(b.nodes)
        results = [_pool_unrolled(b, node)] if node.outputs else _update(b, node, kernel_skips=True)
        clusters.append([each for each in b.nodes[start:] if each.op != "Const"])
        return results

    return compile_clusters(rewrite_nodes(graph, visit, regions=False), clusters)


def open_lookup(b: Builder, node: Node) -> list[Value]:
    """Builds what one of the ops means, and returns its results."""
    if node.op in (UPDATE_ROWS, UPDATE_SEGMENTS):
        return _update(b, node, kernel_skips=traits_of(node.mesh).needs_static_shapes)
    result = _check(b, node) if node.op == CHECK_IDS else _pool(b, node)
    result.shape, result.layout = node.output.shape, node.output.layout
    return [result]


def _read_in_place(b: Builder, node: Node) -> Value:
    """After a scatter or a gather on a variable, every read copies it until this is undone."""
    b.DisableCopyOnRead(node.inputs[0])
    allowed = b.nodes[-1]
    table = b.ReadVariableOp(node.inputs[0], dtype=node.output.dtype)
    b.nodes[-1].controls = (allowed,)
    return table


def _finish_lookups_before_writes(graph: Graph) -> None:
    """A write copies the whole table if a lookup still holds what was read in place."""
    holders: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            if value.node and READ_IN_PLACE in value.node.attrs:
                holders.setdefault(value.node.inputs[0], []).append(node)
        for value in node.inputs:
            if value in holders and effect(node) >= Effect.WRITE:
                waits = (each for each in holders.pop(value) if each is not node)
                node.controls = tuple(dict.fromkeys([*node.controls, *waits]))


def _check(b: Builder, node: Node) -> Value:
    ids, rows, dtype = node.inputs[0], node.attrs["rows"], node.output.dtype
    ids = b.cast(ids, tf.int64 if tf.int64 in (ids.dtype, dtype) else tf.int32)
    if traits_of(node.mesh).raises_on_bad_index and not node.origin.jit_compile:
        return b.cast(checked(b, ids, rows), dtype)
    return b.cast(b.SelectV2(_is_within(b, ids, rows), ids, -1), dtype)


def _is_within(b: Builder, ids: Value, rows: int) -> Value:
    return b.LogicalAnd(b.GreaterEqual(ids, 0), b.Less(ids, rows))


def _pool(b: Builder, node: Node) -> Value:
    if not traits_of(node.mesh).works_row_by_row:
        return _pool_masked_rows(b, node)
    table, ids, weights = node.inputs[:3]
    places = _places(b, ids, table) if node.attrs["skips"] else None
    if node.op == POOL_ROWS:
        *outer, length = b.Unpack(b.shape(ids), num=ids.rank, axis=0)
        count = functools.reduce(b.Mul, outer)
        every = b.Range(0, b.Mul(count, length), 1) if places is None else b.cast(places, tf.int32)
        segments = b.Div(every, length)
    else:
        segments, count = _picked(b, node.inputs[3], ids, places), node.inputs[4]
    own = _picked(b, ids, ids, places)
    if weights.rank or not node.attrs.get("is_sorted", True):
        rows = b.GatherV2(table, own, 0)
        rows = b.Mul(rows, _picked(b, weights, ids, places)) if weights.rank else rows
        bags = b.UnsortedSegmentSum(rows, segments, count)
    elif node.op == POOL_ROWS and places is not None and not node.has_fixed_sizes:
        bags = _gather_then_sum(b, table, own, segments, count)
    else:
        bags = b.SparseSegmentSumWithNumSegments(table, own, segments, count)
    if node.op == POOL_ROWS and len(outer) > 1:
        return b.Reshape(bags, b.Pack([*outer, *table.sizes[1:]]))
    return bags


def _gather_then_sum(b: Builder, table: Value, ids: Value, segments: Value, count: Value) -> Value:
    """Pools bags that cannot be compiled, and of which a device has only a few ids each.

    `SparseSegmentSum` would wait for the memory anew in each bag, while a gather fetches ahead.
    `SegmentSum` ends at the last bag that has an id, so one more bag is added and then cut off.
    """
    rows = b.GatherV2(table, b.concat([ids, b.const([0], ids.dtype)], 0), 0)
    bags = b.SegmentSum(rows, b.concat([segments, b.Pack([count])], 0))
    return b.Slice(bags, [0] * table.rank, b.Pack([count, *table.sizes[1:]]))


def _pool_masked_rows(b: Builder, node: Node) -> Value:
    table, ids, weights = node.inputs[:3]
    rows = _rows(b, table, ids, weights, skips=True)
    if node.op == POOL_ROWS:
        return b.Sum(rows, ids.rank - 1)
    return b.UnsortedSegmentSum(rows, *node.inputs[3:])


def _pool_unrolled(b: Builder, node: Node) -> Value:
    """Masking takes as long as the rest, so it is left out where every id is in the table."""
    (table, ids, weights), skips = node.inputs, node.attrs["skips"]
    split = functools.partial(b.Unpack, num=ids.sizes[-1], axis=ids.rank - 1)
    factors = split(weights) if weights.rank else itertools.repeat(weights)
    return b.AddN([_rows(b, table, *each, skips=skips) for each in zip(split(ids), factors)])


def _rows(b: Builder, table: Value, ids: Value, weights: Value, *, skips: bool) -> Value:
    """A weighted row for each id. If it `skips`, one outside the table gives zeros."""
    hit = _is_within(b, ids, table.sizes[0]) if skips else None
    rows = b.GatherV2(table, b.SelectV2(hit, ids, 0) if hit else ids, 0)
    rows = b.Mul(rows, weights) if weights.rank else rows
    if hit is None:
        return rows
    for _ in table.sizes[1:]:
        hit = b.ExpandDims(hit, -1)
    return b.SelectV2(hit, rows, 0)


def _places(b: Builder, ids: Value, table: Value) -> Value:
    """Where the ids that are in the table stand, once the ids are flattened."""
    return b.Reshape(b.Where(_is_within(b, b.Reshape(ids, [-1]), table.sizes[0])), [-1])


def _picked(b: Builder, value: Value, ids: Value, places: Value | None) -> Value:
    """The items at some places, or all, of a value that broadcasts against the ids."""
    leading, item = value.sizes[: ids.rank], value.sizes[ids.rank :]
    if places is not None and leading == (*ids.sizes[:-1], 1) and ids.sizes[-1]:
        places = b.Div(places, ids.sizes[-1])
    elif leading != ids.sizes or not (ids.is_static or value is ids):
        value = b.BroadcastTo(value, b.concat([b.shape(ids), b.const(item, tf.int32)], 0))
    flat = b.Reshape(value, [-1, *item])
    return flat if places is None else b.GatherV2(flat, places, 0)


def _is_worth_compiling(node: Node) -> bool:
    if not node.has_fixed_sizes:
        return False
    is_on_bags = node.op == POOL_ROWS and node.inputs[1].sizes[-1] <= _UNROLLED_IDS
    if not (is_on_bags or node.op == UPDATE_ROWS) or not traits_of(node.mesh).works_row_by_row:
        return False
    is_large = node.inputs[1].size >= _COMPILED_IDS
    return is_large and node.attrs["T"] in (tf.float32, tf.float64) and not is_tpu_build()


def _update(b: Builder, node: Node, *, kernel_skips: bool) -> list[Value]:
    """XLA's scatter skips an id outside the table. For TensorFlow's, those are taken out first."""
    (table, ids, rows, weights), divisor = node.inputs[:4], None
    places = None if kernel_skips else _places(b, ids, table)
    if node.op == UPDATE_SEGMENTS:
        rows = b.GatherV2(rows, _picked(b, node.inputs[4], ids, places), 0)
    else:
        divisor, scale = node.inputs[4:]
        rows = rows if scale.tolist() == 1 else b.Mul(rows, scale)
        every = ids.sizes + table.sizes[1:]
        rows = b.BroadcastTo(rows, every) if kernel_skips else _picked(b, rows, ids, places)
    if not kernel_skips:
        weights = _picked(b, weights, ids, places) if weights.rank else weights
        ids = _picked(b, ids, ids, places)
    if weights.rank:
        rows = b.Mul(rows, weights)
    if node.attrs.get("squares"):
        rows = b.Square(rows)
    if divisor and divisor.rank:  # XLA's gather takes the nearest row for an id that is skipped.
        rows = b.DivNoNan(rows, b.GatherV2(divisor, ids, 0))
    b.op(
        "ResourceScatterSub" if node.attrs["subtracts"] else "ResourceScatterAdd", table, ids, rows
    )
    return []
