"""Hands each product and convolution on a CPU to oneDNN, if that is the faster kernel for it.

    y = MatMul(x, w)      ->      y = _MklMatMul(x, w)

TensorFlow ships these kernels, but turns them on for all ops or for none. They are up to three
times as fast on large operands, and as much slower on small batches and images. Another build may
lack them, so a graph that is stored never goes through this pass.
"""

import os
from collections.abc import Callable

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes, tf_private
from tf_dtensor_rewrite.graph.attrs import defaults
from tf_dtensor_rewrite.graph.tf_private import ONEDNN_OPS
from tf_dtensor_rewrite.targets.cpu.placement import is_float32_on_cpu

# The multiply-adds from which oneDNN's set-up pays.
_LARGE_BATCH, _LARGE_CONVOLUTION = 1 << 20, 1 << 22


def use_onednn(graph: Graph) -> Graph:
    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op not in _CHOICES or not (is_float32_on_cpu(node) and node.has_fixed_sizes):
            return None
        return _CHOICES[node.op](b, node) if tf_private.has_onednn_kernel(node.op) else None

    is_refused = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    return graph if is_refused else rewrite_nodes(graph, visit)


def _hand_over(node: Node) -> None:
    attrs = {name: value for name, value in node.attrs.items() if not name.startswith("grad_")}
    node.op, node.attrs = ONEDNN_OPS[node.op], attrs | tf_private.ONEDNN_LABEL


def _matmul(b: Builder, node: Node) -> None:
    left, right = node.attrs["transpose_a"], node.attrs["transpose_b"]
    (rows, columns), inner = node.output.sizes, node.inputs[1].sizes[right]
    # oneDNN's kernel reads the right operand in place, where rows of whole pages crowd the cache.
    if not right and rows >= 32 and inner >= 128 and not columns % 512:
        if columns.bit_count() == 1:  # At these sizes, its kernel for batches makes a copy.
            node.op, node.attrs = "BatchMatMulV2", {"T": tf.float32, "adj_x": left, "adj_y": right}
        elif not left and not columns % 1024:
            return  # XLA's does at any size, and `fuse` will take the op there.
    _hand_over(node)


def _batch_matmul(b: Builder, node: Node) -> None:
    left, right = node.inputs
    if left.sizes[:-2] != right.sizes[:-2]:
        return
    if left.size * node.output.sizes[-1] >= _LARGE_BATCH:
        _hand_over(node)
    else:  # This version stays with Eigen even where TensorFlow has turned oneDNN on.
        flags = {name: node.attrs[name] for name in ("adj_x", "adj_y")}
        node.op = "BatchMatMulV3"
        node.attrs = flags | dict.fromkeys(("Ta", "Tb", "Tout"), tf.float32)


def _convolution(b: Builder, node: Node) -> list[Value] | None:
    image, kernel = node.inputs
    if not _is_plain(node, image, kernel):
        return None
    if image.sizes[0] == 1:  # oneDNN is a hundred times slower on one image than on two.
        if tf_private.is_onednn_on():  # TensorFlow never hands it the op for any rank.
            shared = ("T", "strides", "padding", "explicit_paddings", "dilations")
            node.op, node.attrs = "Conv", defaults("Conv") | {k: node.attrs[k] for k in shared}
    elif _is_large(kernel, node.output) and _has_many_positions(node.output):
        _hand_over_padded(b, node, kernel, node.output)
    return None


def _input_gradient(b: Builder, node: Node) -> None:
    _, kernel, upstream = node.inputs
    if (
        _is_plain(node, node.output, kernel)
        and _is_large(kernel, upstream)
        and _has_many_positions(upstream)
        and node.attrs["padding"] != "EXPLICIT"
        and {*node.attrs["strides"]} == {1}
        and kernel.sizes[2] >= 8
    ):
        _hand_over(node)


def _filter_gradient(b: Builder, node: Node) -> list[Value] | None:
    (image, _, upstream), kernel = node.inputs, node.output
    if not (_is_plain(node, image, kernel) and _is_large(kernel, upstream)):
        return None
    _, columns, channels, filters = kernel.sizes
    if {*node.attrs["strides"]} == {1} and min(channels, filters) >= 48 and columns <= 3:
        return [_by_rows(b, kernel, _padded(b, node, kernel, upstream), upstream)]
    if _has_many_positions(upstream) and (channels <= 4 or filters <= max(channels, 31)):
        _hand_over_padded(b, node, kernel, upstream)
    return None


def _is_plain(node: Node, image: Value, kernel: Value) -> bool:
    """Channels last, in one group, and no dilation."""
    is_last = node.attrs["data_format"] == "NHWC" and image.sizes[3:] == kernel.sizes[2:3]
    return is_last and {*node.attrs["dilations"]} == {1}


def _is_large(kernel: Value, result: Value) -> bool:
    """Whether the op is ours to place. Where TensorFlow has turned oneDNN on, none is."""
    terms = result.size // result.sizes[3] * kernel.size
    return terms >= _LARGE_CONVOLUTION and not tf_private.is_onednn_on()


def _has_many_positions(result: Value) -> bool:
    """oneDNN lays the kernel out anew in each call, which a few positions do not repay."""
    return bool(result.size >= 2 * result.sizes[3] ** 2)


def _hand_over_padded(b: Builder, node: Node, kernel: Value, result: Value) -> None:
    node.inputs[0] = _padded(b, node, kernel, result)
    node.attrs = node.attrs | {"padding": "VALID", "explicit_paddings": ()}
    _hand_over(node)


def _padded(b: Builder, node: Node, kernel: Value, result: Value) -> Value:
    """The image among its zeros. oneDNN would skip them, where Eigen makes NaN of 0 * inf."""
    image, given = node.inputs[0], node.attrs["explicit_paddings"]
    along = zip(result.sizes[1:3], node.attrs["strides"][1:3], kernel.sizes, image.sizes[1:3])
    totals = [max((count - 1) * step + taps - size, 0) for count, step, taps, size in along]
    same = [(total // 2, total - total // 2) for total in (0, *totals, 0)]
    paddings = list(zip(given[::2], given[1::2])) or same
    return b.Pad(image, paddings) if any(map(any, paddings)) else image


def _by_rows(b: Builder, kernel: Value, padded: Value, upstream: Value) -> Value:
    """One product for each row of the kernel, which beats oneDNN's own way on many channels."""
    (rows, columns, _, filters), (_, height, width, _) = kernel.sizes, upstream.sizes
    # With the image's rows first, moving down one is a slice that copies nothing.
    image, upstream = (b.Transpose(value, [1, 2, 0, 3]) for value in (padded, upstream))
    patches = b.concat([cut(b, image, {1: range(j, j + width)}) for j in range(columns)], 3)
    upstream, parts = b.Reshape(upstream, [-1, filters]), []
    for i in range(rows):
        seen = b.Reshape(cut(b, patches, {0: range(i, i + height)}), [-1, patches.sizes[3]])
        parts.append(b.MatMul(seen, upstream, transpose_a=True))
        _matmul(b, b.nodes[-1])
    gradient = b.reshape(b.concat(parts, 0), kernel.sizes)
    gradient.layout = kernel.layout
    return gradient


_CHOICES: dict[str, Callable[[Builder, Node], list[Value] | None]] = {
    "MatMul": _matmul,
    "BatchMatMulV2": _batch_matmul,
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _input_gradient,
    "Conv2DBackpropFilter": _filter_gradient,
}
