"""Refuses a layout that does not fit its tensor. It changes nothing.

    Relayout(x: float32[8, 4], layout=[data])      ->      LayoutError: rank 1, but x has rank 2

What is not known, be it a rank or a size, passes.
"""

from collections.abc import Iterator

from tf_dtensor_rewrite.config import Uneven
from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.shapes import merge_shapes, shape_of
from tf_dtensor_rewrite.layouts import Layout, Shape


def verify_layouts(graph: Graph, uneven: Uneven = "pad") -> Graph:
    """Checks ranks and the types of annotations, and with `uneven="error"` that blocks are even."""
    for layout, shape, owner in _laid_out(graph):
        # Naming an op means finding its source line, which is slow, so only failures do it.
        if shape is not None and len(shape) != layout.rank:
            layout.check_rank(shape, _describe(owner))
        if uneven == "error":
            _check_even(layout, shape or (), owner)
    for node in graph.walk():
        if node.op in ANNOTATIONS:
            _check_type_is_kept(node)
    return graph


def global_shape(value: Value) -> Shape | None:
    """The shape of the whole tensor that a block is part of, if its op records that."""
    shapes = value.node.attrs.get("_global_shape", ()) if value.node else ()
    shapes = shapes if isinstance(shapes, tuple) else (shapes,)
    return shape_of(shapes[value.index]) if value.index < len(shapes) else None


def _laid_out(graph: Graph) -> Iterator[tuple[Layout, Shape | None, Value]]:
    """Each layout, with the shape that it must fit. That of a handle is its variable's."""
    yield from ((value.layout, value.shape, value) for value in graph.params if value.layout)
    for node in graph.nodes:
        for value in node.outputs:
            if value.layout:
                yield value.layout, global_shape(value) or value.shape, value
        if node.op in ANNOTATIONS and "layout" in node.attrs:
            shape = node.inputs[0].shape
            yield node.attrs["layout"], node.output.shape if shape is None else shape, node.output
        for region in node.regions:
            yield from _laid_out(region)


def _describe(value: Value) -> str:
    kind = "variable" if value.is_resource else "value"
    return f"the {kind} of {value.node.origin}" if value.node else f"the {kind} {value.name!r}"


def _check_even(layout: Layout, shape: Shape, owner: Value) -> None:
    for dim, (size, count) in enumerate(zip(shape, layout.counts)):
        if size is not None and size % count:
            raise LayoutError(
                f"In {_describe(owner)}, dimension {dim} has size {size}, which its {count} shards "
                f"(over {'+'.join(layout.dims[dim])}) do not divide evenly. Change the size or the "
                'layout, or use Config(uneven="pad").'
            )


def _check_type_is_kept(node: Node) -> None:
    given, made = node.inputs[0], node.output
    agree = merge_shapes(given.shape, made.shape) == merge_shapes(made.shape, given.shape)
    if given.dtype != made.dtype or not agree:
        raise LayoutError(
            f"{node.origin} takes a {given.dtype.name} tensor of shape {given.shape} and gives a "
            f"{made.dtype.name} one of shape {made.shape}. A layout annotation must keep the type "
            "of its input: cast or reshape in an op of its own."
        )
