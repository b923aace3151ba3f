"""Ops that read items by index. The indexed dimension may stay sharded.

Each device then gives the items that it has and zeros for the others, and the sum is the answer.
For rows 0-3 on one device and 4-7 on another, the indices [1, 6] give [row 1, 0] and [0, row 6].
Indices that are sharded over the same axis may instead be sent to their owners: see `routes.py`.
"""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block, identity, mask_padding
from tf_dtensor_rewrite.collectives.dispatch import Round
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.lookup_ops import takes_checked_ids
from tf_dtensor_rewrite.graph.ops import VIEWS
from tf_dtensor_rewrite.layouts.layout import block_size
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.routes import Route, dispatch_at, route_at, routing
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site
from tf_dtensor_rewrite.targets.traits import traits_of

BY_EXAMPLE = "_by_example"
"""Marks an op whose indices never leave their own example. See `find_batch_indices`."""

ONE_OWNER = "_one_owner"
"""Marks the mask of a lookup: at most one device gives each item. See `keep_gathered_bits`."""


def local_indices(site: Site, indices: Value, factor: str, *, check: bool) -> tuple[Value, Value]:
    """Global indices along a sharded factor as indices into this device's block, and which hit it.

    Args:
        check: Whether an index outside the whole dimension raises. If not, it hits no block.
    """
    b, size = site.b, site.factors.sizes[factor]
    indices = usable(site, indices, factor) if check else b.cast(indices, _index_type(indices))
    start = site.offset(factor, indices.dtype)
    step = block_size(size, site.mesh.count(site.axes.get(factor, ())))
    stop = b.Minimum(b.AddV2(start, step), size)
    return b.Sub(indices, start), b.LogicalAnd(
        b.GreaterEqual(indices, start), b.Less(indices, stop)
    )


def usable(site: Site, indices: Value, factor: str) -> Value:
    """Indices of at least 32 bits, which raise where the kernel would have for a bad one."""
    b, size = site.b, site.factors.sizes[factor]
    indices = b.cast(indices, _index_type(indices))
    if takes_checked_ids(site.node) or not traits_of(site.mesh).raises_on_bad_index:
        return indices
    return checked(b, indices, size)


def _readable(site: Site, indices: Value, sizes: Any) -> Value:
    """The indices of a read, clamped if the kernel would take the nearest item for a bad one."""
    if not traits_of(site.mesh).clamps_bad_index:
        return indices
    b = site.b
    return b.Maximum(b.Minimum(b.cast(indices, _index_type(indices)), b.Sub(sizes, 1)), 0)


def local_points(site: Site, points: Value, factors: str) -> tuple[Value, Value]:
    """Like `local_indices`, for indices whose last dimension has an entry for each factor."""
    b, check = site.b, site.node.attrs.get("bad_indices_policy") != "IGNORE"
    columns = list(b.Unpack(b.cast(points, _index_type(points)), num=len(factors), axis=-1))
    hits = []
    for place, factor in enumerate(factors):
        if factor in site.axes:
            columns[place], hit = local_indices(site, columns[place], factor, check=check)
            hits.append(hit)
    return b.Pack(columns, axis=-1), functools.reduce(b.LogicalAnd, hits)


def points_by_example(site: Site, operand: int, factor: str) -> Value:
    """Points whose first entry names their own example, with that counted from the block's start.

    Points in the padding name the block's last example, which is padding too.
    """
    b, (points, layout, shape) = site.b, site.blocks[operand]
    first_entry = b.const([1] + [0] * (shape[-1] - 1), points.dtype)
    local = b.Sub(points, b.Mul(first_entry, site.offset(factor, points.dtype)))
    local = mask_padding(b, Block(local, layout, shape), 0)
    last_example = b.Mul(first_entry, points.sizes[0] - 1)
    return mask_padding(b, Block(local, layout, shape), last_example, [0])


def _index_type(indices: Value) -> tf.DType:
    return tf.int64 if indices.dtype.size > 4 else tf.int32


