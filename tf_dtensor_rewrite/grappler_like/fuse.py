"""Hands clusters of ops to XLA, where that is faster and gives the same answers.

    a = Mul(x, s); b = AddV2(a, t); y = Tanh(b)      ->      y = PartitionedCall[compiled](x, s, t)

Each node gets a stage, which goes up wherever a value changes device or passes an op that stays
outside. The nodes of one stage on one device can then be merged without making a cycle.
"""

import collections
from collections.abc import Hashable

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.outline import outline
from tf_dtensor_rewrite.grappler_like.fusion_policy import is_fusable, is_worthwhile


def fuse(graph: Graph) -> Graph:
    for node in graph.nodes:
        for region in node.regions:
            fuse(region)
    nodes = [node for node in graph.nodes if node.op != "Const"]
    fusable = set(filter(is_fusable, nodes))
    stages = _stages(nodes, fusable)
    clusters: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        if node in fusable:
            clusters[node.device, stages[node]].append(node)
    return outline(graph, list(filter(is_worthwhile, clusters.values())), compiled=True)


def _needs(node: Node) -> list[Node]:
    return [v.node for v in node.inputs if v.node and v.node.op != "Const"] + list(node.controls)


def _stages(nodes: list[Node], fusable: set[Node]) -> dict[Node, int]:
    def gap(before: Node, after: Node) -> int:
        return int(not (before in fusable and after in fusable and before.device == after.device))

    stages: dict[Node, int] = {}
    users: dict[Node, list[Node]] = collections.defaultdict(list)
    meetings = {node for node in nodes if effect(node) == Effect.MEET}
    latest = 0  # No meeting may come to wait for a later one, or the devices could deadlock.
    for node in nodes:
        stage = 0
        for need in _needs(node):
            users[need].append(node)
            stage = max(stage, (latest if need in meetings else stages[need]) + gap(need, node))
        if node in meetings:
            stage = latest = max(stage, latest)
        stages[node] = stage
    for node in reversed(nodes):  # What is cheap to keep as operands is computed where it is used.
        if node not in meetings and users[node]:
            stages[node] = min(stages[user] - gap(node, user) for user in users[node])
    return stages
