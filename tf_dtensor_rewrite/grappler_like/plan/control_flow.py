"""Plans branches and loops. Predicates are replicated, so every device takes the same path.

A loop communicates as little as it can in each iteration. What it does not change is resharded
before it starts, and a sum that it accumulates stays pending until it ends.
"""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Node, Origin, Value
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import fitted
from tf_dtensor_rewrite.grappler_like.plan.pending_sums import accumulated_sums
from tf_dtensor_rewrite.grappler_like.plan.scope import Scope
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import ControlFlow, Version
from tf_dtensor_rewrite.layouts import Layout

_Hoisted = tuple[Value, Layout]
"""An operand that a loop does not change, and another layout in which the loop needs it."""


def plan_branch(scope: Scope, node: Node) -> list[Version]:
    """The branches take their operands as they lie, and all return the proposed layouts."""
    _refuse_chosen_variables(node, [value for value in node.outputs if value.is_resource])
    given = list(
        map(functools.partial(_entering, scope), node.region_inputs, node.regions[0].params)
    )
    wanted = [value.layout for value in node.outputs]
    regions = [Scope(region, scope.planner).plan(given, wanted) for region in node.regions]
    held = scope.layout(node.inputs[0])
    operands = [scope.read(node.inputs[0], held and held.whole(), "all take one branch")]
    operands += [scope.read(v, k, "a branch needs it") for v, k in zip(node.region_inputs, given)]
    results = list(map(Version, node.outputs, wanted))
    scope.steps.append(ControlFlow(operands, results, node, regions))
    return results


def _entering(scope: Scope, operand: Value, param: Value) -> Layout | None:
    """An operand enters a region as it lies, unless the region does not know a sharded size."""
    layout = scope.settled(operand)
    return fitted(layout, param) if layout and operand.symbolic else layout


def guarded_assert(scope: Scope, node: Node) -> Node | None:
    """A branch around an Assert that shows sharded data, so that only a failure gathers it."""
    condition, layouts = node.inputs[0], map(scope.layout, node.inputs)
    if condition.node is None or not any(layout and layout.axes for layout in layouts):
        return None  # If the condition is a parameter, this is the branch already.
    passes, fails = (Graph(list(map(_parameter_like, node.inputs))) for _ in range(2))
    fails.nodes.append(dataclasses.replace(node, inputs=fails.params))
    inputs = [condition, *node.inputs]
    attrs = {"Tcond": tf.bool}
    return dataclasses.replace(node, op="If", inputs=inputs, attrs=attrs, regions=(passes, fails))


def _parameter_like(value: Value) -> Value:
    return dataclasses.replace(value.like(), symbolic=value.symbolic)


def plan_loop(scope: Scope, node: Node) -> list[Version]:
    """Each value that the loop carries starts and ends every iteration in one layout."""
    cond, body = node.regions
    fixed = [param is result for param, result in zip(body.params, body.results)]
    changing = [param for param, is_fixed in zip(body.params, fixed) if not is_fixed]
    _refuse_chosen_variables(node, [value for value in changing if value.is_resource])
    carried = [
        _entering(scope, operand, param) if is_fixed or operand.is_resource else param.layout
        for operand, param, is_fixed in zip(node.inputs, body.params, fixed)
    ]
    in_body = _LoopScope(body, scope, node.inputs, fixed)
    body_plan = in_body.plan(carried, carried)
    if sums := dict(accumulated_sums(in_body, cond)):  # Plan again, with those sums left pending.
        carried = [sums.get(index, layout) for index, layout in enumerate(carried)]
        in_body = _LoopScope(body, scope, node.inputs, fixed)
        body_plan = in_body.plan(carried, carried)
    in_cond, predicate = _LoopScope(cond, scope, node.inputs, fixed), cond.results[0].layout
    cond_plan = in_cond.plan(carried, [predicate and predicate.whole()])

    why = "a loop keeps each value in one layout"
    operands = [scope.read(value, layout, why) for value, layout in zip(node.inputs, carried)]
    for hoisted, (origin, why) in (in_cond.reasons | in_body.reasons).items():
        scope.origin = origin
        operands.append(scope.read(*hoisted, why))
        cond_plan.params.append(in_cond.parameter_for(hoisted))
        body_plan.params.append(in_body.parameter_for(hoisted))
        body_plan.results.append(in_body.parameter_for(hoisted))
    results = [Version(param.value, param.layout) for param in body_plan.params]
    scope.steps.append(ControlFlow(operands, results, node, [cond_plan, body_plan]))
    return results[: len(node.outputs)]


class _LoopScope(Scope):
    """A region of a loop. Instead of resharding an unchanging operand, it takes a new parameter."""

    def __init__(
        self, region: Graph, outer: Scope, operands: Sequence[Value], fixed: Sequence[bool]
    ) -> None:
        super().__init__(region, outer.planner)
        ports = zip(region.params, operands, fixed)
        self._invariants = {param: operand for param, operand, is_fixed in ports if is_fixed}
        self._added: dict[_Hoisted, Version] = {}
        self.reasons: dict[_Hoisted, tuple[Origin, str]] = {}

    def reshard(self, value: Value, layout: Layout, why: str) -> Version:
        if value not in self._invariants:
            return super().reshard(value, layout, why)
        hoisted = (self._invariants[value], layout)
        self.reasons[hoisted] = (self.origin, why)
        return self.parameter_for(hoisted)

    def parameter_for(self, hoisted: _Hoisted) -> Version:
        return self._added.setdefault(hoisted, Version(*hoisted))


def _refuse_chosen_variables(node: Node, handles: Sequence[Value]) -> None:
    if any(handle.layout for handle in handles):
        raise UnsupportedError(
            f"{node.origin} chooses between the handles of sharded variables at run time. Read "
            "or assign each variable inside the branch or the loop instead."
        )
