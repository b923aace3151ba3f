"""Checks slice specifications, and writes the static ones in one plain form.

    y = x[..., -6:][:, ::2]; z = y[0:99]      ->      y = z = x[:, 2:8:2]

Ellipses, negative and out-of-range bounds go, a slice of a slice becomes one, and a slice of
everything none. XLA's dynamic slices become ordinary ones if their starts are constants. How a
slice is then sharded is in `rules/slices.py`.
"""

import dataclasses

from tf_dtensor_rewrite.collectives.block import strided_bounds
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.selection import GRADIENT, SLICES, UPDATES, Selection, select


def slices(graph: Graph) -> Graph:
    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op in ("XlaDynamicSlice", "XlaDynamicUpdateSlice"):
            return _static_xla_slice(b, node)
        if node.op not in {*SLICES, *UPDATES, GRADIENT}:
            return None
        taken = _checked(node)
        if node.op not in SLICES or taken is None or taken.late:
            return None
        x = node.inputs[0]
        inner = x.node and x.node.op in SLICES and not x.node.controls and _checked(x.node)
        if x.node and inner and not (inner.late or inner.added or inner.dropped):
            x, taken = x.node.inputs[0], _composed(inner, taken)
        elif node.op == "Slice" and taken.cuts:
            return None
        return [_emit(b, x, taken)]

    return rewrite_nodes(graph, visit)


def _checked(node: Node) -> Selection | None:
    try:
        return select(node.op, node.inputs, node.attrs)
    except ValueError as error:
        raise ValueError(f"The slice in {node.origin} is not valid: {error}.") from None


def _static_xla_slice(b: Builder, node: Node) -> list[Value] | None:
    x, is_update = node.inputs[0], node.op == "XlaDynamicUpdateSlice"
    part, starts = node.inputs[1:] if is_update else (node.output, node.inputs[1])
    if starts.const is None or not (x.is_static and part.is_static and x.rank == starts.size):
        return None
    cuts = {}
    for dim, (start, size, count) in enumerate(zip(starts.tolist(), x.sizes, part.sizes)):
        if count > size:
            return None
        start = min(max(start, 0), size - count)  # XLA moves a slice until it fits.
        cuts[dim] = range(start, start + count)
    bounds, masks = strided_bounds(cuts, x.rank)
    if is_update:
        return [b.TensorStridedSliceUpdate(x, *bounds, part, **masks)]
    return [b.StridedSlice(x, *bounds, **masks)]


def _composed(inner: Selection, outer: Selection) -> Selection:
    """The slice of a slice that keeps its tensor's rank."""
    cuts = dict(inner.cuts)
    for dim, indices in outer.cuts.items():
        if dim in cuts and indices:
            first, step = cuts[dim][indices.start], cuts[dim].step * indices.step
            step = step if len(indices) > 1 else 1
            indices = range(first, first + len(indices) * step, step)
        cuts[dim] = indices
    return dataclasses.replace(outer, shape=inner.shape, cuts=cuts)


def _emit(b: Builder, x: Value, taken: Selection) -> Value:
    if not taken.cuts and not taken.added:
        return x
    places = {dim: place for place, dim in enumerate(taken.order)}
    cuts = {places[dim]: indices for dim, indices in taken.cuts.items()}
    bounds, masks = strided_bounds(cuts, len(taken.order))
    masks["shrink_axis_mask"] = sum(1 << places[dim] for dim in taken.dropped)
    masks["new_axis_mask"] = sum(1 << i for i, dim in enumerate(taken.order) if dim is None)
    return b.StridedSlice(x, *bounds, **masks)
