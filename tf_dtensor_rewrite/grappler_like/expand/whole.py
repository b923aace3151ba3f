"""Expands an op that no rule fits: it runs on gathered operands, and once if it has effects."""

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract, planner
from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.containers import is_container_op
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.tf_private import ANONYMOUS
from tf_dtensor_rewrite.grappler_like.expand.scope import Placed, Scope
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules import RULES

FALLBACK = "_fallback"
"""Marks an op that ran on whole tensors for want of a rule, with the bytes gathered for it."""

_MESSAGES = frozenset({"Assert", "Print", "PrintV2", "StringFormat"})
_MAX_RANK = 8  # An integer tensor of no more items than this is taken for a shape.


def expand_on_whole_tensors(scope: Scope, node: Node) -> list[Placed]:
    b, mesh = scope.b, node.mesh
    assert mesh is not None
    once = _runs_once(node)
    why = f"{node.op} runs once" if once else f"{node.op} has no rule for these operands"
    layouts = {value: scope.layout(value) for value in node.inputs}
    gathered = sum(value.nbytes for value, layout in layouts.items() if layout and layout.axes)
    variables = {v: _pieces(scope, v) for v, layout in layouts.items() if v.is_resource and layout}
    copies = {value: _joined(b, pieces, why) for value, pieces in variables.items()}
    inputs = [
        copies.get(value) or scope.read(value, Layout.replicated(mesh, value.rank), why)
        for value in node.inputs
    ]
    local = scope.clone(node, inputs)
    local.once = once
    if _is_fallback(node, gathered, once):
        local.attrs = local.attrs | {FALLBACK: gathered}
    if effect(node) > Effect.READ:
        for value, pieces in variables.items():
            _write_back(b, copies[value], pieces)
    return [
        Placed(value, None if value.is_resource else Layout.replicated(mesh, value.rank))
        for value in local.outputs
    ]


def _runs_once(node: Node) -> bool:
    uses_resource = any(value.is_resource for value in node.inputs)
    return uses_resource or effect(node) > Effect.NONE or "Dataset" in node.op


def _is_fallback(node: Node, gathered: int, once: bool) -> bool:
    """Whether the plan should list the op: whether a rule could have divided any work."""
    if node.op == "Const" or node.op in _MESSAGES or is_container_op(node.op, node.inputs):
        return False
    if gathered or once or node.op in RULES:
        return gathered > 0
    return any(map(_is_data, (*node.inputs, *node.outputs)))


def _is_data(value: Value) -> bool:
    if value.is_handle or value.shape == ():
        return False
    is_short = value.size <= _MAX_RANK or (value.rank == 1 and not value.is_static)
    return not (is_short and (value.dtype.is_integer or value.dtype.is_bool))


def _pieces(scope: Scope, handle: Value) -> Block:
    local, layout = scope.placed(handle)
    assert layout is not None
    return Block(local, layout, handle.sizes)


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
