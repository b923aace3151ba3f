"""Has XLA compile all that a GPU computes between its collectives, if the user asked for XLA.

    h = Tanh(MatMul(x, u)); y = AllReduce(MatMul(h, v)); Assign(w, Sub(Read(w), y))
    ->  y = AllReduce(Call[compiled](x, u, v)); Call[compiled](w, y)

It applies to the ops of functions with `jit_compile=True`. On one device they become one call.
Repeated layers give equal calls, which share one compilation.
"""

from collections.abc import Mapping

import tensorflow as tf

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.ir import CALLS
from tf_dtensor_rewrite.graph.ops import PRODUCTS, RECOMPUTED, VIEWS, Effect, effect
from tf_dtensor_rewrite.grappler_like.cluster.compile import compile_clusters
from tf_dtensor_rewrite.grappler_like.cluster.levels import find_clusters
from tf_dtensor_rewrite.targets.gpu.compilable import compiling_gpu
from tf_dtensor_rewrite.targets.gpu.segments import segments

_ALIASES = VIEWS | {"Identity", "Bitcast"}
"""Ops whose result shares the buffer of their operand."""


def compile_segments(graph: Graph) -> Graph:
    gpus = {node: gpu for node in graph.nodes if (gpu := compiling_gpu(node))}
    gpus = {node: gpu for node, gpu in gpus.items() if not _is_first_read(node)}
    clusters = _clusters(graph, gpus)
    if _passes_a_list(graph, clusters):  # A tensor list cannot enter or leave a compiled call.
        gpus = {node: gpu for node, gpu in gpus.items() if not _touches_a_list(node)}
        clusters = _clusters(graph, gpus)
    for node in graph.nodes:
        if node in gpus:
            node.device = gpus[node]  # A loop or a branch has had none.
        elif node.op not in CALLS:
            for region in node.regions:
                compile_segments(region)
    return compile_clusters(graph, clusters)


def _clusters(graph: Graph, gpus: Mapping[Node, str]) -> list[list[Node]]:
    if not gpus:
        return []
    # Ops that stay outside may split a segment into several clusters, so each has room for many.
    room = 2 * len(graph.nodes) + 2
    lowest = {node: room * segment for node, segment in segments(graph.nodes, gpus).items()}
    # Within one call, XLA would merge a recomputed op with the original, and keep its result.
    kinds = {node: (gpu, RECOMPUTED in node.attrs) for node, gpu in gpus.items()}
    clusters = find_clusters(graph.nodes, kinds, lowest=lowest, sinking=_updates(graph))
    clusters = list(map(_without_copies, clusters))
    return [cluster for cluster in clusters if not all(map(_is_trivial, cluster))]


def _without_copies(cluster: list[Node]) -> list[Node]:
    """Leaves out the ops that only hand a buffer through the call, which XLA would copy."""
    members = set(cluster)
    handed_on: set[Node] = set()
    for node in cluster:
        if node.op in _ALIASES and handed_on.issuperset(members.intersection(node.needs)):
            handed_on.add(node)
    for node in reversed(cluster):
        if node not in handed_on:
            handed_on.difference_update(node.needs)
    return [node for node in cluster if node not in handed_on]


def _is_trivial(node: Node) -> bool:
    """Whether TensorFlow's own kernel costs less than a compiled call."""
    if node.op in _ALIASES or node.op == "ReadVariableOp":
        return True
    return not node.regions and all(value.shape == () for value in (*node.inputs, *node.outputs))


def _is_first_read(node: Node) -> bool:
    """A read that follows no write. `compile_clusters` copies it into the clusters that use it."""
    follows_write = any(effect(control) == Effect.WRITE for control in node.controls)
    return node.op == "ReadVariableOp" and not follows_write


def _updates(graph: Graph) -> set[Node]:
    """The elementwise ops that only lead to writes. Beside those, they need no buffers."""
    updates: set[Node] = set()
    needed_elsewhere = {value.node for value in graph.results}
    for node in reversed(graph.nodes):
        if effect(node) == Effect.WRITE and not node.regions:
            continue
        if node not in needed_elsewhere and _is_elementwise(node):
            updates.add(node)
        else:
            needed_elsewhere.update(value.node for value in node.inputs)
    return updates


def _is_elementwise(node: Node) -> bool:
    """Near enough: every operand is a scalar or has the shape of the one result."""
    if len(node.outputs) != 1 or node.regions or node.op in PRODUCTS or effect(node):
        return False
    return all(value.shape in ((), node.output.shape) for value in node.inputs)


def _touches_a_list(node: Node) -> bool:
    return any(value.dtype == tf.variant for value in (*node.inputs, *node.outputs))


def _passes_a_list(graph: Graph, clusters: list[list[Node]]) -> bool:
    owners: dict[Node | None, int] = {n: i for i, cluster in enumerate(clusters) for n in cluster}
    uses = [(value, node) for node in graph.nodes for value in node.inputs]
    return any(
        value.dtype == tf.variant and owners.get(value.node) != owners.get(user)
        for value, user in [*uses, *((value, None) for value in graph.results)]
    )
