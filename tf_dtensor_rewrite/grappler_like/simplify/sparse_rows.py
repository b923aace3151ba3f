"""Finds the row of each value of a ragged tensor without making a dense tensor of them all.

`tf.repeat`, and so `value_rowids`, tiles its operand to the length of the longest row, and masks
that. One long row makes this large, and its size depends on data, so no plan can count it.

    mask = Range(Max(lengths)) < lengths[:, None]; y = Flat(Tile(x[:, None]))[Where(Flat(mask))]
    ->  y = x[UpperBound(Cumsum(lengths), Range(Sum(lengths)))]
"""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.grappler_like.simplify.tables import gathers_rows, maker


def repeat_by_search(b: Builder, node: Node) -> list[Value] | None:
    """Replaces the gather that ends `tf.repeat` of a vector, and leaves any other op."""
    if node.op != "GatherV2" or not gathers_rows(node) or node.output.rank != 1:
        return None
    tile = _before(node.inputs[0], "Reshape", "Tile")
    less = _before(node.inputs[1], "Squeeze", "Where", "Reshape", "Less")
    if not (tile and less) or node.inputs[1].rank != 1:
        return None
    (column, multiples), (places, lengths) = tile.inputs, less.inputs
    counting, pack = maker(places, "Range"), maker(multiples, "Pack")
    if not (counting and pack and _is_column(column) and _is_column(lengths)):
        return None
    start, longest, step = counting.inputs
    is_full_width = pack.inputs[0].tolist() == 1 and pack.inputs[1] is longest
    if not is_full_width or (start.tolist(), step.tolist()) != (0, 1):
        return None
    counts = b.cast(b.Maximum(b.Minimum(b.Reshape(lengths, [-1]), longest), 0), tf.int32)
    ends, every = b.Cumsum(counts, 0), b.iota(b.Sum(counts, 0))
    rows = b.UpperBound(b.ExpandDims(ends, 0), b.ExpandDims(every, 0))
    repeated = b.GatherV2(b.Reshape(column, [-1]), b.Reshape(rows, [-1]), 0)
    repeated.shape = node.output.shape
    return [repeated]


def _is_column(value: Value) -> bool:
    return value.rank == 2 and value.sizes[1] == 1


def _before(value: Value, *ops: str) -> Node | None:
    """The last of these ops, if each makes the first operand of the one before it."""
    node = maker(value, ops[0])
    return _before(node.inputs[0], *ops[1:]) if node and ops[1:] else node
