"""Tells what a function's parameters are for: which are its state, and which are its batch."""

import collections
from collections.abc import Collection, Hashable, Iterator

from tf_dtensor_rewrite.cost.flops import flops
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.components import components
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.trips import runs
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule

_Dimension = tuple[Value, int]


def find_state(graph: Graph) -> dict[int, int]:
    """For each parameter that a result updates, the index of that result.

    A result updates the nearest parameter from which it follows with every item in its place, as
    `w - 0.1 * dw` does from `w`.
    """
    params = {param: index for index, param in enumerate(graph.params)}
    pairs = [
        (distance, params[value], index)
        for index, result in enumerate(graph.results)
        for value, distance in _ancestors(result).items()
        if value in params
    ]
    state: dict[int, int] = {}
    taken = set()
    for _, param, result in sorted(pairs):
        if param not in state and result not in taken:
            state[param] = result
            taken.add(result)
    return state


def _ancestors(result: Value) -> dict[Value, int]:
    distances, queue = {result: 0}, collections.deque([result] if result.size > 1 else [])
    while queue:
        value = queue.popleft()
        for source in _aligned_operands(value):
            if source not in distances and source.shape == value.shape and not source.is_handle:
                distances[source] = distances[value] + 1
                queue.append(source)
    return distances


def _aligned_operands(value: Value) -> Iterator[Value]:
    if (node := value.node) is None:
        return
    if node.op in LOOPS:
        yield node.inputs[value.index]
    elif not node.regions and (found := applicable_rule(node)):
        term = found[1].results[value.index]
        yield from (v for v, each in zip(node.inputs, found[1].operands) if each == term)
    else:
        yield from node.inputs


def find_batch(graph: Graph, candidates: Collection[int]) -> list[int]:
    """Those of some parameters whose first dimension is the batch.

    Dimensions that share a factor in some op count as one. The batch is the one that most of the
    arithmetic keeps: an op's FLOPs count for each dimension of its result, and against each that it
    sums over. So a model's width, which is summed as often as it is kept, loses to the batch even
    if it is larger, and so does a vocabulary, which few ops have.
    """
    links: list[list[_Dimension]] = []
    scores: dict[_Dimension, int] = collections.defaultdict(int)
    for node, times in runs(graph):
        work = times * flops(node)
        for dimensions in _shared_dimensions(node):
            links.append(dimensions)
            is_kept = any(value in node.outputs for value, _ in dimensions)
            scores[dimensions[0]] += work if is_kept else -work
    leading = {(graph.params[index], 0): index for index in candidates if graph.params[index].rank}

    def merit(group: list[_Dimension]) -> tuple[int, int]:
        rows = max(value.sizes[dim] or 0 for value, dim in group if (value, dim) in leading)
        return sum(scores[dimension] for dimension in group), rows

    groups = [group for group in components(links) if not leading.keys().isdisjoint(group)]
    best = max(groups, key=merit, default=[])
    return sorted(leading[dimension] for dimension in best if dimension in leading)


def _shared_dimensions(node: Node) -> Iterator[list[_Dimension]]:
    """The dimensions of a node's values that are one and the same, as groups."""
    if node.regions or node.op in ANNOTATIONS:
        for values in node.channels():
            for dim in range(min(value.rank for value in values)):
                yield [(value, dim) for value in values]
    elif found := applicable_rule(node):
        by_factor: dict[Hashable, list[_Dimension]] = collections.defaultdict(list)
        terms = found[1].operands + found[1].results
        for value, term in zip(node.inputs + node.outputs, terms):
            for dim, factors in enumerate(term):
                if factors:
                    by_factor[factors[0]].append((value, dim))
        yield from by_factor.values()
