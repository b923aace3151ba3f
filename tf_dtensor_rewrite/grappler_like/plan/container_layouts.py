"""Gives layouts to what tensor lists and optionals hold.

A container cannot be resharded. So all that are connected, through ops, loops and branches, form a
family, and every tensor of one type that enters or leaves the family does so in one layout. There
may be several types: the branches of an If save unrelated tensors for its gradient in one output.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import whole_shape
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.components import container_families
from tf_dtensor_rewrite.graph.containers import access_of, element_of, is_container_op
from tf_dtensor_rewrite.graph.shapes import are_compatible, common_shape
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import fitted, merged
from tf_dtensor_rewrite.layouts import Layout

ELEMENTS, ELEMENT_SHAPE = "_elements", "_element_shape"
"""Attributes of an op on sharded elements: their layout, and their whole shape."""


@dataclasses.dataclass
class _Family:
    containers: list[Value]
    nodes: list[Node] = dataclasses.field(default_factory=list)


class ContainerLayouts:
    """The layouts of a graph's elements, as propagation finds them."""

    def __init__(self, graph: Graph) -> None:
        self._elements: dict[Node, Value] = {}  # Ops on one type of element share a value.
        self._families = []
        boundary = {*graph.params, *graph.results}
        for family in _families(graph):
            is_closed = boundary.isdisjoint(family.containers)
            if is_closed and family.nodes and all(map(_is_understood, family.nodes)):
                self._families.append(family)
                self._sort_elements(family.nodes)

    def _sort_elements(self, nodes: Sequence[Node]) -> None:
        """Puts the ops on one mesh, and groups those whose elements could be the same tensors."""
        filling = [node for node in nodes if access_of(node.op).put is not None]
        mesh = (filling or nodes)[-1].mesh
        groups: list[list[tuple[Node, Value]]] = []
        for node in nodes:
            node.mesh = mesh
            if (element := element_of(node)) is not None:
                alike = [g for g in groups if any(_may_be_same(element, e) for _, e in g)]
                groups = [group for group in groups if all(group is not g for g in alike)]
                groups.append([*(pair for group in alike for pair in group), (node, element)])
        for group in groups:
            tensors = [element for node, element in group if access_of(node.op).moves_tensor]
            if mesh is None or not tensors:
                continue
            shared = dataclasses.replace(tensors[0])
            for element in tensors:
                shared.shape = common_shape(shared.shape, element.shape)
                shared.symbolic = common_shape(shared.symbolic, element.symbolic)
            shared.layout = Layout.replicated(mesh, shared.rank)
            self._elements.update((node, shared) for node, _ in group)
        if len(groups) == 1 and all(n.attrs.get("element_dtype") != tf.variant for n in nodes):
            asking = [node for node in nodes if node.op == "TensorListElementShape"]
            if known := self._elements.get(groups[0][0][0]):
                self._elements.update(dict.fromkeys(asking, known))

    def forward(self, node: Node) -> None:
        """Passes axes from a tensor that enters a container, or to one that leaves it."""
        if (element := self._elements.get(node)) is None or element.layout is None:
            return
        access = access_of(node.op)
        if access.put is not None and (layout := node.inputs[access.put].layout):
            offer = Layout.of(layout.mesh, layout.dims[access.stacked :])
            element.layout = merged(element.layout, fitted(offer, element))
        if access.get is not None:
            output = node.outputs[access.get]
            output.layout = _tensor_layout(element.layout, access.stacked, output)

    def settle(self) -> None:
        """Writes the final layouts into the graph."""
        for family in self._families:
            mesh = family.nodes[0].mesh
            assert mesh is not None
            axes: dict[str, None] = {}
            for node in family.nodes:
                element = self._elements.get(node)
                for value in node.outputs:
                    value.layout = Layout.replicated(mesh, value.rank)
                if element and element.layout and element.layout.axes:
                    shape = whole_shape(element, element.layout)
                    shape = shape if element.symbolic else tf.TensorShape(shape)
                    node.attrs = node.attrs | {ELEMENTS: element.layout, ELEMENT_SHAPE: shape}
                    axes |= dict.fromkeys(element.layout.axes)
                    if access_of(node.op).get is not None:
                        self.forward(node)
            for container in family.containers:  # There is one for each block.
                container.layout = Layout.of(mesh, [tuple(axes)] if axes else [])


def elements_layout(node: Node) -> Layout | None:
    """The layout of the elements that an op handles, if they are sharded."""
    layout = node.attrs.get(ELEMENTS)
    return Layout.from_string(layout) if isinstance(layout, str) else layout


def operand_layouts(node: Node) -> list[Layout]:
    """The layouts in which an op on a container needs its operands."""
    assert node.mesh is not None
    layouts = [Layout.replicated(node.mesh, value.rank) for value in node.inputs]
    access = access_of(node.op)
    if access.put is not None and (elements := elements_layout(node)):
        layouts[access.put] = _tensor_layout(elements, access.stacked, node.inputs[access.put])
    return layouts


def _tensor_layout(elements: Layout, stacked: bool, tensor: Value) -> Layout:
    return fitted(Layout.of(elements.mesh, [()] * stacked + list(elements.dims)), tensor)


def _may_be_same(first: Value, second: Value) -> bool:
    return first.dtype == second.dtype and are_compatible(first.shape, second.shape)


def _is_understood(node: Node) -> bool:
    """Whether every container that the op touches is a scalar, with one tensor an element."""
    if not is_container_op(node.op, node.inputs):
        return False
    access = access_of(node.op)
    if node.op.startswith("Optional") and max(len(node.inputs), len(node.outputs)) > 1:
        return False
    return not (access.stacked and node.attrs.get("element_dtype") == tf.variant)


def _families(graph: Graph) -> list[_Family]:
    """The connected containers. They lose their shapes, which only inference had a use for."""
    families = [_Family(containers) for containers in container_families(graph)]
    owners = {container: family for family in families for container in family.containers}
    for container in owners:
        container.shape = container.content = container.partial = None
        container.layout = container.layout and Layout.replicated(container.layout.mesh, 0)
    for node in graph.walk() if owners else ():
        for channel in () if node.regions else node.channels():
            if family := next(filter(None, map(owners.get, channel)), None):
                family.nodes.append(node)
    return families
