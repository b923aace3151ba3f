"""Gives every value the layout in which it is best made, starting from those that the user set.

    x: [data, -]  w: [-, model]  y = MatMul(x, w)  z = AddV2(y, Fill(...))
    ->  y, z and the Fill: [data, model]

A sweep forwards passes axes from operands to results. A sweep backwards then adds the axes that
all users of a value want, which can never cost communication. The outcome is advice: expansion
weighs it against where each operand really lies.
"""

import collections
import dataclasses
from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES, pinned_layout
from tf_dtensor_rewrite.graph.containers import is_container_op
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.ops import COMPILED, is_stateless_random
from tf_dtensor_rewrite.grappler_like.plan.container_layouts import (
    ContainerLayouts,
    operand_layouts,
)
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import agreed, fitted, merged
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules import Rule, rule_for
from tf_dtensor_rewrite.rules.assignment import Assignment, Port, choose, follow
from tf_dtensor_rewrite.rules.notation import Factors

_NORM_OPS = frozenset("Abs All Cast EuclideanNorm IsFinite L2Loss Max Mean Mul Square Sum".split())


def propagate_layouts(graph: Graph, wanted: Sequence[Layout | None] = ()) -> Graph:
    """Sets the layouts of a graph whose meshes are assigned, given those wanted of its results."""
    containers = ContainerLayouts(graph)
    _forward(graph, containers)
    containers.settle()
    _backward(graph, wanted)
    return graph


def applicable_rule(node: Node) -> tuple[Rule, Factors] | None:
    """The node's rule. None holds for XLA's random numbers, which are made in another order."""
    is_xla_random = COMPILED in node.attrs and is_stateless_random(node.op)
    return None if is_xla_random or node.op == "Const" else rule_for(node)


def expected_assignment(node: Node) -> Assignment | None:
    """How an op would be divided, if every value lay as propagation has it."""
    assert node.mesh is not None
    if (found := applicable_rule(node)) is None:
        return None
    operands = tuple([Port.of(value, value.layout) for value in node.inputs])
    results = tuple([Port.of(value, value.layout) for value in node.outputs])
    return choose(found[1], node.mesh, operands, results)


def _adopt(value: Value, *sources: Value) -> None:
    """Gives a value the axes of those that flow into it across a region's boundary."""
    if value.is_resource:
        value.layout = next((source.layout for source in sources if source.layout), None)
    elif value.layout:
        layout = value.layout.whole()
        for source in sources:
            layout = merged(layout, source.layout)
        value.layout = fitted(layout, value)


def _forward(graph: Graph, containers: ContainerLayouts) -> None:
    for node in graph.nodes:
        assert node.mesh is not None
        if node.op in LOOPS:
            _forward_loop(node, containers)
        elif node.regions:
            _forward_branch(node, containers)
        elif node.op in ANNOTATIONS:
            layout = node.inputs[1].layout if node.op in LIKES else pinned_layout(node)
            if layout and node.op not in LIKES:
                layout.check_rank(node.output.shape, f"the operand of {node.origin}")
            node.output.layout = fitted(layout or Layout.replicated(node.mesh, 0), node.output)
        elif is_container_op(node.op, node.inputs):
            containers.forward(node)
        elif node.outputs and node.inputs and (found := applicable_rule(node)):
            operands = tuple([Port.of(value, value.layout) for value in node.inputs])
            results = tuple([Port.of(value, None) for value in node.outputs])
            for value, layout in zip(node.outputs, follow(found[1], node.mesh, operands, results)):
                value.layout = layout


def _forward_branch(node: Node, containers: ContainerLayouts) -> None:
    for region in node.regions:
        for param, operand in zip(region.params, node.region_inputs):
            _adopt(param, operand)
        _forward(region, containers)
    for output, *results in zip(node.outputs, *(region.results for region in node.regions)):
        _adopt(output, *results)


def _forward_loop(node: Node, containers: ContainerLayouts) -> None:
    """A carry starts as its operand lies, unless it then comes back in another layout for good."""
    cond, body = node.regions
    if _settle_carries(body, node.inputs, containers):
        ends = [dataclasses.replace(result) for result in body.results]
        if _settle_carries(body, ends, containers):
            _settle_carries(body, node.inputs, containers)
    for carry, param, output in zip(body.params, cond.params, node.outputs):
        param.layout = output.layout = carry.layout
    _forward(cond, containers)


def _settle_carries(body: Graph, starts: Sequence[Value], containers: ContainerLayouts) -> bool:
    """Adds to each carry the axes of its update. Tells whether any update has others still."""
    for param, start in zip(body.params, starts):
        _adopt(param, start)
    carried: list[Layout | None] | None = None
    while carried != (carried := [param.layout for param in body.params]):  # Axes are only added.
        _forward(body, containers)
        for param, result in zip(body.params, body.results):
            _adopt(param, param, result)
    return any(
        param.layout and result.layout and merged(result.layout, param.layout) != param.layout
        for param, result in zip(body.params, body.results)
        if param.shape == result.shape
    )


def _backward(graph: Graph, wanted: Sequence[Layout | None]) -> None:
    demands: dict[Value, list[Layout]] = collections.defaultdict(list)

    # Those of ops that are not on their way to a single number, which any layout suits.
    firm: dict[Value, list[Layout]] = collections.defaultdict(list)

    def demand(
        values: Sequence[Value], layouts: Sequence[Layout | None], *, is_firm: bool = True
    ) -> None:
        for value, layout in zip(values, layouts):
            if layout and value.layout and layout.mesh == value.layout.mesh:
                demands[value].append(layout)
                if is_firm:
                    firm[value].append(layout)

    demand(graph.results, wanted)
    for node in reversed(graph.nodes):
        if node.op == "Const":
            continue
        is_pinned = node.op in ANNOTATIONS or is_container_op(node.op, node.inputs)
        for value in () if is_pinned else node.outputs:
            if value in demands and not value.is_handle:
                wishes = demands[value]
                if 0 < len(firm[value]) < len(wishes) and _is_partial_sum(value):
                    wishes = firm[value]  # So a gradient's norm leaves it reduce-scattered.
                value.layout = fitted(merged(agreed(wishes), value.layout), value)
        is_loose = node.op in _NORM_OPS and (node.output.size == 1 or not firm[node.output])
        demand(node.region_inputs, _operand_layouts(node), is_firm=not is_loose)


def _is_partial_sum(value: Value) -> bool:
    """Whether a sum is likely to be pending in a value: its own, or one that it passes on."""
    while (node := value.node) and (found := applicable_rule(node)):
        if (choice := expected_assignment(node)) and choice.results[value.index].pending:
            return True
        if not found[0].linear:
            break
        value = node.inputs[found[0].linear[0]]
    return False


def _operand_layouts(node: Node) -> Sequence[Layout | None]:
    """The layouts in which a node would best have its operands."""
    assert node.mesh is not None
    if node.op in LOOPS:
        carried = [param.layout for param in node.regions[1].params]
        _backward(node.regions[0], ())
        _backward(node.regions[1], carried)
        return carried
    if node.regions:
        for region in node.regions:
            _backward(region, [value.layout for value in node.outputs])
        return [param.layout for param in node.regions[0].params]
    if node.op in ANNOTATIONS:
        return [node.output.layout]
    if is_container_op(node.op, node.inputs):
        return operand_layouts(node)
    if choice := expected_assignment(node):
        return choice.operands
    return [Layout.replicated(node.mesh, value.rank) for value in node.inputs]
