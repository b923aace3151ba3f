"""Proposes a layout for every value, starting from the few that the user set.

A sweep forwards passes axes from operands to results, through the factors that they share. A sweep
backwards, in `requests.py`, then adds the axes that the users of a value all ask for. For example:

    x: [data, -]    w: [-, model]                      forwards         backwards
    y = MatMul(x, w)                                   [data, model]
    ones = Fill(shape, 1)                              [-, -]           [data, model]
    z = AddV2(y, ones)                                 [data, model]

The Fill has no operand to inherit from, but its only user needs it in blocks, so each device will
make just its own. The proposals are what lets `plan_sharding` look ahead: it decides one op at a
time, and weighs the proposal for the op's result against where the operands really lie.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES, pinned_layout
from tf_dtensor_rewrite.graph.containers import is_container_op
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.per_device import is_per_device
from tf_dtensor_rewrite.grappler_like.plan.assignment import (
    Port,
    applicable_rule,
    inherited_layouts,
)
from tf_dtensor_rewrite.grappler_like.plan.conflicts import Conflicts
from tf_dtensor_rewrite.grappler_like.plan.container_layouts import ContainerLayouts
from tf_dtensor_rewrite.grappler_like.plan.decisions import Decision, Decisions
from tf_dtensor_rewrite.grappler_like.plan.given_up_axes import GivenUpAxes
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import fitted, merged
from tf_dtensor_rewrite.grappler_like.plan.requests import add_requested_axes
from tf_dtensor_rewrite.grappler_like.plan.shared_reshards import add_shared_reshards
from tf_dtensor_rewrite.layouts import Layout


def propagate_layouts(graph: Graph, cost: CostModel, wanted: Sequence[Layout | None] = ()) -> Graph:
    """Sets `Value.layout`, given the layouts wanted of the results. Meshes must be assigned."""
    containers, decisions = ContainerLayouts(graph), Decisions.made_for(graph)
    decided = decisions.by_node(graph) if decisions else {}
    forward = _Forward(containers, cost, Conflicts(graph, cost), decided)
    forward.sweep(graph)
    if not decisions and add_shared_reshards(graph):
        forward.sweep(graph)
    containers.settle()
    if not decisions:
        add_requested_axes(graph, wanted, cost)
    return graph


def inherit_layouts(node: Node, cost: CostModel, conflicts: Conflicts) -> None:
    """Proposes for a node's outputs the axes of its operands, if it has a rule."""
    assert node.mesh is not None
    if node.outputs and node.inputs and (found := applicable_rule(node)):
        operands = tuple([Port.of(value, value.layout) for value in node.inputs])
        results = tuple([Port.of(value, None) for value in node.outputs])
        options = inherited_layouts(found[1], node.mesh, operands, results, cost)
        best = conflicts.resolve(node, options) if len(options) > 1 else next(iter(options))
        for value, layout in zip(node.outputs, best):
            value.layout = layout


@dataclasses.dataclass(frozen=True)
class _Forward:
    """The sweep forwards. Where a search has decided on an op, its layouts are taken."""

    containers: ContainerLayouts
    cost: CostModel
    conflicts: Conflicts
    decisions: Mapping[Node, Decision]
    given_up: GivenUpAxes = dataclasses.field(default_factory=GivenUpAxes)

    def sweep(self, graph: Graph) -> None:
        for node in graph.nodes:
            if is_per_device(node):
                continue
            if node.op in LOOPS:
                self._loop(node)
            elif node.regions:
                self._branch(node)
            elif node.op in ANNOTATIONS:
                _pin(node)
            elif is_container_op(node.op, node.inputs):
                self.containers.forward(node)
            else:
                inherit_layouts(node, self.cost, self.conflicts)
                self.given_up.follow(node)
            if node in self.decisions and node.op not in LOOPS:
                _take_decided(node.outputs, self.decisions[node].results)

    def _branch(self, node: Node) -> None:
        for region in node.regions:
            for param, operand in zip(region.params, node.region_inputs):
                _adopt(param, operand)
            self.sweep(region)
        for output, *results in zip(node.outputs, *(region.results for region in node.regions)):
            _adopt(output, *results)

    def _loop(self, node: Node) -> None:
        """A carry lies as it enters the loop, unless the body keeps returning it in another layout.

        Then the body is tried on that layout. If the carry does not come back in it either, there
        is no steady layout to be had, and the one in which it enters stays.
        """
        cond, body = node.regions
        if node in self.decisions:
            for param, operand in zip(body.params, node.inputs):
                _adopt(param, operand)
            _take_decided(body.params, self.decisions[node].results)
            self.sweep(body)
        elif not self._sweep_body(body, node.inputs):
            returned = [dataclasses.replace(result) for result in body.results]
            if not self._sweep_body(body, returned):
                self._sweep_body(body, node.inputs)  # Back to the first attempt.
        for carry, param, output in zip(body.params, cond.params, node.outputs):
            param.layout = output.layout = carry.layout
        self.sweep(cond)

    def _sweep_body(self, body: Graph, starts: Sequence[Value]) -> bool:
        """Sweeps the body from these starts, and tells whether each carry then keeps its layout."""
        for param, start in zip(body.params, starts):
            _adopt(param, start)
        changed = True
        while changed:  # This ends, since a carry only ever gains axes.
            before = [param.layout for param in body.params]
            self.sweep(body)
            for param, result in zip(body.params, body.results):
                _adopt(param, param, result)
            changed = before != [param.layout for param in body.params]
        return all(
            merged(result.layout, param.layout) == param.layout
            for param, result in zip(body.params, body.results)
            if param.layout and result.layout and param.shape == result.shape
        )


def _pin(annotation: Node) -> None:
    assert annotation.mesh is not None
    output = annotation.output
    if annotation.op in LIKES:
        layout = annotation.inputs[1].layout
    elif layout := pinned_layout(annotation):
        layout.check_rank(output.shape, f"the operand of {annotation.origin}")
    output.layout = fitted(layout or Layout.replicated(annotation.mesh, 0), output)


def _take_decided(values: Sequence[Value], layouts: Sequence[Layout | None]) -> None:
    """Proposes for some values the layouts that a search has decided on."""
    for value, layout in zip(values, layouts):
        if layout and value.layout and value.layout.mesh == layout.mesh and not value.is_handle:
            value.layout = fitted(layout.with_pending(()), value)


def _adopt(value: Value, *sources: Value) -> None:
    """Gives a value the axes of those that flow into it across a region's boundary."""
    if value.is_resource:
        value.layout = next((source.layout for source in sources if source.layout), None)
    elif value.layout:
        layout = value.layout.whole()
        for source in sources:
            layout = merged(layout, source.layout)
        value.layout = fitted(layout, value)
