"""Finds indices that count through a batch, so that each example can stay on its device.

    GatherNd(x, Pack(Range(n), i, j))                 ->  the same, marked as keeping to its example
    UnsortedSegmentSum(g, Reshape(i + Range(n) * c))  ->  the same, marked likewise

TensorFlow writes `gather_nd(batch_dims=1)`, its gradient, and what `vectorized_map` makes of a
`gather_nd` the first way. It writes the gradients of `top_k`, `sort` and a batched `gather` the
second way. The box indices of `crop_and_resize` are often a plain `Range(n)`. The rule of a marked
op gives the indices and the tensor that they index one batch factor.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import COMPILED, VIEWS
from tf_dtensor_rewrite.rules.indexing import BY_EXAMPLE

# For each op that takes points, the operand that holds them.
_POINTS = {"GatherNd": 1, "ScatterNd": 0} | {
    f"TensorScatter{kind}": 1 for kind in ("Update", "Add", "Sub", "Min", "Max")
}
# For each op that takes boxes, the operand that says which image each belongs to.
_BOX_INDICES = {"CropAndResize": 2, "CropAndResizeGradImage": 2, "CropAndResizeGradBoxes": 3}
_MATCHED = {"TopKV2", "GatherV2", "UnsortedSegmentSum", *_POINTS, *_BOX_INDICES}
_MOST_INDICES = 1 << 24
_COUNTING: dict[str, Callable[..., Any]] = {
    "Range": np.arange,
    "Fill": np.full,
    "Mul": np.multiply,
    "Tile": np.tile,
    "BroadcastTo": np.broadcast_to,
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
        elif _counts_through_batch(node):
            node.attrs = node.attrs | {BY_EXAMPLE: True}
        elif _sums_rows(node) and (found := _segment_sum_by_example(b, node, bounds)):
            return [found]
        return None

    return rewrite_nodes(graph, visit)


def _counts_through_batch(node: Node) -> bool:
    """Whether each example has an equal run of the op's points or boxes, which index only it."""
    if node.op in _BOX_INDICES:
        place = _BOX_INDICES[node.op]  # The images and then the boxes come just before.
        images = node.output if node.op.endswith("Image") else node.inputs[place - 2]
        return _names_each_row(node.inputs[place], images.sizes[0])
    if node.op not in _POINTS:
        return False
    points = node.inputs[_POINTS[node.op]]
    count = (node.inputs[0] if node.op == "GatherNd" else node.output).sizes[0]
    is_batched = points.rank > 1 and points.sizes[0] == count
    return is_batched and _names_each_row(_first_column(points), count)


def _names_each_row(indices: Value | None, count: int) -> bool:
    """Whether the indices are 0, 1, ..., count - 1, each repeated equally often."""
    if indices is None or indices.size % count or (rows := counted(indices)) is None:
        return False
    return bool((np.arange(count) == rows.reshape(count, -1).T).all())


def _sums_rows(node: Node) -> bool:
    """A ScatterNd of points with one entry is an UnsortedSegmentSum too."""
    if node.op == "ScatterNd":
        points = node.inputs[0]
        is_checked = node.attrs.get("bad_indices_policy") != "IGNORE"
        return is_checked and (points.rank == 1 or points.sizes[-1] == 1)
    return node.op == "UnsortedSegmentSum"


def _segment_sum_by_example(b: Builder, node: Node, bounds: dict[Value, int]) -> Value | None:
    result = node.output
    updates, indices = node.inputs[1::-1] if node.op == "ScatterNd" else node.inputs[:2]
    if not result.dtype.is_floating or result.sizes[0] >= 2**31:
        return None
    examples = _examples(indices, result.sizes[0], bounds)
    if examples < 2:
        return None
    shape = (examples, indices.size // examples)
    segments, count = b.reshape(indices, shape), result.sizes[0]
    # Only a CPU raises on a bad index. Elsewhere it would reach the next example if, and only if,
    # that lies on the same device. A negative segment is dropped in every layout.
    owners = b.FloorDiv(segments, count // examples)
    segments = b.SelectV2(b.Equal(owners, b.iota(examples, 0, 2, owners.dtype)), segments, -1)
    updates = b.reshape(updates, (*shape, *result.sizes[1:]))
    total = b.UnsortedSegmentSum(updates, segments, count, **{BY_EXAMPLE: True})
    return b.reshape(total, result.sizes)


def _examples(indices: Value, size: int, bounds: dict[Value, int]) -> int:
    """Into how many examples the indices fall, or 0 if they cannot be shown to keep to them.

    They must be `i + starts`, where an earlier op has shown that i is below some c, and the starts
    are 0, c, 2c, ... up to `size`, each repeated equally often.
    """
    indices, terms = _unviewed(indices), []
    while (node := indices.node) and node.op == "AddV2" and node.inputs[0].shape == indices.shape:
        if (term := counted(node.inputs[1])) is None:
            break
        terms.append(np.broadcast_to(term, indices.sizes).ravel())
        indices = node.inputs[0]
    bound = bounds.get(_unviewed(indices))
    if not terms or not bound or size % bound or indices.size % (size // bound):
        return 0
    starts = functools.reduce(np.add, terms).reshape(size // bound, -1)
    return size // bound if (starts == np.arange(0, size, bound)[:, None]).all() else 0


def _first_column(points: Value) -> Value | None:
    """The first entry of each point, if the points were put together from columns."""
    node, last = points.node, (-1, points.rank - 1)
    if node and node.op == "Pack" and node.attrs["axis"] in last:
        return node.inputs[0]
    if node and node.op == "ConcatV2" and node.inputs[-1].tolist() in last:
        return node.inputs[0] if node.inputs[0].sizes[-1] == 1 else _first_column(node.inputs[0])
    return None


def counted(value: Value) -> np.ndarray | None:
    """The value of indices that were made by counting, even if they are too many to be folded."""
    node = value.node
    if value.const is not None or not node:
        return value.const
    if not value.is_static or value.size > _MOST_INDICES or value.dtype not in (tf.int32, tf.int64):
        return None
    is_view = node.op in (*VIEWS, "Cast") or (node.op == "Pack" and len(node.inputs) == 1)
    if not is_view and node.op not in _COUNTING:
        return None
    operands: list[Any] = [counted(operand) for operand in node.inputs[: 1 if is_view else None]]
    if any(operand is None for operand in operands):
        return None
    result = operands[0] if is_view else _COUNTING[node.op](*operands)
    return np.reshape(result, value.sizes).astype(value.dtype.as_numpy_dtype)


def _unviewed(value: Value) -> Value:
    while value.node and value.node.op in VIEWS:
        value = value.node.inputs[0]
    return value
