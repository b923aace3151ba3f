"""Puts every op on a mesh, and refuses a large value that crosses meshes without a copy.

An op runs where its operands lie. What depends on no sharded value (a constant, a plain argument,
a plain variable) is free: it goes to the mesh of its first user, and any other mesh may read it.

A small value, such as a norm or a loss scale, goes wherever it is needed:

    n = Sum(Square(g)) on A;  m = Sum(Square(h)) on B
    total = AddV2(n, m)       on A, with its first operand
    Mul(h, total)             on B, with its large operand
    Fill([64, 64], total)     free, since it is large only from here on

A front end that places the layers of a model by itself copies their inputs under the name scope
HANDOVER. Then any value may cross: an op whose operands lie apart runs on the mesh that was last
handed over to, or in the backward pass, handed back to.
"""

import itertools
import re
from collections.abc import Iterable

from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES, pinned_layout
from tf_dtensor_rewrite.graph.components import container_families
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.grappler_like.simplify.variation import infer_variation
from tf_dtensor_rewrite.layouts import Layout, Mesh

_Meshes = dict[Value, Mesh]

SMALL = 8
"""A value of at most this many items crosses from one mesh to another without `copy_to_mesh`."""

HANDOVER = "handover"


def assign_meshes(graph: Graph, default: Mesh | None = None) -> Graph:
    """Sets each node's mesh, and gives each value that has no layout the replicated one."""
    infer_variation(graph)
    bound = {value: value.layout.mesh for value in graph.params if value.layout}
    preferred = _bind(graph, bound)
    if (default := default or next(iter(bound.values()), None)) is None:
        raise MeshError(
            "The function has no mesh: none of its arguments or variables is sharded. Pass a "
            "sharded value, or name one with dr.function(..., mesh=mesh). In a GraphDef, give an "
            "op a layout or a `_mesh` attribute."
        )
    b = Builder(graph.nodes)  # Every result needs an op, or a layout, to put it on a mesh.
    graph.results = [v if v.node or v.layout else b.Identity(v) for v in graph.results]
    if len({default, *bound.values()}) > 1:
        bound = _variant_meshes(graph, bound, default) | bound
    _settle(graph, bound, default, preferred)
    return graph


def _bind(graph: Graph, bound: _Meshes) -> _Meshes:
    """Follows the meshes of sharded values forwards.

    Returns the meshes for the free values that follow from small ones, in case no user wants any.
    """
    preferred: _Meshes = {}
    handed: set[Value] = set()
    current: Mesh | None = None
    for node in graph.nodes:
        if node.regions:
            _bind_regions(node, bound)
            continue
        meshes = [bound.get(value) for value in node.inputs]
        if node.op == "IdentityN":  # Its ports have nothing to do with one another.
            bound.update((value, mesh) for value, mesh in zip(node.outputs, meshes) if mesh)
            continue
        # A GraphDef may say where an op runs, in its `_mesh` or its `_layout`.
        stated = [node.mesh, *(value.layout.mesh for value in node.outputs if value.layout)]
        if node.op in LIKES:  # What is like a free value is free, as a plain variable's gradient.
            meshes = [meshes[1] or next(filter(None, stated), None)]
        elif node.op in ANNOTATIONS and (layout := pinned_layout(node)):
            meshes = [*meshes, layout.mesh] if node.attrs.get("_same_mesh") else [layout.mesh]
        elif any(anchors := _anchors(node, bound, current) + stated):
            meshes = anchors
        elif all(map(_is_small, node.outputs)) and any(meshes):
            meshes = [next(filter(None, meshes))]
        elif near := next(filter(None, [*meshes, *map(preferred.get, node.inputs)]), None):
            preferred.update(dict.fromkeys(node.outputs, near))
            continue
        node.mesh = _common(node, meshes)
        if node.mesh:
            bound.update(dict.fromkeys(node.outputs, node.mesh))
        if is_handover(node):
            handed.add(node.inputs[0])
        if is_handover(node) or (node.op in LIKES and node.inputs[1] in handed):
            current = node.mesh
    return preferred


def is_handover(node: Node) -> bool:
    return node.op == "Relayout" and HANDOVER in re.split(r"(?:_\d+)?/", node.origin.name)


def _anchors(node: Node, bound: _Meshes, current: Mesh | None) -> list[Mesh | None]:
    """The meshes of the operands that cannot come to the op."""
    large = [bound.get(value) for value in node.inputs if not _is_small(value)]
    if current is None or not any(large):
        return large
    handles = [bound.get(value) for value in node.inputs if value.is_handle]
    return handles if any(handles) else [current if current in large else next(filter(None, large))]


def _is_small(value: Value) -> bool:
    is_whole = not value.is_handle and not value.variation
    return is_whole and value.is_static and value.size <= SMALL


def _bind_regions(node: Node, bound: _Meshes) -> None:
    is_loop = node.op in LOOPS
    carried = [bound.get(value) for value in node.region_inputs]
    while True:
        for region in node.regions:
            bound.update((param, mesh) for param, mesh in zip(region.params, carried) if mesh)
            _bind(region, bound)
        ends = [[bound.get(value) for value in region.results] for region in node.regions]
        meshes = [
            _common(node, list(each)) for each in zip(*([carried, ends[1]] if is_loop else ends))
        ]
        if not is_loop or meshes == carried:
            break
        carried = meshes
    bound.update((output, mesh) for output, mesh in zip(node.outputs, meshes) if mesh)


def _common(node: Node, meshes: list[Mesh | None]) -> Mesh | None:
    first, *others = [*dict.fromkeys(filter(None, meshes))] or [None]  # type: ignore[list-item]
    if others:
        raise MeshError(
            f"{node.origin} joins values on different meshes: {first} and {others[0]}. Move one "
            "of them with dr.copy_to_mesh(value, layout) first."
        )
    return first


def _variant_meshes(graph: Graph, bound: _Meshes, default: Mesh) -> _Meshes:
    """A mesh for each tensor list or optional. It cannot be sent, so its versions share one."""
    meshes: _Meshes = {}
    for family in container_families(graph):
        meshes |= dict.fromkeys(family, next(filter(None, map(bound.get, family)), default))
    return meshes


def _settle(graph: Graph, meshes: _Meshes, default: Mesh, wanted: _Meshes) -> None:
    """Places what is free where it is wanted, from the last op backwards."""

    def place(value: Value, mesh: Mesh) -> Mesh:
        mesh = meshes.get(value, mesh)
        # A variable has its own layout, or lies outside every mesh.
        if not value.is_resource and not (value.layout and value.layout.mesh == mesh):
            value.layout = Layout.replicated(mesh, value.rank)
        return mesh

    for node in reversed(graph.nodes):
        if node.mesh is None:
            values = (*node.outputs, *node.inputs)
            fixed = (*node.outputs, *(v for v in node.inputs if node.regions or not _is_small(v)))
            nearby = itertools.chain(map(meshes.get, fixed), map(wanted.get, values))
            node.mesh = next(filter(None, nearby), default)
        made = [place(value, node.mesh) for value in node.outputs]
        taken: Iterable[Mesh] = itertools.repeat(node.mesh)
        for region in node.regions:
            taken = [place(value, node.mesh) for value in region.params]
            is_cond = node.op in LOOPS and region is node.regions[0]
            _settle(region, meshes, node.mesh, {} if is_cond else dict(zip(region.results, made)))
        wanted.update(zip(node.region_inputs, taken))
