"""Ops that change or report a tensor's shape, or make a tensor from a shape."""

import functools
import itertools
import math
import operator

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.collectives.routing import Piece, everything, shift
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.layouts.sizes import Size, granules, static_shape
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site

_Group = tuple[range, range]
"""Dimensions of an operand and of its reshaped result that hold the same elements."""


@rule("Transpose ConjugateTranspose")
def transpose(node: Node) -> Rule | None:
    if (order := node.inputs[1].tolist()) is None:
        return None
    dims = letters(len(order))
    return Rule(f"{dims}->{''.join(dims[dim] for dim in order)}", linear=(0,))


def swap_dims(b: Builder, x: Value, first: int, second: int) -> Value:
    """The transpose that exchanges two dimensions, which may be the same one."""
    order = list(range(x.rank))
    order[first], order[second] = second, first
    return x if first == second else b.Transpose(x, order)


@rule("ExpandDims")
def expand_dims(node: Node) -> Rule | None:
    if (axis := node.inputs[1].const) is None:
        return None
    rank = node.output.rank
    new = [axis.item() % rank]
    return Rule(f"{letters(rank, new)}->{letters(rank, new, '_')}", linear=(0,))


@rule("Squeeze")
def squeeze(node: Node) -> Rule:
    shape = node.inputs[0].sizes
    gone = [dim % len(shape) for dim in node.attrs["squeeze_dims"]]
    gone = gone or [dim for dim, size in enumerate(shape) if size == 1]

    def lower(site: Site) -> list[Value]:  # A block of size 1 must not be squeezed with the rest.
        return site.apply(squeeze_dims=tuple(gone)) if gone else site.inputs

    mapping = f"{letters(len(shape), gone, '_')}->{letters(len(shape), gone)}"
    return Rule(mapping, linear=(0,), lower=lower)


@rule("Reshape")
def reshape(node: Node) -> Rule:
    return _reshape_rule(node.inputs[0].dims, node.output.dims)


@functools.lru_cache(maxsize=4096)
def _reshape_rule(before: Shape, after: Shape) -> Rule:
    """Splits the dimensions of both shapes into the factors that they have in common.

    From [6, 4] to [2, 12], the running products are 6, 24 and 2, 24. Sorted, they are 2, 6, 24,
    and each divides the next. That gives factors of size 2, 3 and 4, and the rule `(ab)c->a(bc)`.
    From [6, 4] to [4, 6] they do not divide. The leading dimensions then share one factor, and the
    blocks exchange the elements that change owner.

    Where sizes vary, only the leading dimensions can share a factor, and only if they have as many
    granules. From [n0, n1] to [n0*n1] with the granule n1, the rule is `a_->a`.
    """
    shapes, groups = (before, after), _varying_groups(before, after)
    terms = [["_"] * len(shape) for shape in shapes]
    fresh = iter(LETTERS)
    for group in groups:
        sides = [
            [d for d in dims if shape[d] != 1] or list(dims[:1])
            for dims, shape in zip(group, shapes)
        ]
        if not all(sides) or any(s[d] in (0, None) for dims, s in zip(group, shapes) for d in dims):
            continue
        if any(isinstance(s[d], Size) for dims, s in zip(group, shapes) for d in dims):
            if granules(before[sides[0][0]]) == granules(after[sides[1][0]]):
                terms[0][sides[0][0]] = terms[1][sides[1][0]] = next(fresh)
            continue
        # A factor ends wherever a dimension of either side does.
        ends = [
            list(itertools.accumulate((s[d] for d in dims), operator.mul))
            for dims, s in zip(sides, shapes)
        ]
        cuts = sorted({*ends[0], *ends[1]})
        if any(outer % inner for inner, outer in itertools.pairwise(cuts)):
            terms[0][sides[0][0]] = terms[1][sides[1][0]] = next(fresh)  # As in 6x4 to 4x6.
            continue
        factors = {cut: next(fresh) for cut in cuts}
        for term, dims, stops in zip(terms, sides, ends):
            for dim, start, stop in zip(dims, [0, *stops], stops):
                term[dim] = f"({''.join(f for cut, f in factors.items() if start < cut <= stop)})"
    mapping = "->".join(map("".join, terms))
    return Rule(mapping, linear=(0,), lower=functools.partial(_reshape_blocks, groups))


def _varying_groups(before: Shape, after: Shape) -> list[_Group]:
    """As `_groups`, but first cuts both shapes wherever their running products are one `Size`."""
    if None in before + after or not any(isinstance(size, Size) for size in before + after):
        return _groups(static_shape(before), static_shape(after))
    left, right = ([math.prod(s[:end]) for end in range(len(s))] for s in (before, after))
    cuts = [(left.index(n), right.index(n)) for n in dict.fromkeys(left) if n in right] or [(0, 0)]
    groups = []
    for (a, b), (c, d) in itertools.pairwise([*cuts, (len(before), len(after))]):
        parts = [(range(c - a), range(d - b))]
        if None not in static_shape(before[a:c] + after[b:d]):
            parts = _groups(before[a:c], after[b:d])
        groups += [(shift(source, a), shift(target, b)) for source, target in parts]
    return groups