def checked(b: Builder, indices: Value, size: int) -> Value:
    """The same indices, but using them raises TensorFlow's own error if one is out of range.

    If one is, they are looked up in a table of zeros as long as the whole dimension. Otherwise
    that lookup has no indices and a table of one item. Its sum, which is zero, is added.
    """
    every = list(range(indices.rank))
    is_bad = b.LogicalOr(
        b.Less(b.Min(indices, every), 0), b.GreaterEqual(b.Max(indices, every), size)
    )
    if indices.rank:
        whole = b.shape(indices)
        probes = b.Slice(indices, b.ZerosLike(whole), b.Mul(whole, b.cast(is_bad, whole.dtype)))
    else:
        probes = b.SelectV2(is_bad, indices, 0)
    length = b.SelectV2(is_bad, b.const([size], indices.dtype), 1)
    zeros = b.GatherV2(b.Fill(length, b.const(0, tf.uint8)), probes, 0)
    return b.AddV2(indices, b.Sum(b.cast(zeros, indices.dtype), every))


def _only_hits(site: Site, items: Value, hit: Value, unindexed: Iterable[int]) -> Value:
    """The items that this device owns, and zeros for the others."""
    b, dtype = site.b, items.dtype
    for dim in unindexed:
        hit = b.ExpandDims(hit, dim)
    # float16 needs no mark: its sums are taken in float32, where none of its numbers is subnormal.
    can_flush = (dtype.is_floating and dtype != tf.float16) or dtype.is_complex
    mark = {ONE_OWNER: True} if can_flush else {}
    return b.SelectV2(hit, items, identity(_merging(dtype), dtype), **mark)


def _merging(dtype: tf.DType) -> str:
    return "Any" if dtype.is_bool else "Add"


def _adds_up(dtype: tf.DType) -> bool:
    return bool(dtype.is_numeric and not dtype.is_quantized) or dtype.is_bool


def _masks_single_items(node: Node) -> bool:
    """Whether a gather keeps the numbers that a mask selects, as in making a tensor ragged.

    The mask is whole, and the indices take as much room as the result. Gathering the operand then
    moves half of what a sum of the result could, and its size is known.
    """
    table, indices = node.inputs[:2]
    while indices.node and indices.node.op in VIEWS:
        indices = indices.node.inputs[0]
    mask = indices.node.inputs[0] if indices.node and indices.node.op == "Where" else None
    return mask is not None and mask.shape == table.shape and not table.is_handle


