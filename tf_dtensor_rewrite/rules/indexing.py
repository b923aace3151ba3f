"""Ops that read items by index. The indexed dimension may stay sharded.

Each device then gives the items that it has and zeros for the others, and the sum is the answer.
For rows 0-3 on one device and 4-7 on another, the indices [1, 6] give [row 1, 0] and [0, row 6].
"""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block, identity, mask_padding
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.layouts.layout import block_size
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site
from tf_dtensor_rewrite.targets.traits import traits_of

BY_EXAMPLE = "_by_example"
"""Marks an op whose indices never leave their own example. See `find_batch_indices`."""

ONE_OWNER = "_one_owner"
"""Marks the mask of a lookup: at most one device gives each item. See `keep_gathered_bits`."""

_SMALL_TABLE = 1 << 14


def local_indices(site: Site, indices: Value, factor: str, *, check: bool) -> tuple[Value, Value]:
    """Global indices along a sharded factor as indices into this device's block, and which hit it.

    Args:
        check: Whether an index outside the whole dimension raises. If not, it hits no block.
    """
    b, size = site.b, site.factors.sizes[factor]
    indices = b.cast(indices, _index_type(indices))
    if check and traits_of(site.mesh).raises_on_bad_index:
        indices = _checked(b, indices, size)
    start = site.offset(factor, indices.dtype)
    step = block_size(size, site.mesh.count(site.axes.get(factor, ())))
    stop = b.Minimum(b.AddV2(start, step), size)
    return b.Sub(indices, start), b.LogicalAnd(
        b.GreaterEqual(indices, start), b.Less(indices, stop)
    )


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


def _checked(b: Builder, indices: Value, size: int) -> Value:
    """The same indices, but using them raises TensorFlow's own error if one is out of range.

    They are looked up in a table of zeros as long as the whole dimension, and the zeros are added.
    """
    length, probes = b.const([size], indices.dtype), indices
    if size > _SMALL_TABLE:  # A long table is made only when it is sure to raise.
        is_bad = b.LogicalOr(b.Less(indices, 0), b.GreaterEqual(indices, size))
        length = b.SelectV2(b.Any(b.Reshape(is_bad, [-1]), 0), length, 1)
        probes = b.SelectV2(is_bad, indices, 0)
    zeros = b.GatherV2(b.Fill(length, b.const(0, tf.uint8)), probes, 0)
    return b.AddV2(indices, b.cast(zeros, indices.dtype))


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
    row, dtype = dims[axis], node.output.dtype

    def lower(site: Site) -> list[Value] | Value:
        b, wanted = site.b, site.masked(1, 0)
        if row not in site.axes:
            return site.apply({1: wanted})
        wanted = _readable(site, wanted, table.sizes[axis])
        local, hit = local_indices(site, wanted, row, check=True)
        (rows,) = site.apply({1: b.SelectV2(hit, local, 0)}, Tindices=local.dtype)
        unindexed = [*range(batch, axis), *range(axis + len(picks), rows.rank)]
        return _only_hits(site, rows, hit, unindexed)

    return Rule(
        f"{dims},{dims[:batch]}{picks}->{dims[:axis]}{picks}{dims[axis + 1 :]}",
        whole="" if _adds_up(dtype) and table.sizes[axis] else row,
        reduction=_merging(dtype),
        lower=lower,
    )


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

    return Rule(
        f"{dims},{picks}_->{picks}{dims[depth:]}",
        whole="" if _adds_up(dtype) and 0 not in table.sizes else indexed,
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
