"""Gives every value the layout in which it is best made, starting from those that the user set.

    x: [data, -]  w: [-, model]  y = MatMul(x, w)  z = AddV2(y, Fill(...))
    ->  y, z and the Fill: [data, model]

A sweep forwards passes axes from operands to results. A sweep backwards then adds the axes that
all users of a value want, which can never cost communication. The outcome is advice: expansion
weighs it against where each operand really lies.
"""

import collections
from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.grappler_like.assign_meshes import ANNOTATIONS, LIKES, pinned_layout
from tf_dtensor_rewrite.layouts import Axes, Layout
from tf_dtensor_rewrite.rules import rule_for
from tf_dtensor_rewrite.rules.assignment import Port, choose, follow


def propagate_layouts(graph: Graph, wanted: Sequence[Layout | None] = ()) -> Graph:
    """Sets the layouts of a graph whose meshes are assigned, given those wanted of its results."""
    _forward(graph)
    _backward(graph, wanted)
    return graph


def merged(first: Layout, second: Layout | None) -> Layout:
    """The first layout, with as many axes of the second as fit."""
    if second is None or first == second or (first.mesh, first.rank) != (second.mesh, second.rank):
        return first
    dims, used = list(first.dims), set(first.axes)
    for dim, axes in enumerate(second.dims):
        while _extends(axes, dims[dim]) and (axis := axes[len(dims[dim])]) not in used:
            dims[dim] += (axis,)
            used.add(axis)
    return Layout.of(first.mesh, dims)


def _extends(axes: Axes, prefix: Axes) -> bool:
    return len(axes) > len(prefix) and axes[: len(prefix)] == prefix


def _fitted(layout: Layout, value: Value) -> Layout:
    """The layout without its axes on dimensions of unknown size."""
    if layout.rank != value.rank:
        return Layout.replicated(layout.mesh, value.rank)
    if None not in value.sizes:
        return layout
    return Layout.of(
        layout.mesh, [() if n is None else a for n, a in zip(value.sizes, layout.dims)]
    )


def _adopt(value: Value, *sources: Value) -> None:
    """Gives a value the axes of those that flow into it across a region's boundary."""
    if value.is_resource:
        value.layout = sources[0].layout
    elif value.layout:
        layout = value.layout.whole()
        for source in sources:
            layout = merged(layout, source.layout)
        value.layout = _fitted(layout, value)


def _forward(graph: Graph) -> None:
    for node in graph.nodes:
        assert node.mesh is not None
        if node.regions:
            _forward_regions(node)
        elif node.op in ANNOTATIONS:
            layout = node.inputs[1].layout if node.op in LIKES else pinned_layout(node)
            if layout and node.op not in LIKES:
                layout.check_rank(node.output.shape, f"the operand of {node.origin}")
            node.output.layout = _fitted(layout or Layout.replicated(node.mesh, 0), node.output)
        elif node.outputs and node.inputs and (found := rule_for(node)):
            operands = tuple([Port.of(value, value.layout) for value in node.inputs])
            results = tuple([Port.of(value, None) for value in node.outputs])
            for value, layout in zip(node.outputs, follow(found[1], node.mesh, operands, results)):
                value.layout = layout


def _forward_regions(node: Node) -> None:
    for region in node.regions:
        for param, operand in zip(region.params, node.region_inputs):
            _adopt(param, operand)
    if node.op not in LOOPS:
        for region in node.regions:
            _forward(region)
        for output, *results in zip(node.outputs, *(region.results for region in node.regions)):
            _adopt(output, *results)
        return
    cond, body = node.regions
    carried: list[Layout | None] | None = None
    while carried != (carried := [param.layout for param in body.params]):  # Axes are only added.
        _forward(body)
        for param, result in zip(body.params, body.results):
            _adopt(param, param, result)
    for layout, param, output in zip(carried, cond.params, node.outputs):
        param.layout = output.layout = layout
    _forward(cond)


def _backward(graph: Graph, wanted: Sequence[Layout | None]) -> None:
    demands: dict[Value, list[Layout]] = collections.defaultdict(list)

    def demand(values: Sequence[Value], layouts: Sequence[Layout | None]) -> None:
        for value, layout in zip(values, layouts):
            if layout and value.layout and layout.mesh == value.layout.mesh:
                demands[value].append(layout)

    demand(graph.results, wanted)
    for node in reversed(graph.nodes):
        if node.op == "Const":
            continue
        for value in node.outputs if node.op not in ANNOTATIONS else ():
            if value in demands and not value.is_handle:
                value.layout = _fitted(merged(_agreed(demands[value]), value.layout), value)
        demand(node.region_inputs, _operand_layouts(node))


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
    operands = tuple([Port.of(value, value.layout) for value in node.inputs])
    results = tuple([Port.of(value, value.layout) for value in node.outputs])
    if (found := rule_for(node)) and (choice := choose(found[1], node.mesh, operands, results)):
        return choice.operands
    return [Layout.replicated(node.mesh, value.rank) for value in node.inputs]


def _agreed(layouts: Sequence[Layout]) -> Layout:
    """The axes that all the layouts have."""
    first, *others = dict.fromkeys(layouts)
    dims = list(first.dims)
    for other in others:
        for dim, axes in enumerate(other.dims if other.rank == first.rank else ()):
            while dims[dim] != axes[: len(dims[dim])]:
                dims[dim] = dims[dim][:-1]
    return Layout.of(first.mesh, dims) if others else first
