"""Ops whose every item follows from those before it: ranges, and cumulative sums and products."""

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives.abstract import all_gather
from tf_dtensor_rewrite.collectives.block import block_index, cut, positions
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site

# For each scan: the element that changes nothing, and the ops that reduce and combine as it does.
_SCANS = {
    "Cumsum": (0, "Sum", "AddV2"),
    "Cumprod": (1, "Prod", "Mul"),
    "CumulativeLogsumexp": (-np.inf, "", ""),
}


@rule(" ".join(_SCANS))
def scan(node: Node) -> Rule | None:
    """Each device scans its block, starting from the totals of the blocks before it.

    For the blocks [1, 2] and [3, 4], the totals 3 and 7 are gathered. Their exclusive scan gives
    the starts 0 and 3, which are added to the blocks' own scans [1, 3] and [3, 7].
    """
    x, axis = node.inputs
    if axis.const is None or not x.rank:
        return None
    dim, backwards = axis.const.item() % x.rank, node.attrs["reverse"]
    neutral, reduce, combine = _SCANS[node.op]

    def lower(site: Site) -> list[Value] | Value:
        if (axes := site.axes.get(LETTERS[dim])) is None:
            return site.apply()
        b, block = site.b, site.masked(0, neutral, LETTERS[dim])
        size = block.sizes[dim]
        if reduce:
            total = b.op(reduce, block, dim, keep_dims=True)
        else:
            total = cut(b, b.op(node.op, block, dim), {dim: range(size - 1, size)})
        (starts,) = site.apply({0: all_gather(b, total, axes, dim)}, exclusive=True)
        start = b.GatherV2(starts, b.ExpandDims(block_index(b, axes), 0), dim)
        if combine:
            return b.op(combine, site.apply({0: block})[0], start)
        (longer,) = site.apply({0: b.concat([block, start] if backwards else [start, block], dim)})
        return cut(b, longer, {dim: range(size) if backwards else range(1, size + 1)})

    whole = "" if x.sizes[dim] else LETTERS[dim]
    return Rule(f"{letters(x.rank)}->{letters(x.rank)}", whole=whole, lower=lower)


def _places(site: Site) -> Value:
    shape = site.node.output.sizes
    return positions(site.b, site.layouts[0], shape, 0, tf.int32 if shape[0] < 2**30 else tf.int64)


def _range_block(site: Site) -> Value:
    b, (start, _, step) = site.b, site.inputs
    return b.AddV2(start, b.Mul(b.cast(_places(site), step.dtype), step))


def _linspace_block(site: Site) -> Value:
    b, (start, stop, _) = site.b, site.inputs
    places, last = _places(site), site.node.output.sizes[0] - 1
    step = b.RealDiv(b.Sub(stop, start), max(last, 1))
    between = b.AddV2(start, b.Mul(step, b.cast(places, step.dtype)))
    return b.SelectV2(b.Equal(places, last or -1), stop, between)


register_rule("Range", Rule("*->i", lower=_range_block))
register_rule("LinSpace", Rule("*->i", lower=_linspace_block))
