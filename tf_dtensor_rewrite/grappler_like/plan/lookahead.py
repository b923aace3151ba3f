"""Tells whether the ops after a value could go on with it sharded over an axis.

An op that needs a sharded dimension whole can gather it, or move the axis to another dimension
with an all-to-all. The all-to-all is far cheaper, but it is wasted if a later op gathers anyway:

    y = FFT(x: [-, d]); return y * 2                  y may stay sharded, so d moves to the rows
    y = FFT(x: [-, d]); return MatMul(a: [d, -], y)   the product needs y whole, so x is gathered
"""

from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule, expected_assignment
from tf_dtensor_rewrite.grappler_like.plan.scope import Scope
from tf_dtensor_rewrite.layouts import Axes


def may_stay_sharded(scope: Scope, values: Sequence[Value], axes: Axes) -> bool:
    """Whether nothing downstream of these values needs them whole along the axes."""
    for axis in axes:
        if axis not in scope.may_stay_sharded:
            scope.may_stay_sharded[axis] = _unconstrained_values(scope, axis)
    return all(scope.may_stay_sharded[axis].issuperset(values) for axis in axes)


def _unconstrained_values(scope: Scope, axis: str) -> set[Value]:
    constrained = set(scope.fixed_results)
    for node in reversed(scope.graph.nodes):
        if not _has_room_for(scope, node, axis):
            constrained.update(node.inputs)
        elif needed := [value.size for value in node.outputs if value in constrained]:
            # Where an op shrinks its operand, the gather is cheaper after it than before.
            constrained.update(value for value in node.inputs if value.size < 2 * max(needed))
    return {value for node in scope.graph.nodes for value in node.outputs} - constrained


def _has_room_for(scope: Scope, node: Node, axis: str) -> bool:
    """Whether an op could be divided over the axis, and has no other use for it."""
    found = applicable_rule(node)
    if not found or not found[1].sizes or any(value.is_handle for value in node.inputs):
        return False
    expected = expected_assignment(node, scope.planner.cost)
    return expected is not None and not any(axis in axes for axes in expected.axes.values())
