"""Ops that move runs of items along some dimensions: concat, split, pad, roll, reverse and tile.

Each says which ranges go where. If one of those dimensions is sharded that becomes an exchange;
otherwise TensorFlow's kernel runs on the blocks.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_dtensor_rewrite.collectives import planner
from tf_dtensor_rewrite.collectives.block import Block, positions
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.collectives.routing import Piece, everything
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Outputs, Rule, rule
from tf_dtensor_rewrite.rules.site import Site

Moves = Mapping[int, Sequence[tuple[range, range]]]
"""For some dimensions, pairs of a range in the operand and the one in the result that it fills."""


def pieces(shape: Shape, moves: Moves, operand: int = 0) -> list[Piece]:
    """Every combination of the moves, with the other dimensions taken whole."""
    along = [moves.get(dim, [(whole, whole)]) for dim, whole in enumerate(everything(shape))]
    return [Piece(operand, *zip(*pairs)) for pairs in itertools.product(*along)]


def join(site: Site, blocks: Sequence[Block], dim: int) -> Value:
    """The site's result, as the concatenation of some tensors."""
    parts, start = [], 0
    for index, (_, _, shape) in enumerate(blocks):
        parts += pieces(shape, {dim: [_shifted(shape[dim], start)]}, index)
        start += shape[dim]
    return exchange(site.b, blocks, parts, site.layouts[0], site.node.output.sizes).value


def part(site: Site, block: Block, dim: int, sizes: Iterable[int]) -> list[Value]:
    """Consecutive parts of a tensor, each in the tensor's layout."""
    parts, start = [], 0
    for size in sizes:
        moves = {dim: [_shifted(size, start)[::-1]]}
        shape = (*block.shape[:dim], size, *block.shape[dim + 1 :])
        parts.append(exchange(site.b, [block], pieces(shape, moves), block.layout, shape).value)
        start += size
    return parts


def _shifted(size: int, start: int) -> tuple[range, range]:
    return range(size), range(start, start + size)


def _movement(
    node: Node,
    data: Sequence[int],
    dims: Iterable[int],
    move: Callable[[Site], Outputs] | None,
    **fields: Any,
) -> Rule:
    """The rule of an op that moves its `data` operands along `dims`.

    Those stay whole if there is no `move`, or if a size that it needs is unknown.
    """
    shapes = [node.inputs[index].sizes for index in data] + [v.sizes for v in node.outputs]
    term, dims = letters(len(shapes[0])), list(dims)
    moved = "".join(LETTERS[dim] for dim in dims)
    unknown = [d for d, sizes in enumerate(zip(*shapes)) if None in sizes]
    is_plannable = all(d not in dims and {s[d] for s in shapes} == {None} for d in unknown)

    def lower(site: Site) -> Outputs:
        return move(site) if move and any(f in site.axes for f in moved) else site.apply()

    operands = ",".join(term if index in data else "*" for index in range(len(node.inputs)))
    mapping = f"{operands}->{','.join([term] * len(node.outputs))}"
    return Rule(mapping, whole="" if move and is_plannable else moved, lower=lower, **fields)


def _moved(site: Site, moves: Moves, fill: Any = None) -> Value:
    block, shape = site.blocks[0], site.node.output.sizes
    return exchange(site.b, [block], pieces(block.shape, moves), site.layouts[0], shape, fill).value


def _dims(axes: Value, rank: int) -> list[int] | None:
    """The dimensions that a constant names, if they all exist."""
    found = None if axes.const is None else axes.const.ravel().tolist()
    if found is None or any(not -rank <= axis < rank for axis in found):
        return None
    return [axis % rank for axis in found]


@rule("Concat ConcatV2")
def concat(node: Node) -> Rule | None:
    data = list(range(len(node.inputs)))
    axis = node.inputs[data.pop(0 if node.op == "Concat" else -1)]
    rank = node.output.rank
    if not (dims := _dims(axis, rank)) or any(node.inputs[i].rank != rank for i in data):
        return None

    def move(site: Site) -> Value:
        return join(site, [site.blocks[index] for index in data], dims[0])

    return _movement(node, data, dims, move, linear=tuple(data))