def _groups(before: Shape, after: Shape) -> list[_Group]:
    """Pairs the shortest runs of dimensions that hold the same elements in both shapes.

    From [2, 3, 5, 4] to [6, 5, 2, 2], those are (2, 3) with (6), (5) with (5), and (4) with (2, 2).
    An unknown size stops the search from the front, so a second one starts from the back.
    """

    def cuts(left: Shape, right: Shape) -> list[tuple[int, int]]:
        found, i, j, sizes = [(0, 0)], 0, 0, [1, 1]
        while i < len(left) and j < len(right) and left[i] and right[j]:
            # A dimension of size 1 pairs with another, or else is a group by itself.
            take = (left[i] == 1, right[j] == 1) if 1 in (left[i], right[j]) else (True, True)
            sizes = [left[i] if take[0] else 1, right[j] if take[1] else 1]
            i, j = i + take[0], j + take[1]
            while sizes[0] != sizes[1]:
                side = 0 if sizes[0] < sizes[1] else 1  # The smaller run takes another dimension.
                rest = right[j:] if side else left[i:]
                if not rest or not rest[0]:
                    return found
                sizes[side] *= rest[0]
                i, j = (i, j + 1) if side else (i + 1, j)
            found.append((i, j))
        return found

    front = cuts(before, after)
    i, j = front[-1]
    back = [(len(before) - m, len(after) - n) for m, n in cuts(before[i:][::-1], after[j:][::-1])]
    marks = list(dict.fromkeys(front + back[::-1]))
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in itertools.pairwise(marks)]


def _reshape_blocks(groups: list[_Group], site: Site) -> Value:
    """Each device holds one run of each group's elements. Uneven runs may have to change owner."""
    b, (x, layout, shape) = site.b, site.blocks[0]

    def flat(sizes: Shape, side: int) -> Shape:
        runs = [[sizes[dim] for dim in group[side]] for group in groups]
        return tuple(None if None in run else math.prod(run) for run in runs)

    held, wanted = flat(x.sizes, 0), flat(site.local_shape(), 1)
    runs = Layout.of(layout.mesh, [sum((layout.dims[d] for d in dims), ()) for dims, _ in groups])
    if any(axes and h != w for axes, h, w in zip(runs.dims, held, wanted)):
        source, target = (
            tuple(n and n * k for n, k in zip(s, runs.counts)) for s in (held, wanted)
        )
        target = tuple(t if axes else s for s, t, axes in zip(source, target, runs.dims))
        box = everything(flat(static_shape(shape), 0))
        block = Block(b.reshape(x, held), runs, source)
        x = exchange(b, [block], [Piece(0, box, box)], runs, target).value
    return b.Reshape(x, site.shape_vector(site.blocks[1].value))


register_rule("Fill", Rule("*,*->...", shape_operand=0))
register_rule("BroadcastTo", Rule("...,*->...", shape_operand=1))


@rule("Pack")
def pack(node: Node) -> Rule:
    rank, count = node.output.rank, len(node.inputs)
    new = [node.attrs["axis"] % rank]
    operands = ",".join([letters(rank, new)] * count)
    return Rule(f"{operands}->{letters(rank, new, '_')}", linear=tuple(range(count)))


@rule("Unpack")
def unpack(node: Node) -> str:
    rank = node.inputs[0].rank
    gone = [node.attrs["axis"] % rank]
    return f"{letters(rank, gone, '_')}->{','.join([letters(rank, gone)] * len(node.outputs))}"


@rule("Shape Size")
def measure(node: Node) -> Rule:
    """Only shapes with an unknown size get here. Unless sharded, it is measured on the block."""

    def lower(site: Site) -> Value:
        b, (x, layout, shape) = site.b, site.blocks[0]
        dtype = node.output.dtype
        sizes = b.Unpack(b.Shape(x, out_type=dtype), num=len(shape))
        entries = zip(shape, layout.dims, sizes)
        whole = b.Pack(
            [b.cast(b.size(n), dtype) if axes else size for n, axes, size in entries], T=dtype
        )
        return b.Prod(whole, 0) if node.op == "Size" else whole

    return Rule("...->*", reduction=None, lower=lower)


def _ensure_block_shape(site: Site) -> list[Value]:
    return site.apply(shape=tf.TensorShape(site.local_shape()))


register_rule("EnsureShape", Rule("...->...", lower=_ensure_block_shape))
# Arithmetic on shapes, which is left only where a size is unknown. Every device does its own.
register_rule("BroadcastArgs BroadcastGradientArgs", "*->*")


@rule("UnravelIndex")
def unravel_index(node: Node) -> Rule:
    return Rule("n->_n" if node.inputs[0].rank else "*->*", padding={0: 0})
