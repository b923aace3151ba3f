"""Settles what flags leave open: where other variables go, and where values change mesh.

Without the model's code nobody can write a copy_to_mesh, so where flags put the operands of an op
on different meshes, the op runs where its weights are and the rest is copied there.
"""

from collections.abc import Sequence

from tf_dtensor_rewrite.cli.matching import pinning_advice
from tf_dtensor_rewrite.cli.model import Source
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, pinned_layout
from tf_dtensor_rewrite.grappler_like.plan.assign_meshes import assign_meshes
from tf_dtensor_rewrite.layouts import Layout, Mesh


def adopt_annotations(graph: Graph, sources: Sequence[Source]) -> None:
    """Stores a variable in the layout that an annotation gives its value."""
    owners = dict(zip(graph.params, sources))
    for node in graph.nodes:
        read = node.inputs[0].node if node.op in ANNOTATIONS else None
        if read and read.op == "ReadVariableOp" and (source := owners.get(read.inputs[0])):
            layout = pinned_layout(node)
            if _is_unplaced(source) and layout and layout.rank == source.value.rank:
                source.value.layout = layout


def replicate_variables(graph: Graph, sources: Sequence[Source], default: Mesh) -> None:
    """Replicates each variable that has no layout on the mesh of the first op that uses it."""
    placed = assign_meshes(graph.copy(), default)
    users = placed.users()
    for param, source in zip(placed.params, sources):
        if _is_unplaced(source) and users[param]:
            source.value.layout = Layout.replicated(users[param][0].mesh or default, param.rank)


def _is_unplaced(source: Source) -> bool:
    return source.kind == "variable" and not source.layout and source.value.is_static


def copy_between_meshes(graph: Graph, sources: Sequence[Source]) -> Graph:
    """Adds the copies that a graph needs whose parameters lie on several meshes."""
    meshes = {param: param.layout.mesh for param in graph.params if param.layout}
    from_inputs = {param for param, source in zip(graph.params, sources) if source.kind == "input"}
    copies: dict[tuple[Value, Mesh], Value] = {}

    def on(b: Builder, value: Value, mesh: Mesh) -> Value:
        if meshes.get(value, mesh) == mesh or value.is_handle:
            return value
        if not value.is_static:
            raise MeshError(
                f"{b.origin} needs a value of unknown shape from another mesh. Keep to one mesh, "
                f"or {pinning_advice(sources)}."
            )
        if (value, mesh) not in copies:
            attrs = {"T": value.dtype, "layout": Layout.replicated(mesh, value.rank)}
            copies[value, mesh] = b.add("Relayout", [value], attrs, [value.like()]).output
        return copies[value, mesh]

    def visit(b: Builder, node: Node) -> None:
        placed = [value for value in node.inputs if value in meshes]
        if not from_inputs.isdisjoint(node.inputs):
            from_inputs.update(node.outputs)
        if node.op in ANNOTATIONS and (layout := pinned_layout(node)):
            mesh = layout.mesh
        elif placed:  # A variable cannot be copied, and a weight should not be.
            mesh = meshes[
                min(placed, key=lambda value: (not value.is_handle, value in from_inputs))
            ]
        else:
            return
        node.inputs = [on(b, value, mesh) for value in node.inputs]
        meshes.update(dict.fromkeys(node.outputs, mesh))

    return rewrite_nodes(graph, visit, regions=False)
