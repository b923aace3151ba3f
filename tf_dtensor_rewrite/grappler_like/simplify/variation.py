"""Finds the axes along which each value inside `per_device` may differ between devices.

    a = enter(x, [data, model])          data, model
    b = MatMul(a, w)                     data, model: those of its operands together
    c = all_reduce(b, model)             data
    d = all_reduce(c, data)              none, so this is an ordinary value again

The answer errs on the side of differing. A loop's carries are gone through until they settle.
"""

import itertools
from collections.abc import Iterable

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.components import container_families
from tf_dtensor_rewrite.graph.inference import ITEM_FOR_ITEM
from tf_dtensor_rewrite.graph.ir import LOOPS, Variation
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.per_device import Marker, has_markers, predicate_of
from tf_dtensor_rewrite.layouts import Mesh


def infer_variation(graph: Graph) -> Graph:
    """Sets `Value.variation`."""
    values = _values(graph)
    for value in values:
        value.variation = None
    if has_markers(graph):
        families, changed = container_families(graph), True
        while changed:  # This ends, since a value only ever gains axes.
            before = [value.variation for value in values]
            for node in graph.walk():
                _visit(node)
            for family in families:  # The versions of a tensor list lie alike.
                _add(family, _of(family))
            changed = before != [value.variation for value in values]
    return graph


def _values(graph: Graph) -> list[Value]:
    params = (param for node in graph.walk() for region in node.regions for param in region.params)
    return [*graph.params, *params, *(value for node in graph.walk() for value in node.outputs)]


def _visit(node: Node) -> None:
    if node.regions:
        _visit_control_flow(node)
    elif marker := Marker.of(node):
        _add(node.outputs, _of_marker(marker, _of(node.inputs)))
    elif given := _of(node.inputs):
        may_do_anything = effect(node) == Effect.WORLD and ITEM_FOR_ITEM not in node.attrs
        _add(node.outputs, _along(given.mesh, given.mesh.axes) if may_do_anything else given)


def _of_marker(marker: Marker, given: Variation | None) -> Variation | None:
    axes = set(given.axes if given else ())
    if marker.kind == "leave":
        return None
    if marker.kind == "enter":
        return _along(marker.mesh, sum(marker.dims, ()))
    if marker.kind in ("all_reduce", "all_gather"):
        return _along(marker.mesh, axes.difference(marker.axes))
    return _along(marker.mesh, axes.union(marker.axes))


def _visit_control_flow(node: Node) -> None:
    """Where devices take different paths, all that is made on the way differs too."""
    if path := predicate_of(node).variation:
        _add(itertools.chain(node.outputs, *map(_values, node.regions)), path)
    if node.op in LOOPS:
        cond, body = node.regions
        for *carry, start, end in zip(
            cond.params, body.params, node.outputs, node.inputs, body.results
        ):
            _add(carry, _of([start, end]))
        return
    for region in node.regions:
        for value, source in zip(region.params + node.outputs, node.region_inputs + region.results):
            _add([value], source.variation)


def _along(mesh: Mesh, axes: Iterable[str]) -> Variation | None:
    given = set(axes)
    kept = tuple(axis for axis, size in mesh.axes.items() if axis in given and size > 1)
    return Variation(mesh, kept) if kept else None


def _of(values: Iterable[Value]) -> Variation | None:
    return _union([value.variation for value in values])


def _union(variations: Iterable[Variation | None]) -> Variation | None:
    found = list(filter(None, variations))
    return _along(found[0].mesh, (axis for each in found for axis in each.axes)) if found else None


def _add(values: Iterable[Value], variation: Variation | None) -> None:
    for value in values if variation else ():
        if value.const is None and not value.is_resource:
            value.variation = _union([value.variation, variation])
