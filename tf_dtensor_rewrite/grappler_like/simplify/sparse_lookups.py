"""Finds the lookups of bags of any length, so that each owner pools its rows before they travel.

    u, i = Unique(ids); y = SparseSegmentSum(Gather(v, u), i, bags)
    ->  y = Relayout(PoolSegments(Read(v), CheckIds(ids), bags), [data, -])

That is `embedding_lookup_sparse`. With weights it ends in a `SegmentSum` instead, and a sum over a
ragged dimension in an `UnsortedSegmentSum`.

The bags can lie as the batch does only if their number is known: see `count_bags`. Their gradient
comes back by the bag too: see `sparse_bag_gradients`.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, pinned_layout
from tf_dtensor_rewrite.graph.lookup_ops import POOL_SEGMENTS, UPDATE_SEGMENTS
from tf_dtensor_rewrite.grappler_like.simplify.count_bags import SEGMENTS_OPERAND
from tf_dtensor_rewrite.grappler_like.simplify.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.sparse_bag_gradients import (
    BagGradient,
    gradients_by_bag,
)
from tf_dtensor_rewrite.grappler_like.simplify.tables import (
    POOLED_DTYPES,
    SCATTERS,
    Tables,
    gathers_rows,
    maker,
)
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.rules.segments import (
    SPARSE_SEGMENT_OPS,
    averaged,
    segment_sizes,
    zero_after,
)


class _Rows(NamedTuple):
    """A row of a table for each of some ids, times its weight if there are weights."""

    table: Value
    ids: Value
    weights: Value | None = None


def pool_sparse_lookups(graph: Graph, tables: Tables) -> None:
    if not any(_pooled(node, tables) for node in graph.nodes):
        return
    tables.read_in_place(graph, [rows.table for n in graph.nodes if (rows := _pooled(n, tables))])
    users = graph.users()
    spread: dict[Value, Mesh] = {}  # The segments of each lookup, with the mesh of its table.
    pooled_ids: set[Value] = set()
    gathered: dict[Value, Value] = {}  # Every device needs all the segments, but only once.

    def pool(b: Builder, node: Node) -> Sequence[Value] | None:
        measured = node.inputs[0] if node.op == "Shape" else None
        if measured and not measured.is_static and (rows := _rows(measured, tables)):
            length = b.Shape(rows.ids, out_type=node.output.dtype)  # A gradient asks for this.
            return [b.concat([length, b.const(rows.table.sizes[1:], length.dtype)], 0)]
        if rows := _pooled(node, tables):
            segments, mesh = _segments(node), tables.mesh(rows.table)
            gathered[segments] = gathered.get(segments) or _gathered_segments(b, segments, mesh)
            spread[_plain(segments)] = mesh
            pooled_ids.add(rows.ids)
            count = _bag_count(node, users[node.output])
            return [_pool(b, node, tables, rows, gathered[segments], count)]
        if node.op.startswith("SparseSegment") and (whole := gathered.get(node.inputs[2])):
            node.inputs[2], node.attrs = whole, node.attrs | {"Tsegmentids": whole.dtype}
        if node.op in SCATTERS and tables.handle(table := node.inputs[0]):
            parts = gradients_by_bag(b, *node.inputs[1:])
            fits = (p.ids in pooled_ids and p.bags.sizes[1:] == table.sizes[1:] for p in parts)
            if parts and all(fits):
                parts = [p._replace(segments=gathered.get(p.segments, p.segments)) for p in parts]
                _update(b, node, tables, parts)
                return []
        return None

    def gather_bags(b: Builder, node: Node) -> None:
        """Any other gradient of each id comes from its bag's, and those are fewer."""
        if node.op == "GatherV2" and (mesh := spread.get(_plain(node.inputs[1]))):
            bags = node.inputs[0]
            node.inputs[0] = _relayout(b, bags, Layout.replicated(mesh, bags.rank))

    rewrite_nodes(graph, pool, regions=False)
    prune(fold_constants(rewrite_nodes(graph, gather_bags, regions=False)))


def _segments(node: Node) -> Value:
    return node.inputs[2 if node.op in SPARSE_SEGMENT_OPS else 1]


def _pooled(node: Node, tables: Tables) -> _Rows | None:
    """The rows that a node adds up, if they come from a table and their bags vary in length."""
    if node.op not in (*SPARSE_SEGMENT_OPS, "SegmentSum", "UnsortedSegmentSum"):
        return None
    if node.output.dtype not in POOLED_DTYPES or _segments(node).rank != 1:
        return None
    if node.op in SPARSE_SEGMENT_OPS:
        return _gathered(node.inputs[0], node.inputs[1], tables)
    rows = _rows(node.inputs[0], tables)
    # A plain gather into fixed segments is left alone, so that it can be routed.
    return None if _segments(node).is_static and not (rows and rows.weights) else rows


