"""Ops that read or add up rows by index. The indexed dimension may stay sharded."""

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import identity
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.rules.notation import LETTERS
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site


def local_indices(site: Site, indices: Value, factor: str, *, check: bool) -> tuple[Value, Value]:
    """Global indices along a sharded factor as indices into this device's block, and which hit it.

    Args:
        check: Whether an index outside the whole dimension raises.
    """
    b, size = site.b, site.factors.sizes[factor]
    indices = b.cast(indices, tf.int64 if indices.dtype.size > 4 else tf.int32)
    if check:  # A lookup in a table of zeros raises with TensorFlow's own message.
        probe = b.GatherV2(b.Fill([size], b.const(0, tf.uint8)), indices, 0)
        indices = b.AddV2(indices, b.cast(probe, indices.dtype))
    local = b.Sub(indices, site.offset(factor, indices.dtype))
    block = -(-size // site.mesh.count(site.axes[factor]))
    return local, b.LogicalAnd(b.GreaterEqual(local, 0), b.Less(local, block))


@rule("Gather GatherV2 ResourceGather")
def gather(node: Node) -> Rule | None:
    """With the table sharded along the indexed dimension, each device gives the rows it has."""
    table, indices = node.inputs[:2]
    batch = node.attrs.get("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    if (axis := node.inputs[2].tolist() if node.op == "GatherV2" else batch) is None:
        return None
    axis %= table.rank
    dims = LETTERS[: table.rank]
    picks = LETTERS[table.rank : table.rank + indices.rank - batch]
    row, dtype = dims[axis], node.output.dtype

    def lower(site: Site) -> list[Value] | Value:
        b, wanted = site.b, site.masked(1, 0)
        if row not in site.axes:
            return site.apply({1: wanted})
        local, hit = local_indices(site, wanted, row, check=True)
        (rows,) = site.apply({1: b.SelectV2(hit, local, 0)}, Tindices=local.dtype)
        for dim in [*range(batch, axis), *range(axis + len(picks), rows.rank)]:
            hit = b.ExpandDims(hit, dim)
        return b.SelectV2(hit, rows, False if dtype.is_bool else identity("Add", dtype))

    return Rule(
        f"{dims},{dims[:batch]}{picks}->{dims[:axis]}{picks}{dims[axis + 1 :]}",
        whole=row if dtype == tf.string else "",
        reduction="Any" if dtype.is_bool else "Add",
        lower=lower,
    )


@rule("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def unsorted_segment(node: Node) -> Rule:
    """A negative segment is dropped, which hides padding and other devices' segments."""
    items = LETTERS[: node.inputs[1].rank]
    kind = node.op.removeprefix("UnsortedSegment")

    def lower(site: Site) -> list[Value]:
        b, segments = site.b, site.masked(1, -1)
        if "S" not in site.axes:
            return site.apply({1: segments})
        local, hit = local_indices(site, b.Maximum(segments, 0), "S", check=True)
        local = b.SelectV2(b.LogicalAnd(hit, b.GreaterEqual(segments, 0)), local, -1)
        count = b.const(site.local_shape()[0], node.inputs[2].dtype)
        return site.apply({1: local, 2: count}, Tindices=local.dtype)

    reduction = {"Sum": "Add", "Prod": "Mul"}.get(kind, kind)
    return Rule(f"{items}...,{items}->S...", reduction=reduction, lower=lower)
