"""Finds indices that count through a batch, so that each example can stay on its device.

    GatherNd(x, Pack(Range(n), i))                   ->  GatherV2(x, i, batch_dims=1)
    UnsortedSegmentSum(g, Reshape(i + Range(n) * c)) ->  the same, marked as keeping to its example

TensorFlow writes `gather_nd(batch_dims=1)` the first way, and the gradients of `top_k`, `sort` and
a batched `gather` the second.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import COMPILED, VIEWS
from tf_dtensor_rewrite.rules.segments import BY_EXAMPLE

_MATCHED = ("TopKV2", "GatherV2", "GatherNd", "ScatterNd", "UnsortedSegmentSum")
_MOST_INDICES = 1 << 24
_COUNTING: dict[str, Callable[..., Any]] = {
    "Range": np.arange,
    "Fill": np.full,
    "Mul": np.multiply,
    "Tile": np.tile,
    "Transpose": np.transpose,
}


def find_batch_indices(graph: Graph) -> Graph:
    bounds: dict[Value, int] = {}  # Indices that lie below these, or else an op has raised.

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op not in _MATCHED or COMPILED in node.attrs:  # XLA's gathers do not raise.
            return None
        if not node.has_fixed_sizes:
            return None
        if node.op == "TopKV2":
            bounds[node.outputs[1]] = node.inputs[0].sizes[-1]
        elif node.op == "GatherV2":
            table, indices, axis = node.inputs
            if axis.const is not None:
                bounds[_unviewed(indices)] = table.sizes[axis.const.item()]
        elif node.attrs.get("bad_indices_policy") != "IGNORE":
            found = (_gather if node.op == "GatherNd" else _scatter)(b, node, bounds)
            return [found] if found else None
        return None

    return rewrite_nodes(graph, visit)


def _gather(b: Builder, node: Node, bounds: dict[Value, int]) -> Value | None:
    table, points = node.inputs
    if not (column := _second_column(points, table)):
        return None
    bounds[_unviewed(column)] = table.sizes[1]
    return b.GatherV2(table, b.reshape(column, points.sizes[:-1]), 1, batch_dims=1)


def _scatter(b: Builder, node: Node, bounds: dict[Value, int]) -> Value | None:
    result = node.output
    updates, indices = node.inputs[:2] if node.op != "ScatterNd" else node.inputs[1::-1]
    depth = indices.sizes[-1] if node.op == "ScatterNd" and indices.rank > 1 else 1
    if not result.dtype.is_floating or math.prod(result.sizes[:depth]) >= 2**31:
        return None
    if depth == 1:
        examples = _examples(indices, result.sizes[0], bounds)
    else:
        column = _second_column(indices, result)
        examples = (
            result.sizes[0] if column and bounds.get(_unviewed(column)) == result.sizes[1] else 0
        )
        if column and examples:
            starts = b.Mul(b.iota(examples, 0, 2, column.dtype), result.sizes[1])
            indices = b.AddV2(b.reshape(column, (examples, column.size // examples)), starts)
    if examples < 2:
        return None
    shape = (examples, indices.size // examples)
    segments, count = b.reshape(indices, shape), math.prod(result.sizes[:depth])
    # Only a CPU raises on a bad index. Elsewhere it would reach the next example if, and only if,
    # that lies on the same device. A negative segment is dropped in every layout.
    owners = b.FloorDiv(segments, count // examples)
    segments = b.SelectV2(b.Equal(owners, b.iota(examples, 0, 2, owners.dtype)), segments, -1)
    updates = b.reshape(updates, (*shape, *result.sizes[depth:]))
    total = b.UnsortedSegmentSum(updates, segments, count, **{BY_EXAMPLE: True})
    return b.reshape(total, result.sizes)


def _examples(indices: Value, size: int, bounds: dict[Value, int]) -> int:
    """How many examples share `size` items, if each has a run of the indices to itself; or 0."""
    indices, terms = _unviewed(indices), []
    while (node := indices.node) and node.op == "AddV2" and node.inputs[0].shape == indices.shape:
        if (term := _counted(node.inputs[1])) is None:
            break
        terms.append(np.broadcast_to(term, indices.sizes).ravel())
        indices = node.inputs[0]
    bound = bounds.get(_unviewed(indices))
    if not terms or not bound or size % bound or indices.size % (size // bound):
        return 0
    starts = functools.reduce(np.add, terms).reshape(size // bound, -1)
    return size // bound if (starts == np.arange(0, size, bound)[:, None]).all() else 0


def _second_column(points: Value, table: Value) -> Value | None:
    """The second entries of pairs whose first entries name each row of a table in turn."""
    node, rank = points.node, points.rank
    if not node or rank < 2 or (points.sizes[0], points.sizes[-1]) != (table.sizes[0], 2):
        return None
    if node.op == "Pack":
        columns, axis = node.inputs, node.attrs["axis"]
    elif node.op == "ConcatV2":
        columns, axis = node.inputs[:-1], node.inputs[-1].tolist()
    else:
        return None
    if axis not in (-1, rank - 1) or [v.size for v in columns] != [points.size // 2] * 2:
        return None
    rows, count = _counted(columns[0]), table.sizes[0]
    is_counting = rows is not None and (np.arange(count) == rows.reshape(count, -1).T).all()
    return columns[1] if is_counting else None


def _counted(value: Value) -> np.ndarray | None:
    """The value of indices that were made by counting, even if they are too many to be folded."""
    node = value.node
    if value.const is not None or not node:
        return value.const
    if not value.is_static or value.size > _MOST_INDICES or value.dtype not in (tf.int32, tf.int64):
        return None
    is_view = node.op in (*VIEWS, "Cast") or (node.op == "Pack" and len(node.inputs) == 1)
    if not is_view and node.op not in _COUNTING:
        return None
    operands: list[Any] = [_counted(operand) for operand in node.inputs[: 1 if is_view else None]]
    if any(operand is None for operand in operands):
        return None
    result = operands[0] if is_view else _COUNTING[node.op](*operands)
    return np.reshape(result, value.sizes).astype(value.dtype.as_numpy_dtype)


def _unviewed(value: Value) -> Value:
    while value.node and value.node.op in VIEWS:
        value = value.node.inputs[0]
    return value
