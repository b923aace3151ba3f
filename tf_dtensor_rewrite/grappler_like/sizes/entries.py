"""Follows sizes through the small integer tensors in which a graph computes with shapes.

s = Shape(x: [n0, n1, 8])            [n0, n1, 8]
rows = Prod(s[:2])                   n0*n1
Pack(rows, 8)                        [n0*n1, 8]
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_dtensor_rewrite.graph import Node, Value, inference
from tf_dtensor_rewrite.grappler_like.sizes.facts import Facts, holds_sizes
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, is_never_negative, quotient

# Ops that only rearrange entries, with the operands that hold those.
_REARRANGING = {"Pack": slice(None), "ConcatV2": slice(-1)} | dict.fromkeys(
    "StridedSlice Slice GatherV2 Unpack Reshape Squeeze ExpandDims Cast Transpose".split(), slice(1)
)


def entries_of(node: Node, operands: Sequence[Facts]) -> Sequence[Shape | None]:
    """The entries of each result, or of none if nothing is known."""
    first = operands[0].shape if operands else None
    if node.op in ("Shape", "Size", "Rank") and first is not None and not node.inputs[0].is_handle:
        size = None if None in first else math.prod(first)
        return [{"Shape": first, "Size": (size,), "Rank": (len(first),)}[node.op]]
    if not all(holds_sizes(v.dtype, facts.shape) for v, facts in zip(node.inputs, operands)):
        return []
    if node.op in _REARRANGING or node.op == "DynamicStitch":
        return _rearranged(node, operands)
    if node.op in _ARITHMETIC:
        combine = np.frompyfunc(functools.partial(_unless_unknown, _ARITHMETIC[node.op]), 2, 1)
        return [tuple(np.ravel(combine(*(facts.array for facts in operands))))]
    vectors = [tuple(facts.array.ravel()) for facts in operands]
    if node.op == "Prod" and len(first or ()) == 1 and vectors[1] in ((0,), (-1,)):
        return [(None if None in vectors[0] else math.prod(vectors[0]),)]
    if node.op == "BroadcastArgs":
        return [tuple(_broadcast(*pair) for pair in _aligned(*vectors))]
    if node.op == "ConcatOffset":
        return _concat_offsets(vectors[0][0], vectors[1:])
    return []


def broadcast_axes(operands: Sequence[Facts]) -> list[Shape]:
    """The results of BroadcastGradientArgs, but for dimensions that only happen to be 1.

    A sum over such a dimension changes nothing, and the Reshape after it restores the shape.
    """
    if not all(facts.entries or facts.shape == (0,) for facts in operands):
        return []
    pairs = _aligned(*(facts.entries or () for facts in operands))
    if any(None in pair or (pair[0] != pair[1] and 1 not in pair) for pair in pairs):
        return []
    ranks = [len(facts.entries or ()) for facts in operands]
    return [
        tuple(
            dim
            for dim, pair in enumerate(pairs)
            if dim < len(pairs) - rank or (pair[side] == 1 and pair[0] != pair[1])
        )
        for side, rank in enumerate(ranks)
    ]


def _rearranged(node: Node, operands: Sequence[Facts]) -> list[Shape | None]:
    """Runs TensorFlow's kernel on the entries' serial numbers."""
    moved = _REARRANGING.get(node.op) or slice(len(operands) // 2, None)
    inputs = list(map(Facts.as_operand, operands, node.inputs))
    table: list[Any] = []
    for index in range(len(inputs))[moved]:
        array, dtype = operands[index].array, inputs[index].dtype
        numbers = np.arange(len(table), len(table) + array.size, dtype=dtype.as_numpy_dtype)
        inputs[index] = Value(dtype, array.shape, const=numbers.reshape(array.shape))
        table += array.ravel().tolist()
    if any(value.const is None for value in inputs):
        return []
    return [
        tuple(table[number] for number in value.const.ravel())
        if value.const is not None and holds_sizes(value.dtype, value.shape)
        else None
        for value in inference.infer(node.op, inputs, node.attrs)
    ]


def _unless_unknown(combine: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    return None if x is None or y is None else combine(x, y)


def _larger(x: int | Size, y: int | Size) -> int | Size | None:
    return x if is_never_negative(x - y) else y if is_never_negative(y - x) else None


def _smaller(x: int | Size, y: int | Size) -> int | Size | None:
    return _unless_unknown(operator.sub, x + y, _larger(x, y))  # type: ignore[no-any-return]


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": quotient,
    "Maximum": _larger,
    "Minimum": _smaller,
}


def _aligned(first: Shape, second: Shape) -> list[tuple[Any, Any]]:
    """The sizes that meet when two shapes are broadcast."""
    rank = max(len(first), len(second))
    return list(zip(*((1,) * (rank - len(shape)) + shape for shape in (first, second))))


def _broadcast(x: Any, y: Any) -> Any:
    return y if x == 1 else x if y in (1, x) else None


def _concat_offsets(axis: Any, shapes: Sequence[Shape]) -> list[Shape | None]:
    if not isinstance(axis, int) or not shapes[0]:
        return []
    axis %= len(shapes[0])
    offsets: list[Shape | None] = []
    start = 0
    for shape in shapes:
        offsets.append(tuple(start if dim == axis else 0 for dim in range(len(shape))))
        start = _unless_unknown(operator.add, start, shape[axis])
    return offsets
