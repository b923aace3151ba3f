"""The one primitive that moves index ranges between devices, and puts them together there.

Reshards, slices, halos and copies between meshes differ only in the pieces of their routing. If
every device can take its pieces from its own blocks, the exchange becomes ordinary slices and
concatenations. Otherwise it is one node, which each back end lowers to transfers.
"""

from collections.abc import Sequence
from typing import Any

from tf_dtensor_rewrite.collectives.block import Block, cut, filled, strided_bounds, zero
from tf_dtensor_rewrite.collectives.routing import (
    Box,
    Piece,
    Routing,
    everything,
    shift,
)
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.graph.ops import EXCHANGE
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.layouts.sizes import static_shape


def exchange(
    b: Builder,
    blocks: Sequence[Block],
    pieces: Sequence[Piece],
    layout: Layout,
    shape: Shape,
    fill: Any = None,
) -> Block:
    """Builds a tensor of this layout and shape from pieces of others, and `fill` (default zero)."""
    sources = tuple((each.layout.with_pending(()), static_shape(each.shape)) for each in blocks)
    pieces = tuple(_forwards(p) for p in pieces if all(r is None or r for r in p.target))
    routing = Routing(sources, layout.with_pending(()), static_shape(shape), pieces, fill)
    if not routing.is_static:
        raise UnsupportedError(f"{b.origin} moves items along a dimension of unknown size.")
    values, local = [block.value for block in blocks], layout.local_shape(shape)
    if (local_pieces := _local_pieces(routing)) is not None:
        parts = [
            (cut(b, values[operand], {d: r for d, r in enumerate(source) if r is not None}), target)
            for operand, source, target in local_pieces
        ]
        return Block(assemble(b, parts, everything(local), values[0], fill), layout, shape)
    attrs = {"T": values[0].dtype, "N": len(values), "_routing": routing}
    node = b.add(EXCHANGE, values, attrs, [Value(values[0].dtype, local)])
    node.mesh = layout.mesh
    return Block(node.output, layout, shape)


def assemble(
    b: Builder, parts: Sequence[tuple[Value, Box]], box: Box, like: Value, fill: Any
) -> Value:
    """Puts values in their places within a box. Unknown sizes are those of `like`.

    It cuts the box along the first dimension where no part is in the way, assembles each side, and
    concatenates them. So parts at 0:2 and 5:8 of a box 0:8 become concat(first, fill, second).
    Only parts that overlap or interleave are written into the result one after the other.
    """
    for dim, extent in enumerate(box):
        if extent is not None and len(runs := _runs(parts, dim, extent)) > 1:
            boxes = [(inside, (*box[:dim], run, *box[dim + 1 :])) for run, inside in runs]
            return b.concat([assemble(b, *each, like, fill) for each in boxes], dim)
    if parts and parts[0][1] == box:
        (result, _), *parts = parts
    else:
        sizes = {dim: len(extent) for dim, extent in enumerate(box) if extent is not None}
        result = filled(b, like, sizes, zero(like.dtype) if fill is None else fill)
    for value, target in parts:  # They overlap, or leave gaps between their items.
        pairs = enumerate(zip(target, box))
        ranges = {d: shift(r, -extent.start) for d, (r, extent) in pairs if r is not None}
        bounds, masks = strided_bounds(ranges, len(box))
        result = b.TensorStridedSliceUpdate(result, *bounds, value, **masks)
    return result


def _runs(
    parts: Sequence[tuple[Value, Box]], dim: int, extent: range
) -> list[tuple[range, list[tuple[Value, Box]]]]:
    """Cuts an extent wherever no part is in the way. Returns each range with the parts in it."""
    runs: list[tuple[int, int, list[int]]] = []
    end = extent.start
    for index in sorted(range(len(parts)), key=lambda i: parts[i][1][dim].start):
        target = parts[index][1][dim]
        if target.start > end:
            runs.append((end, target.start, []))
        overlaps_last_run = target.start < end
        start, _, members = runs.pop() if overlaps_last_run else (target.start, 0, [])
        end = max(end, target[-1] + 1)
        runs.append((start, end, [*members, index]))
    if end < extent.stop:
        runs.append((end, extent.stop, []))
    return [(range(start, stop), [parts[i] for i in sorted(ids)]) for start, stop, ids in runs]


def _forwards(piece: Piece) -> Piece:
    """The same piece, with its target ranges running forwards."""
    pairs = zip(piece.source, piece.target)
    turned = [(s[::-1], t[::-1]) if t and t.step < 0 else (s, t) for s, t in pairs]
    return Piece(piece.operand, tuple(s for s, _ in turned), tuple(t for _, t in turned))


def _local_pieces(routing: Routing) -> list[Piece] | None:
    """The pieces in local indices, if every device does the same with its own blocks."""
    layout, shape = routing.layout, routing.shape
    if any(source != layout for source, _ in routing.sources):
        return None
    pieces, made = [], layout.local_shape(shape)
    for operand, sources, targets in routing.pieces:
        held = layout.local_shape(routing.sources[operand][1])
        taken, placed = list(sources), list(targets)
        for dim in (dim for dim, axes in enumerate(layout.dims) if axes and shape[dim] is not None):
            source, target = sources[dim], targets[dim]
            taken[dim] = range(source.start, held[dim], source.step)
            placed[dim] = range(target.start, made[dim], target.step)
            count = len(placed[dim])
            in_step = (count * source.step, count * target.step) == (held[dim], made[dim])
            to_the_end = target[-1] + target.step >= shape[dim]
            if not (in_step and to_the_end and count == len(taken[dim])):
                return None
        pieces.append(Piece(operand, tuple(taken), tuple(placed)))
    return pieces
