"""How the ops that work along a dimension, or that take sizes as operands, run on padded tensors.

Each function gets the op as it was, and its padded operands. It returns the padded results.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_dtensor_rewrite.collectives.block import resize, zero
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ops import COMPILED
from tf_dtensor_rewrite.graph.selection import GRADIENT, known_entries, select
from tf_dtensor_rewrite.grappler_like.sizes.facts import Facts, Guards
from tf_dtensor_rewrite.grappler_like.sizes.padding import Padding, require
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, quotient


@dataclasses.dataclass
class PaddedOp:
    """One op while it is being padded.

    Attributes:
        node: The op with its symbolic shapes.
        inputs, attrs: Those of the padded op. They start as its padded operands and its own.
    """

    b: Builder
    node: Node
    padding: Padding
    guards: Guards
    facts: Mapping[Value, Facts]
    inputs: list[Value]
    attrs: dict[str, Any]

    def require(self, holds: object) -> None:
        require(holds, self.node.op)

    def mask(self, index: int, fill: Any, dims: Sequence[int] | None = None) -> None:
        value = self.node.inputs[index]
        along = range(value.rank) if dims is None else dims
        self.inputs[index] = self.padding.masked(self.b, self.inputs[index], value, fill, along)

    def replace(self, index: int, numbers: Any) -> None:
        b, dtype = self.b, self.inputs[index].dtype
        if isinstance(numbers, Size):
            self.inputs[index] = b.cast(b.size(numbers), dtype)
        elif isinstance(numbers, Sequence) and any(isinstance(n, Size) for n in numbers):
            self.inputs[index] = b.cast(b.Pack(list(map(b.size, numbers))), dtype)
        else:
            self.inputs[index] = b.const(numbers, dtype)

    @property
    def shape(self) -> Shape:
        """That of the padded result."""
        return self.padding.shape(self.node.output)

    def require_items_first(self) -> None:
        self.require(all(map(self.padding.has_items_first, self.node.inputs + self.node.outputs)))

    def emit(self) -> list[Value]:
        return self.b.emit(self.node.op, self.inputs, self.attrs)


def _reshape(op: PaddedOp) -> list[Value]:
    op.padding.note_reshape(op.node.inputs[0].dims, op.node.output.dims)
    op.replace(1, op.shape)
    return op.emit()


def _measure(op: PaddedOp) -> list[Value]:
    b, dims, dtype = op.b, op.node.inputs[0].dims, op.node.output.dtype
    if op.node.op == "Size":
        return [b.cast(b.size(math.prod(dims)), dtype)]
    return [b.cast(b.Pack(list(map(b.size, dims))), dtype)]


def _with_zeros(fills: Mapping[int, int], shape_operand: int | None, op: PaddedOp) -> list[Value]:
    """An op for which padding with these values is like the edge of its operand."""
    op.require_items_first()
    for index, fill in fills.items():
        op.mask(index, fill)
    if shape_operand is not None:
        op.replace(shape_operand, op.shape)
    return op.emit()


def _convolve(fills: Mapping[int, int], shape_operand: int | None, op: PaddedOp) -> list[Value]:
    """With a stride, where the windows lie would depend on the size."""
    images = [value for value in op.node.inputs + op.node.outputs if value.symbolic]
    varying = {dim for v in images for dim, size in enumerate(v.dims) if isinstance(size, Size)}
    op.require(all(op.attrs["strides"][dim] == 1 for dim in varying))
    return _with_zeros(fills, shape_operand, op)


def _scatter(op: PaddedOp) -> list[Value]:
    op.mask(1, 0)
    op.mask(2, -0.0 if op.node.op.endswith("Add") else 0)
    op.require(op.node.inputs[2].dims[: op.node.inputs[1].rank] == op.node.inputs[1].dims)
    return op.emit()


def _tile(op: PaddedOp) -> list[Value]:
    pairs = list(zip(op.node.inputs[0].dims, op.node.output.dims))
    op.require(all(old in (1, new) or not isinstance(new, Size) for old, new in pairs))
    multiples = list(map(quotient, op.shape, op.padding.shape(op.node.inputs[0])))
    op.require(None not in multiples)
    op.replace(1, multiples)
    return op.emit()


def _range(op: PaddedOp) -> list[Value]:
    op.require_items_first()
    start, _, step = (value.tolist() for value in op.node.inputs)
    op.require(start is not None and step == 1)
    op.replace(1, start + op.shape[0])
    return op.emit()


def _slice(op: PaddedOp) -> list[Value]:
    op.require_items_first()
    (x, begin, _), counts = op.node.inputs, op.node.output.dims
    op.require(begin.const is not None)
    for dim, (size, start, count) in enumerate(zip(x.dims, begin.tolist(), counts)):
        op.require(op.guards.ordered(start + count, size))
        end, length = start + op.shape[dim], op.padding.shape(x)[dim]
        if end != length and end > length:
            op.inputs[0] = resize(op.b, op.inputs[0], dim, end)
    op.replace(2, op.shape)
    return op.emit()


def _pad(op: PaddedOp) -> list[Value]:
    op.require_items_first()
    margins = op.facts.get(op.node.inputs[1], Facts(None)).entries or (None,)
    op.require(None not in margins and all(isinstance(n, int) for n in margins[::2]))
    op.require(all(op.guards.ordered(0, margin) for margin in margins))
    op.mask(0, zero(op.node.output.dtype))
    op.replace(1, [[before, 0] for before in margins[::2]])
    (result,) = op.emit()
    for dim, size in enumerate(op.shape):
        result = resize(op.b, result, dim, size)
    return [result]


def _strided_slice(op: PaddedOp) -> list[Value]:
    """A cut keeps its start, and ends where its padded length says."""
    op.require_items_first()
    node, is_gradient = op.node, op.node.op == GRADIENT
    whole, part = (node.output, node.inputs[4]) if is_gradient else (node.inputs[0], node.output)
    taken = select("StridedSlice", [whole, *node.inputs[1:4]], node.attrs)
    begin, end, strides = (known_entries(vector) or [] for vector in node.inputs[1:4])
    op.require(taken is not None and None not in begin + strides)
    assert taken is not None
    for dim in taken.late:
        entry = taken.entries[dim]
        start: Any = 0 if node.attrs["begin_mask"] >> entry & 1 else begin[entry]
        op.require(start >= 0 and strides[entry] == 1)
        if dim in taken.dropped:
            op.require(op.guards.ordered(start + 1, whole.dims[dim]))
        else:
            end[entry] = start + op.padding.shape(part)[taken.result.index(dim)]
            op.attrs["end_mask"] &= ~(1 << entry)
    op.replace(2, [size or 0 for size in end])
    if is_gradient:
        op.replace(0, op.shape)
        op.mask(4, 0)
    return op.emit()


def _stateless_random(op: PaddedOp) -> list[Value]:
    """Makes a flat stream, and gives each item the number that it has in the unpadded tensor."""
    op.require_items_first()
    op.require(COMPILED not in op.attrs)
    b, dims, shape = op.b, op.node.output.dims, op.shape
    if not any(isinstance(size, Size) for size in dims[1:]):
        op.replace(0, shape)
        return op.emit()
    op.replace(0, [math.prod(shape)])
    steps = [
        b.Mul(b.iota(size, dim, len(shape)), b.size(math.prod(dims[dim + 1 :])))
        for dim, size in enumerate(shape)
    ]
    return [b.GatherV2(op.emit()[0], functools.reduce(b.AddV2, steps), 0)]


def _stateful_random(op: PaddedOp) -> list[Value]:
    op.require(not op.attrs["seed"] and not op.attrs["seed2"])
    op.replace(0, op.shape)
    return op.emit()


_BY_FAMILY: dict[str, Callable[[PaddedOp], list[Value]]] = {
    "Reshape": _reshape,
    "Shape Size": _measure,
    "EnsureShape": lambda op: op.inputs,
    "Assert": PaddedOp.emit,
    "MatrixBandPart": functools.partial(_with_zeros, {}, None),
    "Cumsum": functools.partial(_with_zeros, {0: 0}, None),
    "Pad": _pad,
    "Conv2D Conv3D DepthwiseConv2dNative": functools.partial(_convolve, {0: 0}, None),
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": (
        functools.partial(_convolve, {2: 0}, 0)
    ),
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": (
        functools.partial(_convolve, {0: 0, 2: 0}, None)
    ),
    "ResourceScatterAdd ResourceScatterSub": _scatter,
    "Tile": _tile,
    "Range": _range,
    "Slice": _slice,
    "StridedSlice StridedSliceGrad": _strided_slice,
    """StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomNormalV2
    StatelessTruncatedNormalV2""": _stateless_random,
    "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal": _stateful_random,
}
PADDED_OPS = {op: pad for ops, pad in _BY_FAMILY.items() for op in ops.split()}
