"""Plans an op that no rule fits: it runs on gathered operands, and once if it has effects."""

from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.graph.containers import is_container_op
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.plan.scope import Scope
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import Version, Whole
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules import RULES

_MESSAGES = frozenset({"Assert", "Print", "PrintV2", "StringFormat"})
_MAX_RANK = 8  # An integer tensor of no more items than this is taken for a shape.


def plan_whole_op(scope: Scope, node: Node) -> list[Version]:
    """The versions of the node's outputs, which are replicated."""
    mesh, once = node.mesh, _runs_once(node)
    assert mesh is not None
    why = f"{node.op} runs once" if once else f"{node.op} has no rule for these operands"
    layouts = {value: scope.layout(value) for value in node.inputs}
    gathered = sum(value.nbytes for value, layout in layouts.items() if layout and layout.axes)
    operands = [scope.read(v, Layout.replicated(mesh, v.rank), why) for v in node.inputs]
    results = [
        Version(value, None if value.is_resource else Layout.replicated(mesh, value.rank))
        for value in node.outputs
    ]
    listed = gathered if _is_fallback(node, gathered, once) else None
    scope.steps.append(Whole(operands, results, node, once, listed, why))
    return results


def _runs_once(node: Node) -> bool:
    uses_resource = any(value.is_resource for value in node.inputs)
    return uses_resource or effect(node) > Effect.NONE or "Dataset" in node.op


def _is_fallback(node: Node, gathered: int, once: bool) -> bool:
    """Whether the report should list the op: whether a rule could have divided any work."""
    if node.op == "Const" or node.op in _MESSAGES or is_container_op(node.op, node.inputs):
        return False
    if gathered or once or node.op in RULES:
        return gathered > 0
    return any(map(_is_data, (*node.inputs, *node.outputs)))


def _is_data(value: Value) -> bool:
    """Whether a value is more than a handle, a scalar or a shape."""
    if value.is_handle or value.shape == ():
        return False
    is_short = value.size <= _MAX_RANK or (value.rank == 1 and not value.is_static)
    return not (is_short and (value.dtype.is_integer or value.dtype.is_bool))
