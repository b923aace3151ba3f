"""Lets the ids of a lookup stay where they are, if routing them moves less than resharding does.

Take `y = Gather(table, ids)` on the mesh d=8, with 512 ids a device and rows of 128 bytes. Both
operands lie as `[d]`, and so does the proposal for `y`:

    rows: d             the ids are gathered, and y is reduce-scattered      462 KiB received
    rows: d, ids: d     ids and rows travel by all-to-all, inside the op      86 KiB received
"""

from collections.abc import Iterator, Mapping

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.grappler_like.plan.assignment import Assignment, assign
from tf_dtensor_rewrite.grappler_like.plan.scope import Scope
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh
from tf_dtensor_rewrite.rules import Rule
from tf_dtensor_rewrite.rules.notation import Factors
from tf_dtensor_rewrite.rules.routes import RoutingRule


def with_routes(
    scope: Scope, node: Node, rule: Rule, factors: Factors, choice: Assignment
) -> Assignment:
    """The best of an ordinary assignment and of those that leave table and ids as they lie."""
    assert node.mesh is not None
    if not isinstance(rule, RoutingRule):
        return choice
    if decision := scope.planner.decisions.get(node):
        decided = assign_shared(factors, node.mesh, decision.axes)
        is_routed = rule.route(factors, node.mesh, decision.axes).is_routed
        return decided if is_routed and _leaves_variables(scope, node, decided) else choice
    others = (
        assign_shared(factors, node.mesh, a)
        for a in _as_they_lie(scope, node, rule, factors, choice)
    )
    fitting = [each for each in others if _leaves_variables(scope, node, each)]
    return min([choice, *fitting], key=lambda each: _seconds(scope, node, rule, factors, each))


def assign_shared(factors: Factors, mesh: Mesh, axes: Mapping[str, Axes]) -> Assignment:
    """As `assign`, where an axis may shard two factors. No sum is pending over such an axis."""
    found = assign(factors, mesh, axes)
    results = (k.with_pending(set(k.pending) - set(k.axes)) for k in found.results)
    return found._replace(results=tuple(results))


def _as_they_lie(
    scope: Scope, node: Node, rule: RoutingRule, factors: Factors, choice: Assignment
) -> Iterator[dict[str, Axes]]:
    """The table's axes, with those of each tensor that has the factors of the ids."""
    layouts = [*map(scope.layout, node.inputs), *(value.layout for value in node.outputs)]
    claims = [
        {factor: axes for factor, axes in zip(term, layout.dims) if factor and axes}
        for term, layout in zip(factors.operands + factors.results, layouts)
        if layout and layout.mesh == node.mesh
    ]
    table = next((claim for claim in claims if rule.rows in claim), None)
    table = table or {f: axes for f, axes in choice.axes.items() if f in rule.columns}
    taken = {axis for factor, axes in table.items() if factor != rule.rows for axis in axes}
    for claim in claims:
        items = {factor: axes for factor, axes in claim.items() if factor in rule.items}
        if items and all(taken.isdisjoint(axes) for axes in items.values()):
            yield table | items


def _leaves_variables(scope: Scope, node: Node, choice: Assignment) -> bool:
    return all(scope.layout(v) == k for v, k in zip(node.inputs, choice.operands) if v.is_handle)


def _seconds(
    scope: Scope, node: Node, rule: RoutingRule, factors: Factors, choice: Assignment
) -> float:
    """The time of the op's own collectives, and of the reshards around it."""
    assert node.mesh is not None
    cost, route = scope.planner.cost, rule.route(factors, node.mesh, choice.axes)
    moves: list[tuple[Layout | None, Layout | None]] = [
        *zip(map(scope.layout, node.inputs), choice.operands),
        *zip(choice.results, (value.layout for value in node.outputs)),
    ]
    reshards = sum(
        cost.reshard_seconds(source, target, value.sizes, value.dtype)
        for value, (source, target) in zip(node.inputs + node.outputs, moves)
        if source and target and source.mesh == target.mesh and source.rank == target.rank
    )
    return reshards + cost.hardware.transfer_seconds(
        node.mesh, route.item_axes, rule.traffic(route)
    )
