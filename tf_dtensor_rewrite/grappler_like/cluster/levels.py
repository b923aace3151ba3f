"""Finds the largest sets of ops that can each become one call without making a cycle.

The caller gives a kind to every op that may be clustered, such as its device. The other ops stay
outside. Every op then gets a cluster level: even if it stays outside, odd if it has a kind, and
otherwise as low as its operands allow. The level never falls along an edge, and it rises wherever
the kind changes. The ops of one kind and one level form a cluster. A path that leaves a cluster
has gone up a level, so it cannot come back.

With `Print` and `Read` outside, and one kind for the rest:

    w = Read(v)         level 0
    a = Exp(x)          level 1      first cluster
    b = Mul(a, w)       level 1      first cluster
    p = Print(b)        level 2
    c = Neg(a)          level 1      first cluster, since it does not need the Print
    d = AddV2(c, p)     level 3      second cluster

An op that the caller lets sink moves up to just before its first user. If `c` may sink, it goes to
level 3 and joins the second cluster.

A call starts only when all its operands are there. A cluster could thus make one collective wait
for another, and if another device had the two the other way round, both would wait for ever. So no
collective gets a lower level than one before it in the list, and waits go one way on all devices.
"""

import collections
from collections.abc import Container, Hashable, Mapping, Sequence

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.graph.ops import MEETINGS

Kinds = Mapping[Node, Hashable]


def find_clusters(
    nodes: Sequence[Node],
    kinds: Kinds,
    *,
    lowest: Mapping[Node, int] | None = None,
    sinking: Container[Node] = (),
) -> list[list[Node]]:
    """The clusters among a graph's nodes, each in the order of the list.

    Args:
        kinds: The kind of each node that may be clustered. None is no kind.
        lowest: For some nodes, a level below which they must not go.
        sinking: The nodes that should run as late as their users allow.
    """
    levels = _lowest_levels(nodes, kinds, lowest or {})
    if sinking:
        _sink(nodes, kinds, levels, sinking)
    clusters = collections.defaultdict(list)
    for node in nodes:
        if node in kinds:
            clusters[kinds[node], levels[node]].append(node)
    return list(clusters.values())


def communicates(node: Node) -> bool:
    """Whether the node, or any in its regions, waits for a partner on another device."""
    if node.regions:
        return any(communicates(inner) for region in node.regions for inner in region.nodes)
    return node.op.startswith(MEETINGS)


def _lowest_levels(
    nodes: Sequence[Node], kinds: Kinds, lowest: Mapping[Node, int]
) -> dict[Node, int]:
    levels: dict[Node, int] = {}
    last_collective = 0
    for node in nodes:
        level, is_collective = lowest.get(node, 0), communicates(node)
        for need in node.needs:
            if need in levels:  # The back edge of a TensorFlow 1 loop comes from later on.
                level = max(level, levels[need] + _rise(kinds, need, node))
        if is_collective:
            level = max(level, last_collective)
        parity = 1 if node in kinds else 0
        levels[node] = level if level % 2 == parity else level + 1
        if is_collective:
            last_collective = levels[node]
    return levels


def _sink(
    nodes: Sequence[Node], kinds: Kinds, levels: dict[Node, int], sinking: Container[Node]
) -> None:
    highest: dict[Node, int] = {}
    for node in reversed(nodes):
        if node in sinking and node in kinds and node in highest:
            levels[node] = highest[node] if highest[node] % 2 else highest[node] - 1
        for need in node.needs:
            limit = levels[node] - _rise(kinds, need, node)
            highest[need] = min(highest.get(need, limit), limit)


def _rise(kinds: Kinds, before: Node, after: Node) -> int:
    """The least that the level goes up along an edge."""
    return 0 if kinds.get(before) == kinds.get(after) else 1