@rule("Split SplitV")
def split(node: Node) -> Rule | None:
    index, axis = (1, 0) if node.op == "Split" else (0, 2)
    if not (dims := _dims(node.inputs[axis], node.inputs[index].rank)):
        return None

    def move(site: Site) -> list[Value]:
        return part(site, site.blocks[index], dims[0], [v.sizes[dims[0]] for v in node.outputs])

    return _movement(node, [index], dims, move)


@rule("ReverseV2 Reverse")
def reverse(node: Node) -> Rule | None:
    x, axes = node.inputs
    dims = _dims(axes, x.rank) if node.op == "ReverseV2" else _marked(axes, x.rank)
    if dims is None or len(set(dims)) < len(dims):
        return None

    def move(site: Site) -> Value:
        return _moved(site, {d: [(range(x.sizes[d])[::-1], range(x.sizes[d]))] for d in dims})

    return _movement(node, [0], dims, move, linear=(0,))


def _marked(flags: Value, rank: int) -> list[int] | None:
    is_usable = flags.const is not None and flags.shape == (rank,)
    return np.flatnonzero(flags.tolist()).tolist() if is_usable else None


@rule("Roll")
def roll(node: Node) -> Rule | None:
    x, shift, axes = node.inputs
    if (dims := _dims(axes, x.rank)) is None or shift.shape != axes.shape:
        return None

    def move(site: Site) -> Value:
        moves = {}
        for dim in dims:
            size = x.sizes[dim]
            total = sum(n for n, d in zip(np.ravel(shift.tolist()).tolist(), dims) if d == dim)
            wrapped = total % size if size else 0
            rest = size - wrapped
            moves[dim] = [_shifted(rest, wrapped), _shifted(wrapped, rest)[::-1]]
        return _moved(site, moves)

    return _movement(node, [0], dims, None if shift.const is None else move, linear=(0,))


def _paddings(node: Node) -> dict[int, tuple[int, int]] | None:
    """The items before and after each dimension that is padded."""
    if (table := node.inputs[1].const) is None or (table < 0).any():
        return None
    return {dim: (row[0], row[1]) for dim, row in enumerate(table.tolist()) if any(row)}


@rule("Pad PadV2")
def pad(node: Node) -> Rule:
    shape = node.inputs[0].sizes
    if (paddings := _paddings(node)) is None:
        # At run time, a dimension that keeps its size can only have been left alone.
        sizes = enumerate(zip(shape, node.output.sizes))
        return _movement(node, [0], [d for d, (a, b) in sizes if a is None or a != b], None)

    def move(site: Site) -> Value:
        b, moves = site.b, {d: [_shifted(shape[d], before)] for d, (before, _) in paddings.items()}
        if node.op == "Pad" or node.inputs[2].const is not None:
            return _moved(site, moves, node.inputs[2].tolist() if node.op == "PadV2" else None)
        padded = _moved(site, moves)
        for dim, ((_, inside),) in moves.items():
            at = positions(b, site.layouts[0], node.output.sizes, dim)
            is_inside = b.LogicalAnd(b.GreaterEqual(at, inside.start), b.Less(at, inside.stop))
            padded = b.SelectV2(is_inside, padded, site.inputs[2])
        return padded

    return _movement(node, [0], paddings, move)


@rule("MirrorPad MirrorPadGrad")
def mirror_pad(node: Node) -> Rule | None:
    shape = (node.inputs[0] if node.op == "MirrorPad" else node.output).sizes
    skipped = int(node.attrs["mode"] == "REFLECT")
    paddings = _paddings(node)
    if paddings is None or any(max(paddings[d]) > (shape[d] or np.inf) - skipped for d in paddings):
        return None

    def mirrored(dim: int) -> list[tuple[range, range]]:
        (before, after), size = paddings[dim], shape[dim]
        end = before + size
        return [
            _shifted(size, before),
            (range(skipped, skipped + before)[::-1], range(before)),
            (range(size - skipped - after, size - skipped)[::-1], range(end, end + after)),
        ]

    def move(site: Site) -> Value:
        if node.op == "MirrorPad":
            return _moved(site, {dim: mirrored(dim) for dim in paddings})
        b, block = site.b, site.blocks[0]
        for dim in paddings:  # Folds the margins back in, one dimension at a time.
            folded = (*block.shape[:dim], shape[dim], *block.shape[dim + 1 :])
            terms = [
                exchange(b, [block], pieces(folded, {dim: [pair[::-1]]}), block.layout, folded)
                for pair in mirrored(dim)
                if pair[0]
            ]
            block = Block(b.AddN([term.value for term in terms]), block.layout, folded)
        return block.value

    return _movement(node, [0], paddings, move if all(shape[d] for d in paddings) else None)


