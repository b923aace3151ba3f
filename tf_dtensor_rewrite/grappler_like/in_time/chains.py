"""Finds the chains of ops whose intermediates are far larger than their operands and results.

A value is *inflated* if it is several times as large as what it is made from. The op that turns an
inflated value into a small one is a *sink*. A chain is some sinks, with all the ops that make their
inflated operands. Attention and its gradient have two:

    s = MatMul(q, k)         inflated     first chain     second chain
    p = Softmax(s)           inflated     first chain     second chain
    o = MatMul(p, v)         a sink       first chain
    ...                      the rest of the model, and its gradient
    dv = MatMul(p, do)       a sink                       second chain
    dp = MatMul(do, v)       inflated                     second chain
    t = Sum(Mul(dp, p))      a sink                       second chain
    dq = MatMul(p * (dp - t), k)   a sink                 second chain

Sinks share a chain if only cheap ops lie between them, as between t and dq. To tell, every op gets
a level. A sink raises it to the next odd number, and an op that no chain may take in, to the next
even one. Sinks of one level thus have nothing between them that must run outside. An op that is in
several chains runs in each: this is how the scores are recomputed for the backward pass.
"""

import collections
import dataclasses
from collections.abc import Mapping, Set

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.flops import is_product
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.components import components
from tf_dtensor_rewrite.graph.effects import effect_edges
from tf_dtensor_rewrite.graph.ops import effect
from tf_dtensor_rewrite.grappler_like.in_time.factor import rule_in_time
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import operands_of

_MOST_CHAINS = 3
"""A value that more chains would each compute from data is made once and kept, as in Sinkhorn's
iterations. That does not hold for a mask, which all the layers of a model share."""


@dataclasses.dataclass(frozen=True)
class Chain:
    """Ops that are to run in chunks.

    Attributes:
        results: The values that the chain makes for ops outside it.
        repeated: Those of its ops that an earlier chain runs too.
    """

    nodes: list[Node]
    results: list[Value]
    repeated: set[Node]


def find_chains(graph: Graph, ratio: float, min_bytes: int) -> list[Chain]:
    """The chains of a flat list of ops.

    Args:
        ratio: A value is inflated if it has over this many times the items of its sources.
        min_bytes: The least size of a chain's largest value.
    """
    if all(value.nbytes < min_bytes for node in graph.nodes for value in node.outputs):
        return []
    peaks = _inflated(graph, ratio)
    inflated = _never_needed_whole(graph, peaks, set(graph.results), ratio, min_bytes)
    chains = _group(graph, inflated)
    if shared := _too_often_recomputed(graph, chains):
        whole = {*graph.results, *shared}
        chains = _group(graph, _never_needed_whole(graph, peaks, whole, ratio, min_bytes))
    return chains


def can_run_in_chunks(node: Node) -> bool:
    return not node.once and not effect(node) and rule_in_time(node) is not None


def _inflated(graph: Graph, ratio: float) -> dict[Value, Value]:
    """Each inflated value, with the largest one on the way to it."""
    peaks: dict[Value, Value] = {}
    source_sizes: dict[Value, int] = {}
    from_products: set[Value] = set()
    for node in graph.nodes:
        operands = [value for value in node.inputs if value.const is None]
        carried = [value for value in operands if value in from_products]
        if node.op in abstract.KINDS and not carried:
            continue  # A gathered tensor is no larger than it was, though its block is.
        source = max((source_sizes.get(v, v.size) for v in carried or operands), default=1)
        if not (large := [value for value in node.outputs if value.size > ratio * source]):
            continue
        if multiplies := is_product(node):
            source = max(value.size for value in node.inputs)
            large = [value for value in large if value.size > ratio * source]
        for value in large if large and can_run_in_chunks(node) else ():
            earlier = [peaks[operand] for operand in operands if operand in peaks]
            peaks[value] = max([value, *earlier], key=lambda each: each.nbytes)
            source_sizes[value] = source
            if multiplies or carried:
                from_products.add(value)
    return peaks


