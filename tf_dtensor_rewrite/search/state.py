"""Finds state that goes in and comes out as tensors, such as the `w` of `return w - 0.1 * dw`."""

import collections
from collections.abc import Iterator

from tf_dtensor_rewrite.graph import Graph, Value
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.grappler_like.plan.propagate_layouts import applicable_rule


def find_state(graph: Graph) -> dict[int, int]:
    """For each parameter that a result updates, the index of that result.

    A result updates the nearest parameter from which it follows with every item in its place.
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
