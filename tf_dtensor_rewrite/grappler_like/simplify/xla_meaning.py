"""Keeps the meaning of a function with `jit_compile=True`, though it is inlined and partitioned.

    y = GatherV2(x, i); Assert(...)      ->      y = GatherV2(x, Minimum(Maximum(i, 0), n - 1))

XLA skips checks and forgives bad indices, and ordinary ops can imitate that. They cannot imitate
its random numbers or its own ops. Those are marked, and `compile_marked` compiles them one by one
once they are on their devices. The values are thus XLA's whether or not a target compiles the rest.
"""

import dataclasses

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import COMPILED, is_stateless_random
from tf_dtensor_rewrite.grappler_like.cluster.compile import compile_clusters

_CHECKS = frozenset({"Assert", "CheckNumerics"})
_WINDOWED = ("Conv2D", "Conv3D", "DepthwiseConv", "MaxPool", "AvgPool")


def keep_xla_meaning(function: Graph) -> Graph:
    """Rewrites such a function before it is inlined, and notes in each origin that it was one."""
    for node in function.walk():
        node.origin = dataclasses.replace(node.origin, jit_compile=True)
    return rewrite_nodes(function, _visit)


def compile_marked(graph: Graph) -> Graph:
    """Hands each marked op of an unrolled graph to XLA."""
    for node in graph.nodes:
        for region in node.regions:
            compile_marked(region)
    return compile_clusters(graph, [[node] for node in graph.nodes if COMPILED in node.attrs])


def _visit(b: Builder, node: Node) -> list[Value] | None:
    if node.op in _CHECKS:
        return node.inputs[: len(node.outputs)]
    if node.op == "FakeParam" and not node.output.is_handle:
        # It stands for a value that only the other branch saves for the gradient.
        shape = node.attrs["shape"]
        sizes = [] if shape.rank is None else [size or 0 for size in shape]
        return [b.Fill(sizes, b.const(0, node.output.dtype))]
    if node.op in ("GatherV2", "ResourceGather", "GatherNd", "ResourceGatherNd"):
        node.inputs[1] = _clamped_indices(b, node)
    elif node.op.startswith("UnsortedSegment"):  # A negative segment is dropped everywhere.
        segments = node.inputs[1]
        fits = b.Less(segments, b.cast(node.inputs[2], segments.dtype))
        node.inputs[1] = b.SelectV2(fits, segments, -1)
    elif node.op == "TopKV2":  # XLA sorts whether or not it is asked to.
        node.attrs = node.attrs | {"sorted": True}
    elif is_stateless_random(node.op) or node.op.startswith("Xla") or _lacks_cpu_kernel(node):
        node.attrs = node.attrs | {COMPILED: True}
    return None


def _clamped_indices(b: Builder, node: Node) -> Value:
    table, indices = node.inputs[:2]
    indices = b.cast(indices, tf.int64 if indices.dtype.size > 4 else tf.int32)
    node.attrs = node.attrs | {"Tindices": indices.dtype}
    shape = b.op("VariableShape" if table.is_resource else "Shape", table, out_type=indices.dtype)
    if node.op.endswith("Nd"):
        dims = b.Range(0, _entries(b, b.Shape(indices), b.const(-1)), 1)
    else:
        dims = node.inputs[2] if node.op == "GatherV2" else b.const(node.attrs["batch_dims"])
    return b.Minimum(b.Maximum(indices, 0), b.Sub(_entries(b, shape, dims), 1))


def _entries(b: Builder, shape: Value, dims: Value) -> Value:
    """The sizes of some dimensions, which may be counted from the end."""
    return b.GatherV2(shape, b.FloorMod(b.cast(dims, tf.int32), b.Size(shape)), 0)


def _lacks_cpu_kernel(node: Node) -> bool:
    """Whether TensorFlow's CPU kernel refuses these attributes, which XLA takes.

    That holds for channels first, for the gradients of dilated and grouped convolutions, and for
    an approximate top k other than the largest along the last dimension.
    """
    if node.op == "ApproxTopK":
        return not node.attrs["is_max_k"] or node.attrs["reduction_dimension"] != -1
    if not node.op.startswith(_WINDOWED):
        return False
    if node.attrs.get("data_format", "").startswith("NC"):
        return True
    if "Backprop" not in node.op:
        return False
    if max(node.attrs.get("dilations", (1,))) > 1:
        return True
    if "Input" in node.op:
        image, kernel = node.output, node.inputs[1]
    else:
        image, kernel = node.inputs[0], node.output
    is_grouped = image.sizes[-1:] != kernel.sizes[-2:-1]
    return is_grouped
