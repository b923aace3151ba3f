"""Chooses between oneDNN's and Eigen's kernel for float32 ops on a CPU.

    y = MatMul(x, w)      ->      y = _MklMatMul(x, w)

TensorFlow ships both, but turns oneDNN on for all ops or for none, depending on the processor. The
table at the end has the choices that are right in both cases. Another build may lack oneDNN, so a
graph that is stored never goes through this pass.
"""

import math
import os
from collections.abc import Callable

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.attrs import defaults
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.targets.cpu.placement import is_float32_on_cpu

_LARGE_MATRICES = 1 << 14
"""The multiply-adds for each matrix of a batch from which oneDNN repays its set-up."""

_LARGE_BATCH = 1 << 20
"""The multiply-adds of a whole batch from which it repays waking its threads, as it always does."""

_LARGE_PRODUCT = 1 << 23
"""The multiply-adds of one product from which oneDNN repays copying an operand into blocks."""

_LARGE_CONVOLUTION = 1 << 22
"""The multiply-adds from which oneDNN repays copying the operands into its own layouts."""

# The places of the image, the filter and the output among each op's operands and its result.
_CONVOLVED = {
    "Conv2D": (0, 1, 2),
    "Conv2DBackpropInput": (3, 1, 2),
    "Conv2DBackpropFilter": (0, 3, 2),
}


def use_onednn(graph: Graph) -> Graph:
    is_refused = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    if is_refused or not tf_private.has_onednn_kernel("MatMul"):
        return graph
    for node in graph.walk():
        for op, applies, choose in _CHOICES:
            if node.op == op and is_float32_on_cpu(node) and node.has_fixed_sizes and applies(node):
                choose(node)
    return graph


def _is_large_with_transposed_right(node: Node) -> bool:
    work = node.output.size * node.inputs[1].sizes[1]
    return bool(node.attrs["transpose_b"]) and work >= _LARGE_PRODUCT


def _has_large_matrices(node: Node) -> bool:
    left, right = node.inputs
    work = node.output.size * left.sizes[-2 if node.attrs["adj_x"] else -1]
    is_large = work >= max(_LARGE_BATCH, _LARGE_MATRICES * math.prod(left.sizes[:-2]))
    return is_large and left.sizes[:-2] == right.sizes[:-2]


def _has_small_matrices(node: Node) -> bool:
    left, right = node.inputs
    return left.sizes[:-2] == right.sizes[:-2] and not _has_large_matrices(node)


def _convolved(node: Node) -> tuple[Shape, Shape, Shape]:
    """The shapes of the image, the filter and the output, for a convolution or its gradient."""
    values = [*node.inputs, node.output]
    image, kernel, output = (values[place].sizes for place in _CONVOLVED[node.op])
    return image, kernel, output


def _is_plain_convolution(node: Node) -> bool:
    """With the channels last, in one group and with no dilation, as Eigen's kernels need."""
    image, kernel, _ = _convolved(node)
    is_plain = node.attrs["data_format"] == "NHWC" and set(node.attrs["dilations"]) == {1}
    return is_plain and image[3] == kernel[2]


def _is_single_image(node: Node) -> bool:
    return _is_plain_convolution(node) and node.output.sizes[0] == 1


def _is_small_convolution(node: Node) -> bool:
    _, kernel, output = _convolved(node)
    return _is_plain_convolution(node) and math.prod([*output[:3], *kernel]) < _LARGE_CONVOLUTION


def _to_onednn(node: Node) -> None:
    attrs = {name: value for name, value in node.attrs.items() if not name.startswith("grad_")}
    node.op, node.attrs = tf_private.ONEDNN_OPS[node.op], attrs | tf_private.ONEDNN_LABEL


def _to_onednns_batch(node: Node) -> None:
    flags = {"adj_x": node.attrs["transpose_a"], "adj_y": node.attrs["transpose_b"]}
    node.op, node.attrs = "BatchMatMulV2", flags | {"T": tf.float32}
    _to_onednn(node)


def _to_eigens_product(node: Node) -> None:
    """TensorFlow never hands this version of the op to oneDNN."""
    flags = {name: node.attrs[name] for name in ("adj_x", "adj_y")}
    node.op, node.attrs = "BatchMatMulV3", flags | dict.fromkeys(("Ta", "Tb", "Tout"), tf.float32)


def _to_eigens_convolution(node: Node) -> None:
    """TensorFlow never hands the convolution of any rank to oneDNN."""
    shared = ("T", "strides", "padding", "explicit_paddings", "dilations")
    node.op, node.attrs = "Conv", defaults("Conv") | {name: node.attrs[name] for name in shared}


def _to_eigens_gradient(node: Node) -> None:
    """TensorFlow never hands a convolution's gradient to oneDNN if its padding is spelled out."""
    if node.attrs["padding"] == "EXPLICIT":
        return
    image, kernel, output = _convolved(node)
    paddings: list[int] = []
    for dim in (1, 2):  # SAME puts the odd item of padding at the end, and VALID comes out as none.
        covered = (output[dim] - 1) * node.attrs["strides"][dim] + kernel[dim - 1]
        missing = max(covered - image[dim], 0)
        paddings += [missing // 2, missing - missing // 2]
    node.attrs = node.attrs | {"padding": "EXPLICIT", "explicit_paddings": (0, 0, *paddings, 0, 0)}


_CHOICES: list[tuple[str, Callable[[Node], bool], Callable[[Node], None]]] = [
    # The kernel for one product reads such an operand where it lies, which is slow if the length
    # of its rows is a power of two. The kernel for batches copies it first.
    ("MatMul", _is_large_with_transposed_right, _to_onednns_batch),
    # As fast as Eigen's, and with a transposed right operand up to five times as fast.
    ("MatMul", lambda node: True, _to_onednn),
    ("BatchMatMulV2", _has_large_matrices, _to_onednn),
    ("BatchMatMulV2", _has_small_matrices, _to_eigens_product),
    # Sharding often leaves a device one image. Without AVX-512, oneDNN then takes hundreds of
    # times as long as Eigen, which outweighs the fifth that it saves with AVX-512.
    ("Conv2D", _is_single_image, _to_eigens_convolution),
    ("Conv2D", _is_small_convolution, _to_eigens_convolution),
    ("Conv2DBackpropInput", _is_small_convolution, _to_eigens_gradient),
    ("Conv2DBackpropFilter", _is_small_convolution, _to_eigens_gradient),
]
