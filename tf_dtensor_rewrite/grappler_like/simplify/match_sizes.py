"""States sizes that kernels require to be equal, and that TensorFlow's shape functions miss.

    y = UnsortedSegmentSum(values: [40], rows: [?], n)
    ->  y = UnsortedSegmentSum(values, Reshape(rows, Shape(values)[:1]): [40], n)

That is a sum over a ragged dimension, whose values can then stay sharded. Likewise a lookup in a
hash table of scalars is marked as having the shape of its keys, and a ragged tensor that is made
sparse keeps its number of rows.
"""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.inference import ITEM_FOR_ITEM


def match_sizes(graph: Graph) -> Graph:
    matched: dict[Value, Value] = {}

    def visit(b: Builder, node: Node) -> list[Value] | None:
        node.inputs = [matched.get(value, value) for value in node.inputs]
        if node.op == "LookupTableFindV2" and _finds_scalars(node):
            node.attrs = node.attrs | {ITEM_FOR_ITEM: True}
        elif node.op == "RaggedTensorToSparse":
            return _with_counted_rows(b, node)
        elif node.op.startswith("UnsortedSegment"):
            values, rows = node.inputs[:2]
            if rows.shape == (None,) and values.rank and not _is_looked_up(values):
                length = b.Slice(b.Shape(values, out_type=tf.int64), [0], [1])
                node.inputs[1] = matched[rows] = b.Reshape(rows, length)
        return None

    return rewrite_nodes(graph, visit)


def _with_counted_rows(b: Builder, node: Node) -> list[Value]:
    """The sparse form of a ragged tensor, with the first size taken from its row splits."""
    outputs = [value.like() for value in node.outputs]
    b.add(node.op, node.inputs, node.attrs, outputs)
    rows = b.Sub(b.Shape(node.inputs[0], out_type=tf.int64), 1)
    return [*outputs[:2], b.concat([rows, b.Slice(outputs[2], [1], [-1])], 0)]


def _finds_scalars(node: Node) -> bool:
    """Only a matrix of keys may be a list of vectors, each of which is one key."""
    _, keys, default = node.inputs
    has_scalar_keys = keys.rank == node.output.rank or keys.rank != 2
    return default.shape == () and keys.rank > 0 and has_scalar_keys


def _is_looked_up(values: Value) -> bool:
    """Whether these are rows of a table, perhaps weighted. Their sum is planned as one lookup."""
    source = values.node
    if source and source.op == "Mul":
        source = source.inputs[0].node
    return source is not None and source.op in ("GatherV2", "ResourceGather")
