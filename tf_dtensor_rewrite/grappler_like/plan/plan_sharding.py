"""Makes the ShardingPlan: the one place where layouts are decided.

It takes the ops in program order. Each gets the assignment that the search chose for it, or else
the cheapest one, given how its operands really lie and what propagation proposes for its results.
An operand that lies otherwise gets a reshard.
"""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.per_device import is_per_device
from tf_dtensor_rewrite.grappler_like.plan.container_layouts import operand_layouts
from tf_dtensor_rewrite.grappler_like.plan.control_flow import (
    guarded_assert,
    plan_branch,
    plan_loop,
)
from tf_dtensor_rewrite.grappler_like.plan.decisions import Decision, Decisions, SearchedLayout
from tf_dtensor_rewrite.grappler_like.plan.divide_op import divide_op
from tf_dtensor_rewrite.grappler_like.plan.per_device import plan_per_device
from tf_dtensor_rewrite.grappler_like.plan.scope import Planner, Scope
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import OnContainer, ShardingPlan, Version
from tf_dtensor_rewrite.grappler_like.plan.verify_plan import verify_plan
from tf_dtensor_rewrite.grappler_like.plan.whole_op import plan_whole_op


def plan_sharding(graph: Graph, cost: CostModel) -> ShardingPlan:
    """The plan of a graph whose layouts have been propagated."""
    given, decisions = [value.layout for value in graph.params], Decisions.made_for(graph)
    if decisions is None:
        scope = Scope(graph, Planner(_plan_node, cost, {}))
        return verify_plan(scope.plan(given, [None] * len(graph.results)))
    scope = Scope(graph, Planner(_plan_node, cost, decisions.by_node(graph)))
    plan = scope.plan(given, decisions.results)
    for result in plan.results:  # State that is passed back in must find the same plan.
        result.layout = result.layout and SearchedLayout(result.layout, decisions)
    return verify_plan(plan)


def plan_as_decided(
    graph: Graph, cost: CostModel, decisions: Mapping[Node, Decision]
) -> ShardingPlan:
    """The plan of a few ops, with any sums left pending. The search prices its options by this."""
    scope = Scope(graph, Planner(_plan_node, cost, decisions))
    return scope.plan_nodes([value.layout for value in graph.params])


def _plan_node(scope: Scope, node: Node) -> Sequence[Version]:
    if is_per_device(node):
        return plan_per_device(scope, node)
    if node.regions:
        return plan_loop(scope, node) if node.op in LOOPS else plan_branch(scope, node)
    if node.op in ANNOTATIONS:
        return [_plan_annotation(scope, node)]
    if node.op == "Assert" and (guard := guarded_assert(scope, node)):
        return plan_branch(scope, guard)
    if _has_container_of_blocks(node):
        return _plan_container_op(scope, node)
    divided = divide_op(scope, node)
    return plan_whole_op(scope, node) if divided is None else divided


def _plan_annotation(scope: Scope, node: Node) -> Version:
    """An annotation is no more than a reshard."""
    like = scope.settled(node.inputs[1]) if node.op in LIKES else None
    layout = like if like and node.inputs[1].shape == node.output.shape else node.output.layout
    return scope.read(node.inputs[0], layout, "this layout was asked for")


def _has_container_of_blocks(node: Node) -> bool:
    return any(
        value.dtype is tf.variant and value.layout and value.layout.axes
        for value in (*node.inputs, *node.outputs)
    )


def _plan_container_op(scope: Scope, node: Node) -> list[Version]:
    why = "a tensor list or an optional keeps its elements in one layout"
    operands = [scope.read(v, layout, why) for v, layout in zip(node.inputs, operand_layouts(node))]
    results = [Version(value, value.layout) for value in node.outputs]
    scope.steps.append(OnContainer(operands, results, node))
    return results
