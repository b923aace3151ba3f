"""Lets lookups and their updates share what they can: the work on ids, and their collectives.

First, an update takes over the slots and the messages of ids that its lookup has worked out.
Two updates with the same rows, as Adagrad makes, send those once.

Second, the lookups of many tables are put in step. The scheduler merges small collectives only if
they are ready at the same time, but a model is written one table after the other:

    a = Sort(i); b = AllToAll(a); c = Gather(t, b)         a = Sort(i);      x = Sort(j)
    x = Sort(j); y = AllToAll(x); z = Gather(u, y)   ->    b = AllToAll(a);  y = AllToAll(x)
                                                           c = Gather(t, b); z = Gather(u, y)

A collective's level is the number of such collectives on the longest path to it. Those of one level
do not depend on each other, so each can be moved up to the first of its kind.
"""

import collections
from collections.abc import Hashable, Mapping, Sequence

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.effects import effect_edges
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.trips import RARE

_LOOKUPS = frozenset(
    "GatherV2 ResourceGather ResourceScatterAdd ResourceScatterSub UnsortedSegmentSum".split()
)
"""The user's ops from which the nodes of a lookup or of its gradient come."""


def share_lookups(program: Graph) -> Graph:
    for node in program.nodes:
        for region in node.regions:
            share_lookups(region)
    if sum(map(_is_collective_of_lookup, program.nodes)) > 1:
        _merge_repeated_work(program)
        _put_in_step(program)
    return program


def _is_collective_of_lookup(node: Node) -> bool:
    return node.op in abstract.KINDS and node.origin.op in _LOOKUPS


def _merge_repeated_work(program: Graph) -> None:
    seen: dict[Hashable, Node] = {}

    def visit(b: Builder, node: Node) -> Sequence[Value] | None:
        if node.origin.op not in _LOOKUPS or node.regions or effect(node) != Effect.NONE:
            return None
        if any(value.layout for value in node.outputs) or node.op == "Const":
            return None
        attrs = frozenset(item for item in node.attrs.items() if item[0] != "_why")
        first = seen.setdefault((node.op, node.mesh, attrs, *map(_identity, node.inputs)), node)
        return None if first is node else first.outputs

    rewrite_nodes(program, visit, regions=False)


def _identity(value: Value) -> Hashable:
    return value if value.const is None else (value.dtype, value.shape, value.const.tobytes())


def _put_in_step(program: Graph) -> None:
    effects = effect_edges(program.nodes)
    needs = {node: [*node.needs, *effects.get(node, ())] for node in program.nodes}
    # Each table's optimizer may test for a rare case, which takes an all-reduce too.
    tests = {node.inputs[0].node for node in program.nodes if RARE in node.attrs}
    levels: dict[Node, int] = {}
    steps: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in program.nodes:
        levels[node] = max((levels[need] for need in needs[node]), default=0)
        if _is_collective_of_lookup(node) or (node in tests and node.op in abstract.KINDS):
            levels[node] += 1
            steps[levels[node], node.op, node.mesh].append(node)
    together = {node: step for step in steps.values() for node in step}
    # Waiting for all that its whole step needs makes no cycle, since levels rise along every path.
    for step in steps.values():
        needs[step[0]] = [need for node in step for need in needs[node]]
        for node in step[1:]:
            needs[node] = [step[0]]
    program.nodes = _in_order(program.nodes, needs, together)


def _in_order(
    nodes: Sequence[Node], needs: Mapping[Node, Sequence[Node]], together: Mapping[Node, list[Node]]
) -> list[Node]:
    """The nodes in their order, except that each comes after what it needs, and with its step."""
    places = {node: place for place, node in enumerate(nodes)}
    placed: dict[Node, None] = {}
    stack = list(reversed(nodes))
    while stack:
        if (node := stack[-1]) in placed:
            stack.pop()
        elif missing := {need for need in needs[node] if need not in placed}:
            stack += sorted(missing, key=places.__getitem__, reverse=True)
        else:
            placed |= dict.fromkeys(together.get(node, [node]))
    return list(placed)
