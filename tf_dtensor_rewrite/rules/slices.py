"""Slices, their gradient, and updates of a slice.

TensorFlow's kernel runs on the blocks unless a sharded dimension is cut. A static cut is then an
exchange, and one index that comes at run time a lookup. Any other cut at run time gathers its
dimension, and only that one.

A cut is called late if its bounds come at run time (see `graph/selection.py`). An op that has both
kinds is decomposed, so that each part gets its own treatment. With both dimensions of x sharded:

    x[i, 2:6]  ->  row = Gather(x, i), which is a lookup; row[2:6], which is an exchange
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block, strided_bounds
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.collectives.routing import Box, Piece, everything
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.selection import Selection, known_entries, select
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site

_Strided = tuple[list[Any], dict[str, int]]
"""The begin, end and strides of a strided op, and its masks."""


@rule("Slice StridedSlice")
def take(node: Node) -> Rule | None:
    if (taken := select(node.op, node.inputs, node.attrs)) is None:
        return None

    def lower(site: Site) -> list[Value] | Value:
        b, block = site.b, site.blocks[0]
        if not _cuts_sharded(site, taken):
            if node.op != "Slice":
                return site.apply()
            local = {dim: block.value.sizes[dim] for dim in _sharded(block.layout)}
            return site.apply({2: _with_entries(b, site.inputs[2], local)})
        layout = _without(block.layout, taken.dropped)
        piece = Piece(0, _box(taken), everything(taken.sizes))
        value = exchange(b, [block], [piece], layout, taken.sizes).value
        return _regroup(b, value, taken.dropped, taken.added)

    def decompose(b: Builder, node: Node, x: Value, *bounds: Value) -> Value:
        if found := _looked_up(b, node, taken, x, bounds):
            return b.StridedSlice(found.items, *found.bounds, **_masks(node))
        if node.op != "Slice":
            (late, late_masks), (static, masks) = _split(b, node, taken, bounds)
            return b.StridedSlice(b.StridedSlice(x, *late, **late_masks), *static, **masks)
        begin, size = (
            _with_entries(b, vector, dict.fromkeys(taken.cuts, whole))
            for vector, whole in zip(bounds, (0, -1))
        )
        static, masks = strided_bounds(taken.cuts, x.rank)
        return b.StridedSlice(b.Slice(x, begin, size), *static, **masks)

    mapping = f"{letters(len(taken.shape))}->{_slice_term(taken)}"
    restrictions = _restrictions(taken, _lookups(node, taken))
    return Rule(
        mapping, reduction=None, linear=(0,), lower=lower, decompose=decompose, **restrictions
    )


@rule("StridedSliceGrad")
def gradient(node: Node) -> Rule | None:
    taken, given = select(node.op, node.inputs, node.attrs), node.inputs[4].sizes
    if taken is None or len(given) != len(taken.result):
        return None
    # Where the gradient is not known to fit the slice, only the kernel can tell.
    sizes = zip(taken.result, given, taken.result_shape)
    unsure: set[Any] = {
        dim for dim, size, wanted in sizes if size != wanted and dim not in taken.late
    }
    if None in unsure:
        return None

    def lower(site: Site) -> list[Value] | Value:
        b, layout = site.b, site.layouts[0]
        if not _cuts_sharded(site, taken):
            return site.apply({0: site.shape_vector(site.inputs[0])})
        value = _regroup(b, site.inputs[4], taken.added, taken.dropped)
        block = Block(value, _without(layout, taken.dropped), taken.sizes)
        piece = Piece(0, everything(taken.sizes), _box(taken))
        return exchange(b, [block], [piece], layout, taken.shape).value

    def decompose(b: Builder, node: Node, shape: Value, *operands: Value) -> Value:
        *bounds, dy = operands
        (late, late_masks), (static, masks) = _split(b, node, taken, bounds)
        dy = b.StridedSliceGrad(_shape_between(b, taken, dy), *static, dy, **masks)
        return b.StridedSliceGrad(shape, *late, dy, **late_masks)

    mapping = f"*,*,*,*,{_slice_term(taken)}->{letters(len(taken.shape))}"
    if unsure:
        return Rule(mapping, whole=_factors({*unsure, *taken.cuts, *taken.late}), lower=lower)
    return Rule(mapping, lower=lower, decompose=decompose, **_restrictions(taken))


@rule("TensorStridedSliceUpdate ResourceStridedSliceAssign")
def update(node: Node) -> Rule | None:
    """The new value is broadcast to the slice, as in NumPy."""
    if (taken := select(node.op, node.inputs, node.attrs)) is None:
        return None
    given, term = node.inputs[4].sizes, ""
    unsure: set[Any] = set()  # Dimensions that the value is not known to fit.
    for place, size in enumerate(reversed(given), 1):
        dim = taken.result[-place] if place <= len(taken.result) else None
        wanted = 1 if dim is None else taken.sizes[dim]
        is_shared = dim is not None and dim not in taken.late and size == wanted
        term = (LETTERS[dim or 0] if is_shared else "_") + term
        if size != 1 and (size != wanted or size is None) and dim not in taken.late:
            unsure.add(dim)
    if None in unsure:
        return None

    def lower(site: Site) -> list[Value] | Value:
        if not _cuts_sharded(site, taken):
            return site.apply()
        old, new = site.blocks[0], _as_slice(site, taken)
        kept = everything(taken.shape)
        pieces = [Piece(0, kept, kept), Piece(1, everything(taken.sizes), _box(taken))]
        return exchange(site.b, [old, new], pieces, old.layout, taken.shape).value

    def decompose(b: Builder, node: Node, x: Value, *operands: Value) -> Value:
        *bounds, new = operands
        if found := _looked_up(b, node, taken, x, bounds):
            items = b.TensorStridedSliceUpdate(found.items, *found.bounds, new, **_masks(node))
            places = b.iota(x.sizes[found.dim], found.dim, x.rank, found.place.dtype)
            return b.SelectV2(b.Equal(places, found.place), items, x)
        (late, late_masks), (static, masks) = _split(b, node, taken, bounds)
        part = b.StridedSlice(x, *late, **late_masks)
        part = b.TensorStridedSliceUpdate(part, *static, new, **masks)
        return b.TensorStridedSliceUpdate(x, *late, part, **late_masks)

    dims = letters(len(taken.shape))
    mapping = f"{dims},*,*,*,{term}->{dims}"
    if any(taken.shape[dim] is not None for dim in unsure):
        return Rule(mapping, whole=_factors({*unsure, *taken.cuts, *taken.late}))
    if node.op == "ResourceStridedSliceAssign":
        return Rule(mapping, awkward=_factors({*taken.cuts, *taken.late}), decompose=_assign_update)
    return Rule(
        mapping, lower=lower, decompose=decompose, **_restrictions(taken, _lookups(node, taken))
    )


def _assign_update(b: Builder, node: Node, handle: Value, *operands: Value) -> list[Value]:
    old = b.ReadVariableOp(handle, dtype=handle.content)
    b.AssignVariableOp(handle, b.TensorStridedSliceUpdate(old, *operands, **_masks(node)))
    return []


def _as_slice(site: Site, taken: Selection) -> Block:
    """An update's new value, with one dimension for each of the tensor's and the slice's sizes."""
    b, (old, layout, _), new = site.b, site.blocks[0], site.inputs[4]
    spare = new.rank - len(taken.result)
    new = _regroup(b, new, range(spare), range(-spare))
    new = _regroup(b, new, taken.added, taken.dropped)
    # Along a cut that it is broadcast over, every device has all of the value, and nothing moves.
    given = "".join(site.factors.operands[4])
    layout = _without(layout, [dim for dim in taken.cuts if LETTERS[dim] not in given])
    local = layout.local_shape(taken.sizes)
    if new.shape != local or None in local:
        new = b.BroadcastTo(new, b.shape(old, {dim: local[dim] for dim in taken.cuts}))
    return Block(new, layout, taken.sizes)


