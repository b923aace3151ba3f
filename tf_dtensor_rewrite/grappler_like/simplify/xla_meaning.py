"""Keeps the meaning of a function with `jit_compile=True`, though it is inlined and partitioned.

    y = GatherV2(x, i); Assert(...)      ->      y = GatherV2(x, Minimum(Maximum(i, 0), n - 1))

XLA skips checks and forgives bad indices, which ordinary ops can imitate. Its random numbers and
its own ops they cannot: those are marked, and compiled one by one once they are on their devices.
"""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import COMPILED, is_stateless_random
from tf_dtensor_rewrite.graph.outline import outline

MUST_COMPILE = "_XlaMustCompile"

_CHECKS = frozenset({"Assert", "CheckNumerics"})
_WINDOWED = ("Conv2D", "Conv3D", "DepthwiseConv", "MaxPool", "AvgPool")


def keep_xla_meaning(function: Graph) -> Graph:
    return rewrite_nodes(function, _visit)


def compile_marked(graph: Graph) -> Graph:
    """Hands each marked op of an unrolled graph to XLA."""
    for node in graph.nodes:
        for region in node.regions:
            compile_marked(region)
    marked = [[node] for node in graph.nodes if COMPILED in node.attrs]
    if marked:
        others = set(graph.nodes)
        for call in set(outline(graph, marked, compiled=True).nodes) - others:
            call.op = "StatefulPartitionedCall"  # Or TensorFlow folds it, with its own kernel.
    return graph


def _visit(b: Builder, node: Node) -> list[Value] | None:
    if node.op in _CHECKS:
        return node.inputs[: len(node.outputs)]
    if node.op == "FakeParam" and not node.output.is_handle:  # What the other branch would save.
        shape = node.attrs["shape"]
        sizes = [] if shape.rank is None else [size or 0 for size in shape]
        return [b.Fill(sizes, b.const(0, node.output.dtype))]
    if node.op in ("GatherV2", "ResourceGather", "GatherNd", "ResourceGatherNd"):
        node.inputs[1] = _clamped_indices(b, node)
    elif node.op.startswith("UnsortedSegment"):  # A negative segment is dropped everywhere.
        segments = node.inputs[1]
        fits = b.Less(segments, b.cast(node.inputs[2], segments.dtype))
        node.inputs[1] = b.SelectV2(fits, segments, -1)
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
    """Channels first, and the gradients of dilated and grouped convolutions."""
    if not node.op.startswith(_WINDOWED):
        return False
    if node.attrs.get("data_format", "").startswith("NC"):
        return True
    if "Backprop" not in node.op:
        return False
    if max(node.attrs.get("dilations", (1,))) > 1:
        return True
    image, kernel = (
        (node.output, node.inputs[1]) if "Input" in node.op else (node.inputs[0], node.output)
    )
    return image.sizes[-1:] != kernel.sizes[-2:-1]
