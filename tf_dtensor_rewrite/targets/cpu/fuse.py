"""Hands clusters of ops on CPUs to XLA, where that is faster and gives the same answers.

    a = Mul(x, s); b = AddV2(a, t); y = Tanh(b)      ->      y = PartitionedCall[compiled](x, s, t)

A cluster holds ops of one device and one family (`fusion_policy.py`). Only connected ops stay
together, since the executor can run the others side by side. Repeated layers give equal clusters,
which share one compilation, and so count together when its worth is judged.
"""

import collections
from collections.abc import Hashable

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.components import components
from tf_dtensor_rewrite.graph.kernels import is_tpu_build
from tf_dtensor_rewrite.graph.ops import ON_EACH_DEVICE
from tf_dtensor_rewrite.grappler_like.cluster.compile import compile_clusters
from tf_dtensor_rewrite.grappler_like.cluster.levels import find_clusters
from tf_dtensor_rewrite.targets.cpu.fusion_policy import family, is_worthwhile, without_last_views


def fuse(graph: Graph) -> Graph:
    if is_tpu_build():  # That build's XLA cannot compile for CPUs.
        return graph
    for node in graph.nodes:
        # A chunk stays in the cache anyway, and each of its branches would have to be compiled.
        for region in () if ON_EACH_DEVICE in node.attrs else node.regions:
            fuse(region)
    kinds = {node: (node.device, kind) for node in graph.nodes if (kind := family(node))}
    sinking = {node for node in kinds if _belongs_with_users(node)}
    clusters = find_clusters(graph.nodes, kinds, sinking=sinking)
    clusters = [without_last_views(cluster) for cluster in clusters]
    parts = [part for cluster in clusters for part in _connected_parts(cluster)]
    repeats = collections.Counter(map(_work, parts))
    worthwhile = [part for part in parts if is_worthwhile(part, repeats[_work(part)])]
    return compile_clusters(graph, worthwhile)


def _work(cluster: list[Node]) -> Hashable:
    """Equal for the clusters that can share a compilation. XLA keeps a cache for each device."""
    operands = [value for node in cluster for value in node.inputs]
    constants = [v.const.tobytes() for v in operands if v.const is not None and v.size == 1]
    ops, shapes = [node.op for node in cluster], [value.shape for value in operands]
    return cluster[0].device, *ops, *shapes, *constants


def _belongs_with_users(node: Node) -> bool:
    """A write or a reduction is best beside its operand, which then never reaches memory."""
    if not node.outputs:
        return False
    is_cut = node.op in ("Slice", "StridedSlice", "Split")
    return is_cut or node.output.size >= node.inputs[0].size


def _connected_parts(cluster: list[Node]) -> list[list[Node]]:
    members = set(cluster)
    edges = [(need, node) for node in cluster for need in node.needs if need in members]
    return components([[node] for node in cluster] + [list(edge) for edge in edges])