def _never_needed_whole(
    graph: Graph, peaks: Mapping[Value, Value], whole: Set[Value], ratio: float, min_bytes: int
) -> set[Value]:
    """The inflated values whose every user is a sink, or makes more such values."""
    inflated = set(peaks) - set(whole)
    for node in reversed(graph.nodes):
        if not (read := [peaks[value] for value in node.inputs if value in inflated]):
            continue
        peak = max(read, key=lambda value: value.nbytes)
        is_worthwhile = all(
            value in inflated or (peak.size > ratio * value.size and peak.nbytes >= min_bytes)
            for value in node.outputs
        )
        if not (is_worthwhile and can_run_in_chunks(node)):
            inflated.difference_update(node.inputs)
    return inflated


def _group(graph: Graph, inflated: Set[Value]) -> list[Chain]:
    sinks = [
        node
        for node in graph.nodes
        if not inflated.isdisjoint(node.inputs) and not inflated >= set(node.outputs)
    ]
    if not sinks:
        return []
    levels = _levels(graph, inflated, set(sinks))
    by_level = collections.defaultdict(list)
    for sink in sinks:
        by_level[levels[sink]].append(list(_needs(sink, inflated, levels)))
    places = {node: place for place, node in enumerate(graph.nodes)}
    groups = [
        (level, sorted(members, key=places.__getitem__))
        for level, slices in by_level.items()
        for members in components(slices)
    ]
    in_chains = {node for _, nodes in groups for node in nodes}
    wanted = {value for node in graph.nodes if node not in in_chains for value in node.inputs}
    wanted.update(graph.results, *(operands_of(nodes) for _, nodes in groups))
    chains, earlier = [], set[Node]()
    for level, nodes in sorted(groups, key=lambda group: group[0]):
        own = [value for node in nodes if levels[node] == level for value in node.outputs]
        if results := [value for value in own if value in wanted and value not in inflated]:
            chains.append(Chain(nodes, results, earlier.intersection(nodes)))
            earlier.update(nodes)
    return chains


def _levels(graph: Graph, inflated: Set[Value], sinks: Set[Node]) -> dict[Node, int]:
    levels: dict[Node, int] = {}
    after_effects = effect_edges(graph.nodes)
    closing = {sink for sink in sinks if all(value.size == 1 for value in sink.outputs)}
    for node in graph.nodes:
        needs = [*node.needs, *after_effects.get(node, ())]
        level = max((levels[need] + (need in closing) for need in needs), default=0)
        if node in sinks:
            small = [value.node for value in node.inputs if value.node and value not in inflated]
            if level % 2 and is_product(node) and level in map(levels.get, small):
                level += 1  # A product reads all of its other operand, which must be complete.
            level |= 1
        elif level % 2 and not _is_cheap(node, inflated):
            level += 1
        levels[node] = level
    return levels


def _is_cheap(node: Node, inflated: Set[Value]) -> bool:
    """Whether a chain may take in an op that lies between its sinks, as one on a row's maximum."""
    if not can_run_in_chunks(node) or is_product(node):
        return False
    if not inflated.isdisjoint(node.inputs):
        return True
    is_collective = node.op in abstract.KINDS and node.op != abstract.ALL_REDUCE
    shrinks = sum(v.size for v in node.outputs) < max((v.size for v in node.inputs), default=0)
    return not is_collective and not shrinks


def _needs(sink: Node, inflated: Set[Value], levels: Mapping[Node, int]) -> set[Node]:
    """A sink, the ops that make its inflated operands, and those of its level that it needs."""
    found, stack = {sink}, [sink]
    while stack:
        for value in stack.pop().inputs:
            node = value.node
            if node and node not in found and (value in inflated or levels[node] == levels[sink]):
                found.add(node)
                stack.append(node)
    return found


def _too_often_recomputed(graph: Graph, chains: list[Chain]) -> set[Value]:
    counts = collections.Counter(node for chain in chains for node in chain.nodes)
    from_data = {v for v in graph.params if v.const is None and (v.content or v.dtype).is_floating}
    for node in graph.nodes:
        if not from_data.isdisjoint(node.inputs):
            from_data.update(value for value in node.outputs if value.dtype.is_floating)
    often = (node for node, count in counts.items() if count > _MOST_CHAINS)
    return {value for node in often for value in node.outputs if value in from_data}