@rule("Tile")
def tile(node: Node) -> Rule:
    """Tiling a dimension of size 1 is a broadcast, and each device makes only its own part."""
    shape, tiled = node.inputs[0].sizes, node.output.sizes
    times = node.inputs[1].tolist() or node.inputs[1].partial or [None] * len(shape)
    spread = [dim for dim, n in enumerate(times) if n != 1 and shape[dim] == 1]

    def lower(site: Site) -> Value:
        b, block, layout = site.b, site.blocks[0], site.layouts[0]
        for dim, n in enumerate(times):
            if n is not None and n != 1 and block.layout.dims[dim]:
                block = _repeated(site, block, dim, n)
        local, given = layout.local_shape(tiled), site.inputs[1]
        rest = list(b.Unpack(given, num=len(shape)))
        for dim in (dim for dim, axes in enumerate(layout.dims) if axes):
            rest[dim] = local[dim] if dim in spread else 1
        return b.Tile(block.value, b.Pack(rest, T=given.dtype))

    return Rule(f"{letters(len(shape), spread, '_')}->{letters(len(shape))}", lower=lower)


def _repeated(site: Site, block: Block, dim: int, times: int) -> Block:
    """Copies of a tensor, side by side along a sharded dimension."""
    b, (_, layout, shape) = site.b, block
    size = shape[dim]
    longer = (*shape[:dim], size * times, *shape[dim + 1 :])
    if times <= layout.counts[dim] or not size:
        moves = {dim: [_shifted(size, copy * size) for copy in range(times if size else 0)]}
        return exchange(b, [block], pieces(shape, moves), layout, longer)
    # Every device needs every item, and should receive it only once.
    whole = planner.reshard(b, block, layout.with_dim(dim, ())).value
    wanted = b.FloorMod(b.Reshape(positions(b, layout, longer, dim), [-1]), size)
    return Block(b.GatherV2(whole, wanted, dim), layout, longer)


@rule("XlaDynamicSlice")
def dynamic_slice(node: Node) -> Rule:
    """XLA clamps the start, so whatever it is, a dimension that keeps its size is taken whole."""
    sizes = zip(node.inputs[0].sizes, node.output.sizes)
    term = letters(node.output.rank, [dim for dim, (a, b) in enumerate(sizes) if a != b], "_")
    return Rule(f"{term}->{term}", shape_operand=2)


@rule("XlaDynamicUpdateSlice")
def dynamic_update(node: Node) -> Rule:
    """Along a dimension that the update does not fill, each device keeps its own part of it."""
    shape, given = node.inputs[0].sizes, node.inputs[1].sizes
    partial = [dim for dim, (size, n) in enumerate(zip(shape, given)) if n != size]

    def lower(site: Site) -> Value:
        b, (old, new, starts), hits = site.b, site.inputs, []
        for dim in (dim for dim in partial if LETTERS[dim] in site.axes):
            start = b.Unpack(starts, num=len(shape))[dim]
            start = b.Maximum(b.Minimum(start, shape[dim] - given[dim]), 0)
            wanted = b.Sub(positions(b, site.layouts[0], shape, dim, start.dtype), start)
            nearest = b.Maximum(b.Minimum(wanted, given[dim] - 1), 0)
            new = b.GatherV2(new, b.Reshape(nearest, [-1]), dim)
            hits.append(b.Equal(wanted, nearest))
        (updated,) = site.apply({1: new})
        for hit in hits:
            updated = b.SelectV2(hit, updated, old)
        return updated

    dims, whole = letters(len(shape)), "".join(LETTERS[d] for d in partial if not given[d])
    return Rule(f"{dims},{letters(len(shape), partial, '_')}->{dims}", whole=whole, lower=lower)
