"""Finds how many rows a sorted segment op makes, so that they can be sharded.

    s = FillEmptyRows(segments, rows=8); y: [?, 32] = SparseSegmentSum(x, i, s)
    ->  y: [8, 32] = EnsureShape(SparseSegmentSum(x, i, s))

TensorFlow makes as many rows as the last segment needs, so `embedding_lookup_sparse` leaves out
empty bags at the end. The number is known if no bag is empty, as in `safe_embedding_lookup_sparse`,
or if a user would refuse any other, as a concatenation with dense features does.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.grappler_like.simplify.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.tables import maker

SEGMENTS_OPERAND = {
    "SegmentSum": 1,
    "SparseSegmentSum": 2,
    "SparseSegmentMean": 2,
    "SparseSegmentSqrtN": 2,
}
"""The ops, and which of their operands names the segments."""

_FILLS_ROWS = ("RaggedFillEmptyRows", "SparseFillEmptyRows")

_FIRST_COLUMN = [[0, 0], [0, 1], [1, 1]], {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2}


def count_bags(graph: Graph) -> Graph:
    if any(node.op in SEGMENTS_OPERAND for node in graph.walk()):
        prune(graph)  # A user that never runs requires nothing.
    return fold_constants(graph) if _add_counts(graph) else graph


def _add_counts(graph: Graph) -> bool:
    """Returns whether it found any."""
    in_regions = [_add_counts(region) for node in graph.nodes for region in node.regions]
    nodes = [n for n in graph.nodes if n.op in SEGMENTS_OPERAND and n.output.sizes[:1] == (None,)]
    users = graph.users() if nodes else {}
    counts = {node: count for node in nodes if (count := _count(node, users[node.output]))}

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op in _FILLS_ROWS and (count := _filled_rows(node)):
            node.outputs[2].shape = (count,)  # It tells which rows were empty.
        if node not in counts:
            return None
        bags = b.add(node.op, node.inputs, node.attrs, [node.output.like()]).output
        return [b.EnsureShape(bags, shape=tf.TensorShape([counts[node], *bags.sizes[1:]]))]

    if counts:
        rewrite_nodes(graph, visit, regions=False)
    return bool(counts) or any(in_regions)


def _count(node: Node, users: Sequence[Node]) -> int | None:
    """The number of rows, in every call that raises no error."""
    segments = _source(node.inputs[SEGMENTS_OPERAND[node.op]], "Cast")
    if (filled := maker(segments, *_FILLS_ROWS)) and segments.index == 0:
        return _filled_rows(filled)
    return next(filter(None, map(_rows_required, users)), None)


def most_bags(segments: Value) -> int | None:
    """A bound on the number of segments, if they are the rows of a dense tensor's entries."""
    entries = _source(segments, "Cast")
    if (where := maker(entries, "Where")) and entries.rank > segments.rank:
        return where.inputs[0].sizes[0] if where.inputs[0].rank else None
    source = _source(segments, "Cast", "ExpandDims", "Reshape", "Tile", "GatherV2")
    if (numbering := maker(source, "Range")) and numbering.inputs[0].tolist() == 0:
        return source.sizes[0] if numbering.inputs[2].tolist() == 1 else None
    return int(source.const.max()) + 1 if source.const is not None and source.size else None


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


def _filled_rows(node: Node) -> int | None:
    """The rows of a sparse or a ragged tensor in which no row is empty any more."""
    shape = node.inputs[2]
    if reshape := maker(shape, "SparseReshape"):
        shape = reshape.inputs[2]
    known = shape.partial if shape.const is None else shape.const.ravel().tolist()
    return known[0] if known and known[0] and known[0] > 0 else None


def _rows_required(user: Node) -> int | None:
    """The first size of all the operands of an op that raises an error for any other."""
    axis = user.inputs[-1].tolist() if user.op == "ConcatV2" else None
    if axis is not None and user.output.rank and axis % user.output.rank:
        operands = user.inputs[:-1]
    else:
        operands = user.inputs if user.op in ("Pack", "AddN") else []
    return next((value.sizes[0] for value in operands if value.rank and value.sizes[0]), None)
