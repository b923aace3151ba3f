"""Finds how many rows a sorted segment op makes, so that they can be sharded.

    s = FillEmptyRows(segments, rows=8); y: [?, 32] = SparseSegmentSum(x, i, s)
    ->  y: [8, 32] = EnsureShape(SparseSegmentSum(x, i, s))

TensorFlow makes as many rows as the last segment needs, so `embedding_lookup_sparse` leaves out
empty bags at the end. The number is known if no bag is empty, as in `safe_embedding_lookup_sparse`,
or if a user would refuse any other, as a concatenation with dense features does.

Otherwise the rows of the batch are a bound. That many bags are made, and those that TensorFlow
leaves out are cut off. `sizes/delay_cuts.py` then moves the cut out of the way.

    y: [?, 32] = SparseSegmentSum(x, i, s)
    ->  y = Slice(SparseSegmentSumWithNumSegments(x, i, s, 8), 0, Max(s) + 1)
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.grappler_like.simplify.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.sparse_rows import repeat_by_search
from tf_dtensor_rewrite.grappler_like.simplify.tables import maker
from tf_dtensor_rewrite.rules.segments import segment_sizes, zero_after

SEGMENTS_OPERAND = {
    "SegmentSum": 1,
    "SparseSegmentSum": 2,
    "SparseSegmentMean": 2,
    "SparseSegmentSqrtN": 2,
}
"""The ops, and which of their operands names the segments."""

CUT = "_cuts_padding"
"""Marks a Slice that takes the real items of a padded tensor, which come first."""

_FILLS_ROWS = ("RaggedFillEmptyRows", "SparseFillEmptyRows")

_FIRST_COLUMN = [[0, 0], [0, 1], [1, 1]], {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2}


def count_bags(graph: Graph) -> Graph:
    rewrite_nodes(graph, repeat_by_search)
    if not any(node.op in SEGMENTS_OPERAND for node in graph.walk()):
        return graph
    _add_counts(prune(graph))  # A user that never runs requires nothing.
    return fold_constants(graph)


def _add_counts(graph: Graph) -> None:
    for region in (region for node in graph.nodes for region in node.regions):
        _add_counts(region)
    users = graph.users()

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op in _FILLS_ROWS:
            return _with_counted_flags(b, node)
        if node.op not in SEGMENTS_OPERAND or node.output.sizes[:1] != (None,):
            return None
        segments = node.inputs[SEGMENTS_OPERAND[node.op]]
        filled = _filled_rows(b, segments)
        if count := (filled and filled.tolist()) or _rows_required(users[node.output]):
            bags = b.add(node.op, node.inputs, node.attrs, [node.output.like()]).output
            return [b.EnsureShape(bags, shape=tf.TensorShape([count, *bags.sizes[1:]]))]
        if filled:
            return [_with_rows(b, node, filled)]
        most = _most_bags(b, graph, segments) if segments.rank == 1 else None
        return [_padded_and_cut(b, node, segments, most)] if most else None

    rewrite_nodes(graph, visit, regions=False)


def _with_rows(b: Builder, node: Node, rows: Value) -> Value:
    """The same op, but told how many rows to make."""
    op = "UnsortedSegmentSum" if node.op == "SegmentSum" else f"{node.op}WithNumSegments"
    return b.op(op, *node.inputs, rows)  # type: ignore[no-any-return]


def _padded_and_cut(b: Builder, node: Node, segments: Value, most: Value) -> Value:
    count = b.AddV2(b.cast(b.Maximum(b.Max(segments, 0), -1), tf.int32), 1)
    if node.op == "SegmentSum":  # Its unsorted stand-in would not mind their order.
        count = b.AddV2(count, zero_after(b, segment_sizes(b, segments, most)))
    bags = _with_rows(b, node, most)
    return cut_padding(b, bags, [count, *[-1] * (bags.rank - 1)])


def cut_padding(b: Builder, padded: Value, sizes: Sequence[Value | int]) -> Value:
    """The first items of a tensor. A size of -1 takes a whole dimension."""
    attrs = {"T": padded.dtype, "Index": tf.int32, CUT: True}
    return b.emit("Slice", [padded, b.const([0] * padded.rank), b.Pack(list(sizes))], attrs)[0]


def _most_bags(b: Builder, graph: Graph, segments: Value) -> Value | None:
    """The rows of the dense, ragged or sparse tensor whose entries the segments belong to."""
    source = _source(segments, "Cast", "ExpandDims", "Reshape", "Squeeze", "Tile", "GatherV2")
    if (numbering := maker(source, "Range")) and numbering.inputs[0].tolist() == 0:
        return rows_of(b, source) if numbering.inputs[2].tolist() == 1 else None
    if source.const is not None:
        return b.const(int(source.const.max()) + 1) if source.size else None
    indices = _source(segments, "Cast")
    if indices.rank != 2:
        return None
    if where := maker(indices, "Where"):
        return rows_of(b, where.inputs[0]) if where.inputs[0].rank else None
    if conversion := maker(indices, "RaggedTensorToSparse"):
        return b.Sub(rows_of(b, conversion.inputs[0]), 1)  # type: ignore[no-any-return]
    if indices in graph.params[:-2]:  # A sparse argument is its indices, values and dense shape.
        shape = graph.params[graph.params.index(indices) + 2]
        return b.const(shape.partial[0]) if shape.partial and shape.partial[0] else None
    return None


def rows_of(b: Builder, value: Value) -> Value:
    """The first size of a value, as a scalar."""
    return b.Unpack(b.Shape(value), num=value.rank)[0]  # type: ignore[no-any-return]


def _source(segments: Value, *ops: str) -> Value:
    """The value from which these ops, or a slice of its first column, make the segments."""
    while (step := segments.node) and (step.op in ops or _takes_first_column(step)):
        segments = step.inputs[0]
    return segments


def _takes_first_column(node: Node) -> bool:
    masks = {name: bits for name, bits in node.attrs.items() if name.endswith("_mask") and bits}
    return (
        node.op == "StridedSlice"
        and ([v.tolist() for v in node.inputs[1:]], masks) == _FIRST_COLUMN
    )


def _filled_rows(b: Builder, segments: Value) -> Value | None:
    """The number of rows, if the segments are those of a tensor in which no row is empty."""
    source = _source(segments, "Cast")
    filling = maker(source, *_FILLS_ROWS)
    return _rows_to_fill(b, filling) if filling and source.index == 0 else None


def _rows_to_fill(b: Builder, filling: Node) -> Value:
    shape = filling.inputs[2]
    if reshape := maker(shape, "SparseReshape"):
        wanted = reshape.inputs[2]
        # It may have been given -1, unless it is the product that flattens leading dimensions.
        pack = maker(wanted, "Pack")
        known = wanted.partial if wanted.const is None else wanted.tolist()
        if (known and (known[0] or -1) > 0) or (pack and maker(pack.inputs[0], "Prod")):
            shape = wanted
    return b.cast(b.GatherV2(shape, 0, 0) if shape.rank else shape, tf.int32)


def _with_counted_flags(b: Builder, filling: Node) -> list[Value]:
    """The results of filling empty rows. The third tells of each row whether it was empty."""
    outputs = [value.like() for value in filling.outputs]
    node = b.add(filling.op, filling.inputs, filling.attrs, outputs)
    return [*outputs[:2], b.Reshape(outputs[2], b.Pack([_rows_to_fill(b, node)])), outputs[3]]


def same_rows(node: Node) -> list[Value]:
    """The operands of an op that raises an error unless their first sizes are equal."""
    axis = node.inputs[-1].tolist() if node.op == "ConcatV2" else None
    if axis is not None and node.output.rank and axis % node.output.rank:
        operands = node.inputs[:-1]
    else:
        operands = node.inputs if node.op in ("Pack", "AddN") else []
    return [value for value in operands if value.rank]


def _rows_required(users: Sequence[Node]) -> int | None:
    sizes = (value.sizes[0] for user in users for value in same_rows(user))
    return next(filter(None, sizes), None)