def _with_entries(b: Builder, vector: Value, changes: Mapping[int, int]) -> Value:
    """A vector with some entries replaced. Those that are known stay constants."""
    entries = [changes.get(place, n) for place, n in enumerate(known_entries(vector) or ())]
    if None not in entries:
        return b.const(entries, vector.dtype)
    late = b.Unpack(vector, num=len(entries))
    return b.Pack([entry if n is None else n for n, entry in zip(entries, late)])


def _restrictions(taken: Selection, lookups: Sequence[int] = ()) -> dict[str, Any]:
    """The rule's `whole` and `awkward` factors.

    A late cut stays whole unless it is a lookup. If there is a late cut, then a sharded lookup or a
    sharded static cut has the op decomposed.
    """
    awkward = _factors({*lookups, *taken.cuts}) if taken.late else ""
    # A Slice of a dimension's full size takes it whole, or else raises, on a block too.
    full = {d for d, n in taken.late.items() if n is not None and n == taken.shape[d]}
    cut = taken.late.keys() - (full - set(taken.dropped))
    return {"whole": _factors(cut - set(lookups)), "awkward": awkward}


def _lookups(node: Node, taken: Selection) -> list[int]:
    """The dimensions from which one index is taken that comes at run time."""
    dims = [dim for dim in taken.dropped if dim in taken.late and taken.shape[dim]]
    return [dim for dim in dims if (known_entries(node.inputs[3]) or ())[taken.entries[dim]] == 1]


