"""Hands clusters of ops to XLA, where that is faster and gives the same answers.

    a = Mul(x, s); b = AddV2(a, t); y = Tanh(b)      ->      y = PartitionedCall[compiled](x, s, t)

Each node gets a stage, which goes up wherever a value changes device or family. Connected nodes of
one stage can then be merged without making a cycle. Repeated layers give equal clusters, which
share one compilation.
"""

import collections
import dataclasses
from collections.abc import Mapping

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.components import components
from tf_dtensor_rewrite.graph.kernels import is_tpu_build
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.outline import outline
from tf_dtensor_rewrite.targets.cpu.fusion_policy import WRITES, family, is_worthwhile


def fuse(graph: Graph) -> Graph:
    if is_tpu_build():  # Its XLA compiles for nothing else.
        return graph
    for node in graph.nodes:
        for region in node.regions:
            fuse(region)
    nodes = [node for node in graph.nodes if node.op != "Const"]
    kinds = {node: (node.device, kind) for node in nodes if (kind := family(node))}
    clusters = list(filter(is_worthwhile, _connected(kinds, _stages(nodes, kinds))))
    _read_inside(graph, clusters)
    return outline(graph, clusters, compiled=True) if clusters else graph


def _stages(nodes: list[Node], kinds: Mapping[Node, object]) -> dict[Node, int]:
    def gap(before: Node, after: Node) -> int:
        return int(before not in kinds or kinds[before] != kinds.get(after))

    stages: dict[Node, int] = {}
    users: dict[Node, list[Node]] = collections.defaultdict(list)
    meetings = {node for node in nodes if effect(node) == Effect.MEET}
    latest = 0  # No meeting may come to wait for a later one, or the devices could deadlock.
    for node in nodes:
        stage = 0
        for need in (need for need in node.needs if need.op != "Const"):
            users[need].append(node)
            stage = max(
                stage, (latest if need in meetings else stages.get(need, 0)) + gap(need, node)
            )
        if node in meetings:
            stage = latest = max(stage, latest)
        stages[node] = stage
    for node in reversed(nodes):  # Unless it shrinks its operand, an op is best near its users.
        if node in kinds and users[node] and not _shrinks(node):
            stages[node] = min(stages[user] - gap(node, user) for user in users[node])
    return stages


def _shrinks(node: Node) -> bool:
    is_cut = node.op in ("Slice", "StridedSlice", "Split")
    return not node.outputs or (not is_cut and node.output.size < node.inputs[0].size)


def _connected(kinds: Mapping[Node, object], stages: Mapping[Node, int]) -> list[list[Node]]:
    """The sets of nodes that edges within one stage join. Such edges stay within one kind."""
    edges = (
        (need, node)
        for node in kinds
        for need in node.needs
        if need in kinds and stages[need] == stages[node]
    )
    return components([*zip(kinds), *edges])


def _read_inside(graph: Graph, clusters: list[list[Node]]) -> None:
    """Has a cluster that writes a variable read it too, so that XLA can reuse its buffer."""
    place = {node: index for index, node in enumerate(graph.nodes)}
    twins: dict[Node, Node] = {}
    for cluster in clusters:
        # A write waits for the reads since the write before it, so these see the same value.
        writes = [node for node in cluster if node.op in WRITES]
        reads = {c: w for w in writes for c in w.controls if c.op == "ReadVariableOp"}
        own = {}
        for node in cluster:
            for value in node.inputs:
                if (read := value.node) in reads and read and value not in own:
                    twin = dataclasses.replace(read, outputs=[value.like()], name="")
                    twins[twin], own[value] = read, twin.output
                    reads[read].controls += (twin,)
            node.inputs = [own.get(value, value) for value in node.inputs]
        cluster[:0] = [value.node for value in own.values() if value.node]
    place |= {twin: place[read] for twin, read in twins.items()}
    used = {value.node for node in graph.nodes for value in node.inputs}
    unused = set(twins.values()) - used - {value.node for value in graph.results}
    graph.nodes = [node for node in sorted(place, key=place.__getitem__) if node not in unused]
    for node in graph.nodes if unused else ():
        node.controls = tuple(control for control in node.controls if control not in unused)
