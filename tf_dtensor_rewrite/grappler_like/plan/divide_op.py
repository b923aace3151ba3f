"""Plans an op that has a rule: gives its factors their axes, and reshards its operands to fit."""

import dataclasses
from collections.abc import Sequence

from tf_dtensor_rewrite.cost.flops import flops
from tf_dtensor_rewrite.graph import Builder, Graph, Node
from tf_dtensor_rewrite.graph.inference import ITEM_FOR_ITEM
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.shapes import merge_shapes
from tf_dtensor_rewrite.grappler_like.plan.assign_meshes import assign_meshes
from tf_dtensor_rewrite.grappler_like.plan.assignment import (
    Assignment,
    Port,
    applicable_rule,
    assign,
    choose,
    grant,
    idle_axes,
)
from tf_dtensor_rewrite.grappler_like.plan.decisions import Decision
from tf_dtensor_rewrite.grappler_like.plan.lookahead import may_stay_sharded
from tf_dtensor_rewrite.grappler_like.plan.pending_sums import passing_sums
from tf_dtensor_rewrite.grappler_like.plan.propagate_layouts import propagate_layouts
from tf_dtensor_rewrite.grappler_like.plan.route_ids import with_routes
from tf_dtensor_rewrite.grappler_like.plan.scope import PARTIAL_SUM, Scope
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import Decomposed, Divided, Version
from tf_dtensor_rewrite.grappler_like.sizes.infer_sizes import infer_sizes_of_parts
from tf_dtensor_rewrite.layouts import Axes, Layout
from tf_dtensor_rewrite.rules import Rule
from tf_dtensor_rewrite.rules.notation import Factors
from tf_dtensor_rewrite.rules.rule import build

LARGE_GATHER = 1 << 20
"""The bytes from which a gather is worth telling the user about."""


def divide_op(scope: Scope, node: Node) -> Sequence[Version] | None:
    """The versions of the node's outputs, or None if no rule fits it."""
    uses_plain_resource = any(v.is_resource and not scope.layout(v) for v in node.inputs)
    if (uses_plain_resource and ITEM_FOR_ITEM not in node.attrs) or not (
        found := applicable_rule(node)
    ):
        return None
    rule, factors = found
    decision = scope.planner.decisions.get(node)
    if decision and (choice := _as_decided(scope, node, factors, decision)):
        passing = decision.passing if rule.linear else ()
    else:
        passing = passing_sums(scope, node, rule)
        choice = _cheapest(scope, node, factors, passing)
    if choice is None:
        return None
    if not choice.axes and (uses_plain_resource or effect(node) == Effect.DRAW):
        return None  # Replicas must agree, so one device draws or looks up for all.
    choice = choice if passing else with_routes(scope, node, rule, factors, choice)

    gathered = _fallback_bytes(scope, node, choice)
    operands = []
    for index, (value, layout) in enumerate(zip(node.inputs, choice.operands)):
        layout = layout.with_pending(passing if index in rule.linear else ())
        why = f"{node.op} needs operand {index} in another layout"
        operands.append(scope.read(value, layout, why))
    if rule.decompose and any(factor in choice.axes for factor in rule.awkward):
        return _decompose(scope, node, rule, operands)
    results = [
        Version(value, layout.with_pending(_sums_left_pending(rule, layout) + passing))
        for value, layout in zip(node.outputs, choice.results)
    ]
    scope.steps.append(Divided(operands, results, node, rule, factors, choice, gathered))
    return results


def _sums_left_pending(rule: Rule, result: Layout) -> Axes:
    """A sum waits until a user needs it. Other reductions, such as a maximum, are taken at once."""
    return result.pending if rule.reduction == "Add" else ()


def _as_decided(
    scope: Scope, node: Node, factors: Factors, decision: Decision
) -> Assignment | None:
    """The search's assignment, unless a variable lies otherwise than it supposed."""
    assert node.mesh is not None
    choice = assign(factors, node.mesh, grant(factors, node.mesh, decision.axes.items()))
    held = ((scope.layout(v), k) for v, k in zip(node.inputs, choice.operands) if v.is_handle)
    return choice if all(actual == needed for actual, needed in held) else None


def _cheapest(scope: Scope, node: Node, factors: Factors, passing: Axes) -> Assignment | None:
    """The best assignment for the operands as they really lie, and the results as proposed."""
    assert node.mesh is not None
    for value in node.inputs:  # A sum that several ops need is taken where it suits them all.
        if scope.uses[value] > node.inputs.count(value):
            scope.read(value, scope.settled(value), PARTIAL_SUM)
    cost = scope.planner.cost
    operands = tuple([Port.of(value, scope.layout(value)) for value in node.inputs])
    results = tuple([Port.of(v, v.layout if scope.uses[v] else None) for v in node.outputs])
    choice = choose(factors, node.mesh, operands, results, cost, passing)
    idle = _idle_axes(scope, node, choice) if choice else ()
    if idle and may_stay_sharded(scope, node.outputs, idle):
        unconstrained = tuple(port._replace(layout=None) for port in results)
        return choose(
            factors, node.mesh, operands, unconstrained, cost, passing, may_move_axes=True
        )
    return choice


def _idle_axes(scope: Scope, node: Node, choice: Assignment) -> Axes:
    """The axes that shard an operand, but not the op."""
    assert node.mesh is not None
    idle: Axes = ()
    for value, needed in zip(node.inputs, choice.operands):
        if (layout := scope.layout(value)) and layout.dims != needed.dims:
            idle += idle_axes(layout, node.mesh, choice.axes.values())
    return idle


def _fallback_bytes(scope: Scope, node: Node, choice: Assignment) -> int | None:
    """The bytes of the large operands that are gathered because the rule cannot divide them.

    An op that only moves data is not to blame if its users would have gathered anyway.
    """
    assert node.mesh is not None
    if not node.outputs or not (idle := _idle_axes(scope, node, choice)):
        return None
    layouts = {value: scope.layout(value) for value in node.inputs}
    size = sum(v.nbytes for v, layout in layouts.items() if layout and set(layout.axes) & set(idle))
    is_to_blame = size >= LARGE_GATHER and (
        flops(node) > 0 or may_stay_sharded(scope, node.outputs, idle)
    )
    return size if is_to_blame else None


def _decompose(scope: Scope, node: Node, rule: Rule, operands: list[Version]) -> list[Version]:
    """Writes the op as a small graph of others, and plans that."""
    assert rule.decompose is not None
    given = [version.layout for version in operands]
    params = [dataclasses.replace(v, node=None, layout=k) for v, k in zip(node.inputs, given)]
    graph = Graph(params)
    graph.results = build(rule.decompose, Builder(graph.nodes).at(node), node, *params)
    for part, value in zip(graph.results, node.outputs):  # The op may know more than its parts.
        part.shape = merge_shapes(part.shape, value.shape)
    graph = infer_sizes_of_parts(graph, node)
    wanted = [value.layout for value in node.outputs]
    propagate_layouts(assign_meshes(graph, node.mesh), scope.planner.cost, wanted)
    parts = Scope(graph, scope.planner).plan_nodes(given)
    results = [Version(value, part.layout) for value, part in zip(node.outputs, parts.results)]
    scope.steps.append(Decomposed(operands, results, node, parts))
    return results
