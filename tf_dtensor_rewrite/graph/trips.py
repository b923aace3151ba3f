"""Works out how often the regions of a loop or a branch run, as far as the graph says."""

import math
from collections.abc import Iterator

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import LOOPS

RARE = "_rare"
"""Marks a loop that usually makes no trip, or an If that usually takes its second branch. Plans
leave out what is rare, and state this attribute's text as their assumption."""

# For `counter OP bound`: which way the counter must move, and whether the bound itself passes.
_COMPARISONS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}
_STEPS = {"Add": 1, "AddV2": 1, "Sub": -1}


def trips(loop: Node) -> int | None:
    """The most times that the body of a loop can run, or None if only the data says."""
    return min(_limits(loop, loop.regions[0].results[0]), default=None)


def runs(graph: Graph, times: int = 1) -> Iterator[tuple[Node, int]]:
    """Every node, with the most times that it runs in one call. An open-ended loop counts once."""
    for node in graph.nodes:
        yield node, times
        for region in regions_that_run(node) if node.regions else ():
            yield from runs(region, times * repeats(node))


def regions_that_run(node: Node) -> list[Graph]:
    """Leaves out what is rare, and the branch in which a failed check gathers what it shows."""
    if RARE in node.attrs:
        return [] if node.op in LOOPS else [node.regions[1]]
    if not node.op.endswith("If"):
        return list(node.regions)
    then, otherwise = node.regions
    predicate = _original(node.inputs[0])
    pairs = zip(otherwise.params, node.region_inputs)
    false = {param for param, operand in pairs if _original(operand) is predicate}
    fails = any(n.op == "Assert" and _original(n.inputs[0]) in false for n in otherwise.nodes)
    return [then] if fails else [then, otherwise]


def assumptions(graph: Graph) -> list[str]:
    """What must hold for the rare parts of a graph not to run."""
    return list(dict.fromkeys(node.attrs[RARE] for node in graph.walk() if RARE in node.attrs))


def repeats(node: Node) -> int:
    """How often the regions of a node are counted."""
    count = trips(node) if node.op in LOOPS else None
    return 1 if count is None else count


def _limits(loop: Node, condition: Value) -> Iterator[int]:
    test = _original(condition).node
    if test and test.op == "LogicalAnd":
        for term in test.inputs:
            yield from _limits(loop, term)
    elif test and test.op in _COMPARISONS:
        direction, inclusive = _COMPARISONS[test.op]
        for sign, (counter, limit) in ((direction, test.inputs), (-direction, test.inputs[::-1])):
            start, step = _progression(loop, _original(counter))
            if (bound := _integer(limit)) is not None and step * sign > 0:
                yield max(0, math.ceil(((bound - start) * sign + inclusive) / abs(step)))


def _progression(loop: Node, counter: Value) -> tuple[int, int]:
    """The start and the step of a parameter of a loop's condition; a step of 0 if it has none."""
    cond, body = loop.regions
    if counter in cond.params:
        index = cond.params.index(counter)
        start, update = _integer(loop.inputs[index]), _original(body.results[index]).node
        if start is not None and update and update.op in _STEPS:
            step = _integer(update.inputs[1])
            if step is not None and _original(update.inputs[0]) is body.params[index]:
                return start, step * _STEPS[update.op]
    return 0, 0


def _original(value: Value) -> Value:
    while value.node and value.node.op == "Identity":
        value = value.node.inputs[0]
    return value


def _integer(value: Value) -> int | None:
    number = _original(value).tolist()
    return number if isinstance(number, int) else None