class _Lookup(NamedTuple):
    """The items at one index of a dimension, and the bounds that take the slice from those."""

    dim: int
    place: Value
    items: Value
    bounds: Sequence[Value]


def _looked_up(
    b: Builder, node: Node, taken: Selection, x: Value, bounds: Sequence[Value]
) -> _Lookup | None:
    if (dim := next(iter(_lookups(node, taken)), None)) is None:
        return None
    begin, entry = bounds[0], taken.entries[dim]
    index = b.Slice(begin, [entry], [1])
    index = b.SelectV2(b.Less(index, 0), b.AddV2(index, x.sizes[dim]), index)
    first = _with_entries(b, begin, {entry: 0})
    return _Lookup(dim, index, b.GatherV2(x, index, dim), (first, *bounds[1:]))


def _split(
    b: Builder, node: Node, taken: Selection, bounds: Sequence[Value]
) -> tuple[_Strided, _Strided]:
    """A strided specification as two: first all but its static cuts, and then those."""
    begin, end, strides = bounds
    entries = [taken.entries[dim] for dim in taken.cuts]
    bits, late_masks = sum(1 << entry for entry in entries), _masks(node)
    late_masks["begin_mask"] |= bits
    late_masks["end_mask"] |= bits
    late_masks["shrink_axis_mask"] &= ~bits
    late = [begin, end, _with_entries(b, strides, dict.fromkeys(entries, 1))]

    between = _dims_between(taken)
    cuts = {between.index(dim): indices for dim, indices in taken.cuts.items()}
    static, masks = strided_bounds(cuts, len(between))
    dropped = [between.index(dim) for dim in taken.dropped if dim in taken.cuts]
    masks["shrink_axis_mask"] = sum(1 << place for place in dropped)
    return (late, late_masks), (static, masks)


def _dims_between(taken: Selection) -> list[int | None]:
    """Like `taken.result`, but with the dimensions that a static index has yet to drop."""
    return [dim for dim in taken.order if dim in taken.result or dim in taken.cuts]


def _shape_between(b: Builder, taken: Selection, dy: Value) -> Value:
    """The shape of a slice before its static cuts."""
    measured = dict(zip(taken.result, b.Unpack(b.shape(dy), num=dy.rank)))
    sizes = [(dim, 1 if dim is None else taken.shape[dim]) for dim in _dims_between(taken)]
    return b.Pack(
        [measured[dim] if dim in taken.late or n is None else n for dim, n in sizes], T=tf.int32
    )


def _masks(node: Node) -> dict[str, int]:
    return {name: mask for name, mask in node.attrs.items() if name.endswith("_mask")}


def _slice_term(taken: Selection) -> str:
    return "".join("_" if dim is None else LETTERS[dim] for dim in taken.result)


def _factors(dims: Iterable[int]) -> str:
    return "".join(LETTERS[dim] for dim in sorted(dims))


def _sharded(layout: Layout) -> list[int]:
    return [dim for dim, axes in enumerate(layout.dims) if axes]


def _cuts_sharded(site: Site, taken: Selection) -> bool:
    return any(LETTERS[dim] in site.axes for dim in taken.cuts)


def _box(taken: Selection) -> Box:
    return tuple(taken.cuts.get(dim, whole) for dim, whole in enumerate(everything(taken.shape)))


def _without(layout: Layout, dims: Sequence[int]) -> Layout:
    """The layout with some dimensions unsharded."""
    return Layout.of(layout.mesh, [() if d in dims else a for d, a in enumerate(layout.dims)])


def _regroup(b: Builder, value: Value, squeezed: Sequence[int], expanded: Sequence[int]) -> Value:
    """Removes some dimensions of size 1, then adds others."""
    if squeezed:
        value = b.Squeeze(value, squeeze_dims=tuple(squeezed))
    for dim in expanded:
        value = b.ExpandDims(value, dim)
    return value
