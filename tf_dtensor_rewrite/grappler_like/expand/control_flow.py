"""Expands branches and loops. Predicates are replicated, so every device takes the same path.

A loop communicates as little as it can in each iteration. What it does not change is resharded
before it starts, and a sum that it accumulates stays pending until it ends.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Node, Origin, Value
from tf_dtensor_rewrite.grappler_like.expand.pending_sums import accumulated_sums
from tf_dtensor_rewrite.grappler_like.expand.scope import Placed, Scope, local_value
from tf_dtensor_rewrite.layouts import Layout

_Import = tuple[Value, Layout]
"""An operand of a loop, and another layout in which the loop needs it."""


def expand_branch(scope: Scope, node: Node) -> list[Placed]:
    operands, held = node.region_inputs, scope.layout(node.inputs[0])
    _refuse_chosen_variables(node, [v for v in node.outputs if v.is_resource])
    given = [scope.settled(value) for value in operands]
    wanted = [value.layout for value in node.outputs]
    regions = [Scope(region, scope.visit).function(given, wanted) for region in node.regions]
    inputs = [scope.labelled(node.inputs[0], held and held.whole(), "all take one branch")]
    inputs += [scope.read(v, layout, "a branch needs it") for v, layout in zip(operands, given)]
    outputs = list(map(local_value, node.outputs, wanted))
    scope.b.at(node).add(node.op, inputs, node.attrs, outputs, tuple(regions))
    return list(map(Placed, outputs, wanted))


def guarded_assert(scope: Scope, node: Node) -> Node | None:
    """A branch around an Assert that shows sharded data, so that only a failure gathers it."""
    condition, layouts = node.inputs[0], map(scope.layout, node.inputs)
    if condition.node is None or not any(layout and layout.axes for layout in layouts):
        return None  # If the condition is a parameter, this is the branch already.
    passes, fails = (Graph([value.like() for value in node.inputs]) for _ in range(2))
    fails.nodes.append(dataclasses.replace(node, inputs=fails.params))
    inputs = [condition, *node.inputs]
    attrs = {"Tcond": tf.bool}
    return dataclasses.replace(node, op="If", inputs=inputs, attrs=attrs, regions=(passes, fails))


def expand_loop(scope: Scope, node: Node) -> list[Placed]:
    cond, body = node.regions
    fixed = [param is result for param, result in zip(body.params, body.results)]
    changing = [param for param, is_fixed in zip(body.params, fixed) if not is_fixed]
    _refuse_chosen_variables(node, [value for value in changing if value.is_resource])
    carried = [
        scope.settled(operand) if is_fixed or operand.is_resource else param.layout
        for operand, param, is_fixed in zip(node.inputs, body.params, fixed)
    ]
    step = _LoopScope(body, scope, node.inputs, fixed)
    local_body = step.function(carried, carried)
    if sums := dict(accumulated_sums(step, cond)):
        carried = [sums.get(index, layout) for index, layout in enumerate(carried)]
        step = _LoopScope(body, scope, node.inputs, fixed)
        local_body = step.function(carried, carried)
    test, verdict = _LoopScope(cond, scope, node.inputs, fixed), cond.results[0].layout
    local_cond = test.function(carried, [verdict and verdict.whole()])

    why = "a loop keeps each value in one layout"
    inputs = [scope.read(value, layout, why) for value, layout in zip(node.inputs, carried)]
    for key, (origin, why) in (test.reasons | step.reasons).items():
        scope.b.origin = origin
        inputs.append(scope.read(*key, why))
        local_cond.params.append(test.imported(key))
        local_body.params.append(step.imported(key))
        local_body.results.append(step.imported(key))
    outputs = [dataclasses.replace(param) for param in local_body.params]
    scope.b.at(node).add(node.op, inputs, node.attrs, outputs, (local_cond, local_body))
    return list(map(Placed, outputs, carried))


class _LoopScope(Scope):
    """A region of a loop. It takes other layouts of unchanging operands as new parameters."""

    def __init__(
        self, region: Graph, outer: Scope, operands: Sequence[Value], fixed: Sequence[bool]
    ) -> None:
        super().__init__(region, outer.visit)
        pairs = zip(region.params, operands, fixed)
        self._invariants = {param: operand for param, operand, is_fixed in pairs if is_fixed}
        self._params: dict[_Import, Value] = {}
        self.reasons: dict[_Import, tuple[Origin, str]] = {}

    def reshard(self, value: Value, layout: Layout, why: str) -> Value:
        if value not in self._invariants:
            return super().reshard(value, layout, why)
        key = (self._invariants[value], layout)
        self.reasons[key] = (self.b.origin, why)
        return self.imported(key)

    def imported(self, key: _Import) -> Value:
        return self._params.setdefault(key, local_value(*key))


def _refuse_chosen_variables(node: Node, handles: Sequence[Value]) -> None:
    if any(handle.layout for handle in handles):
        raise UnsupportedError(
            f"{node.origin} chooses between the handles of sharded variables at run time. Read "
            "or assign each variable inside the branch or the loop instead."
        )
