"""Returns a sharded result whose length depends on data, as that of a sparse lookup does.

The program returns the padded tensor, and its true shape after all its other results. Usually there
is no padding to cut off. If there is, the blocks are dealt out anew for the shorter shape.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives.routing import Piece, everything
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.grappler_like.plan.decisions import SearchedLayout
from tf_dtensor_rewrite.grappler_like.simplify.count_bags import CUT
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.sizes.delay_cuts import delay_cuts
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, host_of, spans_processes
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.cluster.executable import send_pieces
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec


def with_padded_results(graph: Graph) -> tuple[Graph, list[int]]:
    """A simplified graph that leaves its last cuts to `cut_results`, and the places of those."""
    if any(isinstance(param.layout, SearchedLayout) for param in graph.params):
        return graph, []  # The search has decided on the ops as they are.
    graph, places = delay_cuts(graph), []
    for place, result in enumerate(list(graph.results)):
        if result.node and CUT in result.node.attrs and not result.is_static:
            graph.results[place], _, sizes = result.node.inputs
            graph.results.append(sizes)
            places.append(place)
    return prune(graph) if places else graph, places


def cut_results(results: Sequence[Any], places: Sequence[int], in_cluster: bool) -> list[Any]:
    """The function's own results, given those of a program with padded ones.

    Args:
        in_cluster: Whether all the processes of a cluster have run the program together.
    """
    own = list(results[: len(results) - len(places)])
    for place, sizes in zip(places, results[len(own) :]):
        padded = own[place]
        if not isinstance(padded, ShardedTensor):
            own[place] = tf.slice(padded, tf.zeros_like(sizes), sizes)
        elif (told := _learnt(sizes, in_cluster)) is not None:
            shape = tuple(full if n == -1 else n for n, full in zip(told, padded.shape))
            own[place] = _cut(padded, shape)
    return own


def _learnt(sizes: ShardedTensor, in_cluster: bool) -> list[int] | None:
    """The sizes. A process that takes part, but has no device of their mesh, is told them."""
    mesh = sizes.layout.mesh
    own = sizes.numpy().tolist() if mesh.local else None
    if not in_cluster or set(cluster_hosts()) <= set(map(host_of, mesh.devices)):
        return own
    return next(filter(None, cluster().meet("telling the shape of a result", own)))


def _cut(padded: ShardedTensor, shape: Shape) -> ShardedTensor:
    layout = padded.layout
    if padded.shape == shape:
        return padded
    if not spans_processes(layout.mesh.devices):
        spec = TensorSpec(shape, padded.dtype, layout)
        kept = layout.mesh.local and blocks.split(blocks.trim(padded.whole(), shape), layout, shape)
        return ShardedTensor(spec, kept)
    piece = Piece(0, everything(shape), everything(shape))
    return send_pieces(padded, [piece], TensorSpec(shape, padded.dtype, layout))
