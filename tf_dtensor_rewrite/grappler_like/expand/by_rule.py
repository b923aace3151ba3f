"""Expands an op by its rule: gives its factors their axes, then runs it on blocks."""

import dataclasses
from collections.abc import Sequence

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.shapes import are_compatible, merge_shapes
from tf_dtensor_rewrite.grappler_like.expand.pending_sums import passing_sums
from tf_dtensor_rewrite.grappler_like.expand.scope import Placed, Scope, local_value
from tf_dtensor_rewrite.grappler_like.plan.assign_meshes import assign_meshes
from tf_dtensor_rewrite.grappler_like.plan.propagate_layouts import (
    applicable_rule,
    propagate_layouts,
)
from tf_dtensor_rewrite.layouts import Axes
from tf_dtensor_rewrite.rules import Rule, Site
from tf_dtensor_rewrite.rules.assignment import Port, choose
from tf_dtensor_rewrite.rules.rule import build
from tf_dtensor_rewrite.rules.site import run_on_blocks


def expand_by_rule(scope: Scope, node: Node) -> list[Placed] | None:
    """The node's outputs, or None if no rule fits it."""
    assert node.mesh is not None
    uses_plain_resource = any(v.is_resource and not scope.layout(v) for v in node.inputs)
    if uses_plain_resource or not (found := applicable_rule(node)):
        return None
    rule, factors = found
    passing = passing_sums(scope, node, rule)
    for value in node.inputs:  # A sum that several ops need is taken where it suits them all.
        if scope.uses[value] > node.inputs.count(value):
            scope.read(value, scope.settled(value), "its result is a partial sum")
    operands = tuple([Port.of(value, scope.layout(value)) for value in node.inputs])
    results = tuple([Port.of(v, v.layout if scope.uses[v] else None) for v in node.outputs])
    if not (choice := choose(factors, node.mesh, operands, results, passing)):
        return None
    if not choice.axes and effect(node) == Effect.DRAW:
        return None  # Replicas must agree, so one device draws for all.
    blocks = []
    for index, (value, layout) in enumerate(zip(node.inputs, choice.operands)):
        layout = layout.with_pending(passing if index in rule.linear else ())
        local = scope.read(value, layout, f"{node.op} needs operand {index} in another layout")
        blocks.append(Block(local, layout, value.sizes))
    if rule.decompose and any(factor in choice.axes for factor in rule.awkward):
        return _decomposed(scope, node, rule, blocks)
    site = Site(scope.b, node, rule, factors, blocks, choice.results, choice.axes)
    return _on_blocks(scope, site, passing)


def _on_blocks(scope: Scope, site: Site, passing: Axes) -> list[Placed]:
    """Runs the op on its blocks. Sums stay pending; other reductions are taken at once."""
    b, node, rule = site.b, site.node, site.rule
    start = len(b.nodes)
    if site.axes:
        outputs = build(rule.lower or run_on_blocks, site)
    else:
        outputs = scope.clone(node, site.inputs).outputs
    placed = []
    for value, local, layout in zip(node.outputs, outputs, site.layouts, strict=True):
        _verify_local_shape(node, local, local_value(value, layout))
        summed = layout.pending if rule.reduction == "Add" else ()
        if layout.pending and rule.reduction and not summed:
            local = abstract.all_reduce(b, local, layout.pending, rule.reduction)
        placed.append(Placed(local, layout.with_pending(summed + passing)))
    abstract.explain(b.nodes[start:], f"{node.op} works along a sharded dimension")
    return placed


def _decomposed(scope: Scope, node: Node, rule: Rule, blocks: Sequence[Block]) -> list[Placed]:
    """Writes the op as a small graph of others, and partitions that."""
    assert rule.decompose is not None
    params = [
        dataclasses.replace(value, node=None, layout=block.layout)
        for value, block in zip(node.inputs, blocks)
    ]
    parts = Graph(params)
    parts.results = build(rule.decompose, Builder(parts.nodes).at(node), node, *params)
    propagate_layouts(assign_meshes(parts, node.mesh), [value.layout for value in node.outputs])
    return Scope(parts, scope.visit, scope.b).inline([Placed(k.value, k.layout) for k in blocks])


def _verify_local_shape(node: Node, local: Value, expected: Value) -> None:
    if local.shape == expected.shape:
        return
    if not are_compatible(local.shape, expected.shape):
        raise UnsupportedError(
            f"The rule for {node.origin} made a block of shape {local.shape}, where its "
            f"mapping calls for {expected.shape}. Mark the factors that it cannot shard."
        )
    local.shape = merge_shapes(local.shape, expected.shape)