@rule("Gather GatherV2 ResourceGather")
def gather(node: Node) -> Rule | None:
    table, indices = node.inputs[:2]
    batch = node.attrs.get("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    if (axis := node.inputs[2].tolist() if node.op == "GatherV2" else batch) is None:
        return None
    axis %= table.rank
    dims = letters(table.rank)
    picks = LETTERS[table.rank : table.rank + indices.rank - batch]
    row, dtype, is_lookup = dims[axis], node.output.dtype, axis == 0

    def lower(site: Site) -> list[Value] | Value:
        b, wanted = site.b, site.masked(1, 0)
        if row not in site.axes:
            return site.apply({1: wanted})
        wanted = _readable(site, wanted, table.sizes[axis])
        if (route := route_at(site)) and route.is_routed:
            return fetch_rows(site, route, usable(site, wanted, row))
        local, hit = local_indices(site, wanted, row, check=True)
        (rows,) = site.apply({1: b.SelectV2(hit, local, 0)}, Tindices=local.dtype)
        unindexed = [*range(batch, axis), *range(axis + len(picks), rows.rank)]
        return _only_hits(site, rows, hit, unindexed)

    mapping = f"{dims},{dims[:batch]}{picks}->{dims[:axis]}{picks}{dims[axis + 1 :]}"
    if not (_adds_up(dtype) and table.sizes[axis]) or _masks_single_items(node):
        return Rule(mapping, whole=row, lower=lower)
    plain = Rule(mapping, reduction=_merging(dtype), lower=lower)
    return routing(plain, node, row, picks, dims[1:]) if is_lookup else plain


def fetch_rows(site: Site, route: Route, ids: Value) -> Value:
    """A row of the first operand for each id, from its owner. Zeros where the group has none."""
    b, dispatch = site.b, dispatch_at(site, route, ids)
    columns = range(1, site.inputs[0].rank)

    def answer(turn: Round, so_far: Value | None, table: Value) -> Value:
        b, asked = turn.b, turn.b.Maximum(turn.asked, 0)
        if table.is_resource:
            rows = turn.fetch(b.ResourceGather(table, asked, dtype=table.content))
        else:
            rows = turn.fetch(b.GatherV2(table, asked, 0))
        if so_far is None:
            return rows
        is_new = b.reshape(b.GreaterEqual(turn.slots, 0), [ids.size, *(1 for _ in columns)])
        return b.SelectV2(is_new, rows, so_far)

    rows = dispatch.run(b, answer, site.inputs[0])
    assert rows is not None
    is_complete = route.owners.axes == route.owners.group_axes
    if not (is_complete and traits_of(site.mesh).raises_on_bad_index):
        rows = _only_hits(site, rows, b.GreaterEqual(dispatch.tickets, 0), columns)
    return b.reshape(rows, [*ids.sizes, *rows.sizes[1:]])


@rule("GatherNd ResourceGatherNd")
def gather_points(node: Node) -> Rule | None:
    table, points = node.inputs
    if not points.rank or (depth := points.sizes[-1]) is None:
        return None
    dims, dtype = letters(table.rank), node.output.dtype
    indexed, picks = dims[:depth], LETTERS[table.rank : table.rank + points.rank - 1]
    looked_up = indexed
    if BY_EXAMPLE in node.attrs:
        picks, looked_up = dims[0] + picks[1:], "_" + indexed[1:]

    def lower(site: Site) -> list[Value] | Value:
        b = site.b
        is_by_example = BY_EXAMPLE in node.attrs
        wanted = points_by_example(site, 1, dims[0]) if is_by_example else site.masked(1, 0)
        if not any(factor in site.axes for factor in looked_up):
            return site.apply({1: wanted})
        wanted = _readable(site, wanted, [size or 2**31 - 1 for size in table.sizes[:depth]])
        local, hit = local_points(site, wanted, looked_up)
        local = b.SelectV2(b.ExpandDims(hit, -1), local, 0)
        (items,) = site.apply({1: local}, Tindices=local.dtype)
        return _only_hits(site, items, hit, range(len(picks), items.rank))

    may_be_sharded = _adds_up(dtype) and 0 not in table.sizes and not _masks_single_items(node)
    return Rule(
        f"{dims},{picks}_->{picks}{dims[depth:]}",
        whole="" if may_be_sharded else indexed,
        reduction=_merging(dtype),
        lower=lower,
    )


@rule("OneHot")
def one_hot(node: Node) -> Rule:
    """Each device makes only its own classes."""
    rank = node.output.rank
    axis = node.attrs["axis"] % rank

    def lower(site: Site) -> list[Value]:
        if LETTERS[axis] not in site.axes:
            return site.apply()
        b, indices = site.b, site.inputs[0]
        local, _ = local_indices(site, indices, LETTERS[axis], check=False)
        return site.apply({0: local, 1: b.const(site.local_shape()[axis])}, TI=local.dtype)

    return Rule(f"{letters(rank, [axis])}->{letters(rank)}", lower=lower)


@rule("ReverseSequence")
def reverse_sequence(node: Node) -> Rule:
    rank = node.output.rank
    term = letters(rank, [node.attrs["seq_dim"] % rank], "_")
    return Rule(f"{term},{term[node.attrs['batch_dim']]}->{term}", padding={1: 0})


@rule("DynamicPartition")
def partition(node: Node) -> str:
    items = "_" * node.inputs[1].rank
    return f"{items}...->{','.join(['_...'] * len(node.outputs))}"


@rule("DynamicStitch ParallelDynamicStitch")
def stitch(node: Node) -> str:
    indices = node.inputs[: node.attrs["N"]]
    operands = ["*"] * len(indices) + [f"{'_' * each.rank}..." for each in indices]
    return f"{','.join(operands)}->_..."
