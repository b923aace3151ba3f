"""Chooses between oneDNN's and Eigen's kernel for float32 ops on a CPU.

    y = MatMul(x, w)      ->      y = _MklMatMul(x, w)

TensorFlow ships both, but turns oneDNN on for all ops or for none, depending on the processor. The
table at the end has the choices that are right in both cases. Another build may lack oneDNN, so a
graph that is stored never goes through this pass.
"""

import os
from collections.abc import Callable

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.attrs import defaults
from tf_dtensor_rewrite.targets.cpu.placement import is_float32_on_cpu

_LARGE_MATRICES = 1 << 14
"""The multiply-adds for each matrix of a batch from which oneDNN repays its set-up."""


def use_onednn(graph: Graph) -> Graph:
    is_refused = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    if is_refused or not tf_private.has_onednn_kernel("MatMul"):
        return graph
    for node in graph.walk():
        for op, applies, choose in _CHOICES:
            if node.op == op and is_float32_on_cpu(node) and node.has_fixed_sizes and applies(node):
                choose(node)
    return graph


def _has_large_matrices(node: Node) -> bool:
    left, right = node.inputs
    rows, inner = left.sizes[-2:][::-1] if node.attrs["adj_x"] else left.sizes[-2:]
    is_large = rows * inner * node.output.sizes[-1] >= _LARGE_MATRICES
    return is_large and left.sizes[:-2] == right.sizes[:-2]


def _has_small_matrices(node: Node) -> bool:
    left, right = node.inputs
    return left.sizes[:-2] == right.sizes[:-2] and not _has_large_matrices(node)


def _is_single_image(node: Node) -> bool:
    """One image with its channels last, in one group and with no dilation."""
    image, kernel = node.inputs
    is_plain = node.attrs["data_format"] == "NHWC" and set(node.attrs["dilations"]) == {1}
    return is_plain and image.sizes[3] == kernel.sizes[2] and image.sizes[0] == 1


def _to_onednn(node: Node) -> None:
    attrs = {name: value for name, value in node.attrs.items() if not name.startswith("grad_")}
    node.op, node.attrs = tf_private.ONEDNN_OPS[node.op], attrs | tf_private.ONEDNN_LABEL


def _to_eigens_product(node: Node) -> None:
    """TensorFlow never hands this version of the op to oneDNN."""
    flags = {name: node.attrs[name] for name in ("adj_x", "adj_y")}
    node.op, node.attrs = "BatchMatMulV3", flags | dict.fromkeys(("Ta", "Tb", "Tout"), tf.float32)


def _to_eigens_convolution(node: Node) -> None:
    """TensorFlow never hands the convolution of any rank to oneDNN."""
    shared = ("T", "strides", "padding", "explicit_paddings", "dilations")
    node.op, node.attrs = "Conv", defaults("Conv") | {name: node.attrs[name] for name in shared}


_CHOICES: list[tuple[str, Callable[[Node], bool], Callable[[Node], None]]] = [
    # As fast as Eigen's, and with a transposed right operand up to five times as fast.
    ("MatMul", lambda node: True, _to_onednn),
    ("BatchMatMulV2", _has_large_matrices, _to_onednn),
    ("BatchMatMulV2", _has_small_matrices, _to_eigens_product),
    # Sharding often leaves a device one image. Without AVX-512, oneDNN then takes hundreds of
    # times as long as Eigen, which outweighs the fifth that it saves with AVX-512.
    ("Conv2D", _is_single_image, _to_eigens_convolution),
]
