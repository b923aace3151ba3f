"""Spells some ops in the way that TensorFlow's CPU kernels run fastest. The sums are the same.

Assign(w, Sub(Read(w), d))            ->      AssignSub(w, d)
MatMul(large, small, transpose_a)     ->      Transpose(MatMul(small, large, transpose_a))
Conv2DBackpropInput(k, dy)            ->      Conv2D(dy, k turned around)
"""

import collections
from collections.abc import Callable

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import Effect, effect

_IN_PLACE = {"AddV2": "AssignAddVariableOp", "Sub": "AssignSubVariableOp"}

# Below these sizes the extra transposes cost more than they save.
_LARGE_OPERAND, _MANY_CHANNELS, _LARGE_IMAGE = 1 << 16, 32, 512


def choose_kernels(graph: Graph) -> Graph:
    def visit(b: Builder, node: Node) -> list[Value] | None:
        respell = _SPELLINGS.get(node.op)
        if not respell or "CPU" not in node.device or node.output.dtype != tf.float32:
            return None
        is_static = all(value.is_static and value.size for value in (*node.inputs, node.output))
        faster = respell(b, node) if is_static else None
        return [faster] if faster else None

    _update_in_place(graph)
    return rewrite_nodes(graph, visit)


def _update_in_place(graph: Graph) -> None:
    uses = collections.Counter(value for node in graph.nodes for value in node.inputs)
    uses.update(graph.results)
    current: dict[Value, Value] = {}  # What each variable holds, if it has been read.
    for node in graph.nodes:
        for region in node.regions:
            _update_in_place(region)
        if node.op == "AssignVariableOp":
            handle, value = node.inputs
            step = value.node
            if step and step.op in _IN_PLACE and uses[value] == 1 and value.dtype.is_floating:
                old, change = step.inputs
                if old is current.get(handle) and value.is_static and change.shape == old.shape:
                    node.op, node.inputs = _IN_PLACE[step.op], [handle, change]
                    node.attrs = {"dtype": value.dtype}
        if node.op == "ReadVariableOp":
            current[node.inputs[0]] = node.output
        elif (strength := effect(node)) == Effect.WORLD:
            current.clear()
        elif strength == Effect.WRITE:
            for value in node.inputs:
                current.pop(value, None)


def _is_lopsided(node: Node) -> bool:
    """The kernels are slow to pack a transposed left operand, so it should be the small one."""
    left, right = node.inputs
    return left.size >= max(_LARGE_OPERAND, 4 * right.size, 4 * node.output.size)


def _swap_last(b: Builder, value: Value) -> Value:
    rank = value.rank
    return b.Transpose(value, [*range(rank - 2), rank - 1, rank - 2])


def _matmul(b: Builder, node: Node) -> Value | None:
    left, right = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    if not node.attrs[left] or not _is_lopsided(node):
        return None
    attrs = node.attrs | {left: not node.attrs[right], right: False}
    return _swap_last(b, b.emit(node.op, node.inputs[::-1], attrs)[0])


def _einsum(b: Builder, node: Node) -> Value | None:
    operands, result = node.attrs["equation"].split("->")
    if len(node.inputs) != 2 or "." in operands or not _is_lopsided(node):
        return None
    left, right = operands.split(",")
    if left[-1] in right or left[-1] not in result:
        return None
    order = "".join(sorted(result, key=lambda label: (label not in right, label not in left)))
    swapped = b.Einsum(node.inputs[::-1], equation=f"{right},{left}->{order}")
    return b.Transpose(swapped, [order.index(label) for label in result])


def _plain_padding(node: Node, image: Value, kernel: Value) -> list[int] | None:
    """The rows and columns of zeros around the image, if a convolution has no other options."""
    attrs, (rows, columns, channels, filters) = node.attrs, kernel.sizes
    is_dense = {*attrs["strides"], *attrs["dilations"]} == {1} and channels == image.sizes[3]
    if not is_dense or attrs["data_format"] != "NHWC" or attrs["padding"] == "EXPLICIT":
        return None
    if min(channels, filters) < _MANY_CHANNELS or rows * columns == 1:
        return None
    pads = [(rows - 1) // 2, rows // 2, (columns - 1) // 2, columns // 2]
    return pads if attrs["padding"] == "SAME" else [0] * 4


def _convolve(b: Builder, image: Value, kernel: Value, pads: list[int]) -> Value:
    paddings = [0, 0, *pads, 0, 0]
    return b.Conv2D(image, kernel, strides=[1] * 4, padding="EXPLICIT", explicit_paddings=paddings)


def _filter_gradient(b: Builder, node: Node) -> Value | None:
    """The image convolved with the upstream gradient, with batch and channels changing places."""
    image, _, upstream = node.inputs
    pads = _plain_padding(node, image, node.output)
    if pads is None or image.sizes[1] * image.sizes[2] < _LARGE_IMAGE:
        return None
    taps = _convolve(b, b.Transpose(image, [3, 1, 2, 0]), b.Transpose(upstream, [1, 2, 0, 3]), pads)
    return b.Transpose(taps, [1, 2, 0, 3])


def _input_gradient(b: Builder, node: Node) -> Value | None:
    _, kernel, upstream = node.inputs
    if (pads := _plain_padding(node, node.output, kernel)) is None:
        return None
    turned = _swap_last(b, b.ReverseV2(kernel, [0, 1]))
    return _convolve(
        b, upstream, turned, [kernel.sizes[i // 2] - 1 - n for i, n in enumerate(pads)]
    )


_SPELLINGS: dict[str, Callable[[Builder, Node], Value | None]] = {
    "MatMul": _matmul,
    "BatchMatMulV2": _matmul,
    "Einsum": _einsum,
    "Conv2DBackpropFilter": _filter_gradient,
    "Conv2DBackpropInput": _input_gradient,
}