def _rows(value: Value, tables: Tables) -> _Rows | None:
    if product := maker(value, "Mul"):
        rows, weights = _rows(product.inputs[0], tables), product.inputs[1]
        # This is how `embedding_lookup_sparse` weights rows, and it has a weight for each id.
        is_by_id = weights.shape == (value.sizes[0], *[1] * (value.rank - 1))
        is_by_id = is_by_id and (weights.is_static or maker(weights, "Reshape") is not None)
        return rows._replace(weights=weights) if rows and is_by_id and not rows.weights else None
    gather = value.node
    return (
        _gathered(gather.inputs[0], gather.inputs[1], tables)
        if gather and gathers_rows(gather)
        else None
    )


def _gathered(source: Value, indices: Value, tables: Tables) -> _Rows | None:
    """What the indices pick from a table, or from its rows for the distinct ids."""
    if indices.rank != 1:
        return None
    if tables.handle(source):
        return _Rows(source, indices)
    unique, lookup = maker(indices, "Unique"), source.node
    if (
        unique
        and lookup
        and tables.looked_up(lookup)
        and unique.outputs == [lookup.inputs[1], indices]
    ):
        return _Rows(lookup.inputs[0], unique.inputs[0])
    return None


def _gathered_segments(b: Builder, segments: Value, mesh: Mesh) -> Value:
    """The segments on every device, in 32 bits. One that is out of range stays so."""
    narrow, start = segments, len(b.nodes)
    if segments.dtype is tf.int64:
        narrow = b.Maximum(b.Minimum(segments, tf.int32.max), -1)
    narrow = b.cast(narrow, tf.int32)
    for step in (step for step in b.nodes[start:] if step.op != "Const"):
        step.output.symbolic = segments.symbolic
    return _relayout(b, narrow, Layout.replicated(mesh, 1))


def _pool(
    b: Builder, node: Node, tables: Tables, rows: _Rows, segments: Value, count: int | None
) -> Value:
    is_sorted = node.op != "UnsortedSegmentSum"
    given = [] if node.op in SEGMENTS_OPERAND else [b.cast(node.inputs[-1], tf.int32)]
    result = dataclasses.replace(node.output, shape=(count, *rows.table.sizes[1:]))
    if is_sorted:
        sizes = b.EnsureShape(segment_sizes(b, segments, *given), shape=tf.TensorShape([count]))
        given = [b.AddV2(zero_after(b, sizes), count) if count else b.Size(sizes)]
    ids = tables.ids_to_read(b, rows.table, rows.ids)
    operands = [rows.table, ids, rows.weights, segments, given[0]]
    bags = tables.pool(b, POOL_SEGMENTS, operands, result, is_sorted=is_sorted)
    layout = _batch_layout([segments, rows.ids], tables.mesh(rows.table), bags.rank)
    bags = _relayout(b, bags, layout) if layout else bags
    return averaged(b, node.op, bags, sizes) if is_sorted else bags


def _update(b: Builder, scatter: Node, tables: Tables, parts: Sequence[BagGradient]) -> None:
    table, one = scatter.inputs[0], b.const(1, scatter.inputs[2].dtype)
    checked = [tables.checked(b, table, part.ids) for part in parts]
    for ids, part in zip(checked, parts):
        segments = b.cast(part.segments, tf.int32)
        kept = b.SelectV2(b.GreaterEqual(segments, 0), ids, -1) if part.drops else ids
        attrs = {"T": one.dtype, "Tindices": ids.dtype, "subtracts": scatter.op.endswith("Sub")}
        b.add(UPDATE_SEGMENTS, [table, kept, part.bags, part.weights or one, segments], attrs, [])


def _bag_count(node: Node, users: Sequence[Node]) -> int | None:
    """The number of bags, if it is given, or `count_bags` has found it."""
    checks = [user.output for user in users if user.op == "EnsureShape"]
    return next((v.sizes[0] for v in (node.output, *checks) if v.rank and v.sizes[0]), None)


def _batch_layout(sources: list[Value], mesh: Mesh, rank: int) -> Layout | None:
    """Bags lie as the rows of the nearest sharded input from which their ids are made."""
    seen, queue = set(sources), collections.deque(sources)
    while queue:
        node = (value := queue.popleft()).node
        layout = pinned_layout(node) if node and node.op in ANNOTATIONS else value.layout
        if layout and layout.mesh == mesh and any(layout.dims[:1]) and not value.is_handle:
            return Layout.replicated(mesh, rank).with_dim(0, layout.dims[0])
        sources = [each for each in (node.inputs if node else ()) if each not in seen]
        seen.update(sources)
        queue += sources
    return None


def _plain(segments: Value) -> Value:
    """The segments before a check was added, or before a gradient raised them to zero."""
    while step := maker(segments, "Maximum", "AddV2"):
        segments = step.inputs[0]
    return segments


def _relayout(b: Builder, value: Value, layout: Layout) -> Value:
    attrs = {"T": value.dtype, "layout": layout, "_same_mesh": True}
    return b.add("Relayout", [value], attrs, [dataclasses.replace(value)]).output
