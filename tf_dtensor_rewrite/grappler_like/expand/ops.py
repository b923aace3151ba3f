"""Expands one op: on its blocks as its rule says, or on whole tensors."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract, planner
from tf_dtensor_rewrite.collectives.block import Block, whole_shape
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.shapes import are_compatible, merge_shapes
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import Divided, Whole
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules import Site
from tf_dtensor_rewrite.rules.rule import build
from tf_dtensor_rewrite.rules.site import run_on_blocks
from tf_dtensor_rewrite.tf_private import ANONYMOUS

FALLBACK = "_fallback"
"""Marks an op that could not be divided as its operands lay, with the bytes gathered for it."""


def local_value(value: Value, layout: Layout | None) -> Value:
    """A new value with the type of one block."""
    shape = value.shape and (layout.local_shape(value.shape) if layout else value.shape)
    layout = local_layout(value, layout)
    return Value(
        value.dtype, shape, value.content, layout=layout, name=value.name, symbol=value.symbol
    )


def local_layout(value: Value, layout: Layout | None) -> Layout | None:
    """The layout that tells lowering which devices hold the same.

    Terms of a sum are the one layout in which devices have values of their own.
    """
    return layout.with_pending(value.variation.axes) if layout and value.variation else layout


def expand_divided(b: Builder, step: Divided, inputs: Sequence[Value]) -> list[Value]:
    """Runs the op on its blocks. Sums stay pending, and other reductions are taken at once."""
    node, rule, assignment, start = step.node, step.rule, step.assignment, len(b.nodes)
    if assignment.axes:
        blocks = [
            Block(local, version.layout or needed, whole_shape(value, needed))
            for local, version, needed, value in zip(
                inputs, step.operands, assignment.operands, node.inputs
            )
        ]
        factors = step.factors.at_run_time()
        site = Site(b, node, rule, factors, blocks, assignment.results, assignment.axes)
        outputs = build(rule.lower or run_on_blocks, site)
    else:
        outputs = _clone(b, node, inputs).outputs
    if step.gathered is not None:
        same = [each for each in b.nodes[start:] if each.op == node.op]
        _mark_as_fallback((same or b.nodes)[-1], step.gathered)
    results = []
    for value, local, layout in zip(node.outputs, outputs, assignment.results, strict=True):
        _verify_local_shape(node, local, local_value(value, layout))
        if layout.pending and rule.reduction and rule.reduction != "Add":
            local = abstract.all_reduce(b, local, layout.pending, rule.reduction)
        results.append(local)
    abstract.explain(b.nodes[start:], f"{node.op} works along a sharded dimension")
    return results


def expand_whole(b: Builder, step: Whole, inputs: Sequence[Value]) -> list[Value]:
    """Runs the op as it is. A sharded variable is joined into a copy, which is written back."""
    variables = {
        local: Block(local, version.layout, version.value.sizes)
        for local, version in zip(inputs, step.operands)
        if local.is_resource and version.layout
    }
    copies = {handle: _joined(b, pieces, step.why) for handle, pieces in variables.items()}
    local = _clone(b, step.node, [copies.get(value, value) for value in inputs])
    local.once = step.once
    if step.gathered is not None:
        _mark_as_fallback(local, step.gathered)
    if effect(step.node) > Effect.READ:
        for handle, pieces in variables.items():
            _write_back(b, copies[handle], pieces)
    return local.outputs


def _clone(b: Builder, node: Node, inputs: Sequence[Value]) -> Node:
    outputs = [dataclasses.replace(value, layout=None, symbolic=None) for value in node.outputs]
    return b.add(node.op, inputs, node.attrs, outputs)


def _mark_as_fallback(node: Node, gathered: int) -> None:
    node.attrs = node.attrs | {FALLBACK: gathered}


def _verify_local_shape(node: Node, local: Value, expected: Value) -> None:
    if local.shape == expected.shape:
        return
    if not are_compatible(local.shape, expected.shape):
        raise UnsupportedError(
            f"The rule for {node.origin} made a block of shape {local.shape}, where its "
            f"mapping calls for {expected.shape}. Mark the factors that it cannot shard."
        )
    local.shape = merge_shapes(local.shape, expected.shape)


def _joined(b: Builder, pieces: Block, why: str) -> Value:
    """A temporary plain variable with the value of a sharded one."""
    start, dtype = len(b.nodes), pieces.value.content
    block = pieces._replace(value=b.ReadVariableOp(pieces.value, dtype=dtype))
    whole = planner.reshard(b, block, pieces.layout.whole()).value
    abstract.explain(b.nodes[start:], why)
    copy = b.VarHandleOp(dtype=dtype, shape=tf.TensorShape(pieces.shape), shared_name=ANONYMOUS)
    b.AssignVariableOp(copy, whole)
    b.nodes[-1].once = b.nodes[-2].once = True
    return copy


def _write_back(b: Builder, copy: Value, pieces: Block) -> None:
    whole = b.ReadVariableOp(copy, dtype=copy.content)
    b.nodes[-1].once = True
    whole = b.EnsureShape(whole, shape=tf.TensorShape(pieces.shape))
    block = Block(whole, pieces.layout.whole(), pieces.shape)
    b.AssignVariableOp(pieces.value, planner.reshard(b, block, pieces.layout).value)
