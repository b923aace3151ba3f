"""Makes clusters calls that XLA compiles, and that update their variables in place.

    w = Read(v); Call { Assign(v, Sub(w, d)) }      ->      Call { Assign(v, Sub(Read(v), d)) }

XLA reuses a variable's buffer only if no tensor outside the call still refers to it, so a cluster
reads its variables itself wherever that gives the same value.
"""

import collections
import dataclasses
from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.outline import outline


def compile_clusters(graph: Graph, clusters: Sequence[list[Node]]) -> Graph:
    """Outlines the clusters of a graph whose effects are ordered by control edges."""
    if not clusters:
        return graph
    _read_inside(graph, clusters)
    others = set(graph.nodes)
    for call in outline(graph, clusters, compiled=True).nodes:
        if call not in others:
            # TensorFlow would fold a stateless call on constants, with its own kernels.
            call.op = "StatefulPartitionedCall"
    return graph


def _read_inside(graph: Graph, clusters: Sequence[list[Node]]) -> None:
    """Gives each cluster its own copy of the reads that it uses, if no write can come between.

    That holds if the variable is never written, or if all that waits for the read, such as the
    next write, is in the same cluster.
    """
    clustered = {node for cluster in clusters for node in cluster}
    written = {v for node in graph.nodes if effect(node) >= Effect.WRITE for v in node.inputs}
    waiting: dict[Node, list[Node]] = {
        node: [] for node in graph.nodes if node.op == "ReadVariableOp" and node not in clustered
    }
    for node in graph.nodes:
        for control in node.controls:
            if control in waiting:
                waiting[control].append(node)

    def can_copy(read: Node, members: set[Node]) -> bool:
        if waiting[read]:
            return members.issuperset(waiting[read])
        return read.inputs[0] not in written

    copies: dict[Node, list[Node]] = collections.defaultdict(list)
    for cluster in clusters:
        members, own = set(cluster), {}
        for read in dict.fromkeys(value.node for node in cluster for value in node.inputs):
            if read in waiting and read.device == cluster[-1].device and can_copy(read, members):
                copy = dataclasses.replace(read, outputs=[read.output.like()], name="")
                own[read.output] = copy
                copies[read].append(copy)
                for node in waiting[read]:
                    node.controls += (copy,)
        for node in cluster:
            node.inputs = [own[value].output if value in own else value for value in node.inputs]
        cluster[:0] = own.values()
    _add_copies(graph, copies)


def _add_copies(graph: Graph, copies: dict[Node, list[Node]]) -> None:
    """Puts each read's copies beside it, and removes the read if nothing uses it any more."""
    used = {value.node for value in graph.uses()}
    unused = set(copies) - used

    def with_copies(nodes: Sequence[Node]) -> list[Node]:
        expanded = [each for node in nodes for each in (node, *copies.get(node, ()))]
        return [node for node in expanded if node not in unused]

    graph.nodes, graph.targets = with_copies(graph.nodes), with_copies(graph.targets)
    for node in graph.nodes:
        if not unused.isdisjoint(node.controls):
            node.controls = tuple(control for control in node.controls if control not in unused)
