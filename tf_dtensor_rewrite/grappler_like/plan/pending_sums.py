"""Decides which partial sums stay pending, so that several can share one reduction.

    y = AddV2(AllReduce(p), AllReduce(q))      ->      y = AllReduce(AddV2(p, q))

The operands in which an op is linear are its terms: both of an AddV2, or the x of Mul(x, 0.5). A
sum that is pending in a term can pass through the op, and be taken later. It does so in two cases,
as long as the result is no larger than the partial sums that go in:

- Another term has the same sum pending, as above, or a later addition will bring one.
- The op has no other term, as in Sum(p, axis), after which there is less to reduce.
"""

import collections
from collections.abc import Iterator

from tf_dtensor_rewrite.cost.flops import flops
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.grappler_like.plan.assignment import expected_assignment
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import merged
from tf_dtensor_rewrite.grappler_like.plan.scope import Scope
from tf_dtensor_rewrite.layouts import Axes, Layout
from tf_dtensor_rewrite.rules import Rule

_SUMS = frozenset({"Add", "AddV2", "AddN", "Sub"})


def passing_sums(scope: Scope, node: Node, rule: Rule) -> Axes:
    """The axes of the pending sums that are cheaper to take after a linear op than before it."""
    terms = [node.inputs[index] for index in rule.linear]
    layouts = {v: scope.layout(v) for v in terms if scope.uses[v] == terms.count(v)}
    partial = {v: layout for v, layout in layouts.items() if layout and layout.pending}
    if not partial or node.output.size > sum(value.size for value in partial):
        return ()
    counts = collections.Counter(axis for layout in partial.values() for axis in layout.pending)
    sharding = {axis for v in node.inputs if (layout := scope.layout(v)) for axis in layout.axes}

    def is_shared(axis: str) -> bool:
        later = (v for addition in _additions(scope, node.output) for v in addition.inputs)
        return counts[axis] > 1 or any(axis in _expected_sums(scope, value) for value in later)

    def is_better_passed(axis: str) -> bool:
        is_alone = len(set(terms)) == 1
        return (is_alone and not _is_better_scattered(scope, node, terms[0], axis)) or is_shared(
            axis
        )

    return tuple(axis for axis in counts if axis not in sharding and is_better_passed(axis))


def _is_better_scattered(scope: Scope, node: Node, term: Value, axis: str) -> bool:
    """Whether an op, such as a gradient's scaling, would do less work after the reduce-scatter.

    Not so if the result goes into a total that a loop carries, whose sum can wait for its end.
    """
    if not (term.layout and axis in term.layout.axes and node.output.size == term.size):
        return False
    totals = {addition.output for addition in _additions(scope, node.output)}
    return flops(node) > 0 and totals.isdisjoint(scope.fixed_results)


def accumulated_sums(in_body: Scope, cond: Graph) -> Iterator[tuple[int, Layout]]:
    """The carries to which a planned loop body only adds partial sums, and their layouts.

    A total that is sharded over an axis stays so: each of its terms is reduce-scattered.
    """
    body, tested = in_body.graph, cond.users()
    for index, (param, result) in enumerate(zip(body.params, body.results)):
        additions = list(_additions(in_body, param))
        is_total = additions and additions[-1].output is result and in_body.uses[result] == 1
        if not is_total or tested[cond.params[index]]:
            continue
        terms = (v for node in additions for v in node.inputs if v.shape == param.shape)
        layouts = (in_body.made[value] for value in terms if in_body.uses[value] == 1)
        if layout := next((each for each in layouts if each and each.pending), None):
            sharding = param.layout.axes if param.layout else ()
            if pending := [axis for axis in layout.pending if axis not in sharding]:
                yield index, merged(layout.with_pending(pending), param.layout)


def _additions(scope: Scope, total: Value) -> Iterator[Node]:
    """The ops that add to a value, one after another, while nothing else looks at the total."""
    while scope.uses[total] == 1 and scope.users[total]:
        (user,) = scope.users[total]
        if user.op not in _SUMS or user.output.shape != total.shape:
            return
        yield user
        total = user.output


def _expected_sums(scope: Scope, term: Value) -> Axes:
    """The sums pending in a term, or likely to be once it has been made."""
    if scope.uses[term] > 1:
        return ()
    if term in scope.made:
        layout = scope.layout(term)
    else:
        choice = expected_assignment(term.node, scope.planner.cost) if term.node else None
        layout = choice.results[term.index] if choice else None
    return layout.pending if layout else ()
