"""Ops that find the largest items, or an item's place in an order, along a sharded dimension.

Devices exchange their candidates, never the dimension. Among equals the lowest index wins.
"""

import tensorflow as tf

from tf_dtensor_rewrite.collectives import planner
from tf_dtensor_rewrite.collectives.abstract import all_gather
from tf_dtensor_rewrite.collectives.block import identity, positions
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ops import KEEPS_ORDER
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.shapes import swap_dims
from tf_dtensor_rewrite.rules.site import Site


@rule("ArgMax ArgMin")
def arg_extreme(node: Node) -> Rule | None:
    x, axis = node.inputs
    if axis.const is None or not x.rank:
        return None
    dim = axis.const.item() % x.rank
    size = x.sizes[dim]

    def decompose(b: Builder, node: Node, x: Value, axis: Value) -> Value:
        """Finds the best value, and then the lowest index that has it: two small reductions."""
        x = b.cast(x, tf.int32) if x.dtype.is_bool else x
        is_max = node.op == "ArgMax"
        if x.dtype.is_floating:  # The kernel looks for what beats the worst finite number: no NaN.
            worst = b.const(x.dtype.min if is_max else x.dtype.max, x.dtype)
            x = b.SelectV2(b.op("Greater" if is_max else "Less", x, worst), x, worst)
        best = b.op("Max" if is_max else "Min", x, dim, keep_dims=True)
        places = b.iota(size, dim, x.rank, tf.int32 if size < 2**30 else tf.int64)
        return b.cast(b.Min(b.SelectV2(b.Equal(x, best), places, size), dim), node.output.dtype)

    return Rule(
        f"{letters(x.rank)}->{letters(x.rank, [dim])}",
        whole="" if size else LETTERS[dim],
        awkward=LETTERS[dim],
        decompose=decompose,
    )


@rule("TopKV2")
def top_k(node: Node) -> Rule:
    """Each device picks its k best, and then all pick the k best of those.

    With `sorted=False` TensorFlow promises no order, and along a sharded dimension it is sorted.
    Where `keep_sampled_order` finds that the order matters, the dimension is gathered.
    """
    k, size = node.inputs[1].tolist(), node.inputs[0].sizes[-1]

    def lower(site: Site) -> list[Value]:
        b, block = site.b, site.blocks[0]
        if "n" not in site.axes:
            return site.apply()
        x, last = block.value, block.value.rank - 1
        if k * (x.dtype.size + node.outputs[1].dtype.size) >= x.sizes[last] * x.dtype.size:
            # The candidates and their indices would be more than the block.
            return site.apply({0: planner.reshard(b, block, block.layout.with_dim(last, ())).value})
        x = site.masked(0, identity("Max", x.dtype), "n")
        ranked = _without_nan(b, x, positions(b, block.layout, block.shape, last), k)
        _, indices = site.apply({0: ranked}, sorted=True)
        values = b.GatherV2(x, b.cast(indices, tf.int32), last, batch_dims=last)
        indices = b.cast(b.AddV2(indices, site.offset("n", indices.dtype)), indices.dtype)
        values, indices = (all_gather(b, v, site.axes["n"], last) for v in (values, indices))
        _, winners = site.apply({0: _without_nan(b, values, indices, k)}, sorted=True)
        winners = b.cast(winners, tf.int32)
        return [b.GatherV2(v, winners, last, batch_dims=last) for v in (values, indices)]

    whole = "" if _picks_few(k, size) and KEEPS_ORDER not in node.attrs else "n"
    return Rule("...n->..._,..._", whole=whole, reduction=None, lower=lower)


def _picks_few(k: int | None, size: int | None) -> bool:
    """If most items are picked, as in a sort, candidates save nothing over moving the axes."""
    return bool(k and size and 2 * k < size)


@rule("ApproxTopK")
def approximate_top_k(node: Node) -> Rule:
    """Along a sharded dimension it is the exact top k, which meets any target for the recall."""
    x, k = node.inputs[0], node.attrs["k"]
    dim = node.attrs["reduction_dimension"] % x.rank

    def exactly(b: Builder, node: Node, x: Value) -> list[Value]:
        last = x.rank - 1
        if node.attrs["is_max_k"]:
            values, indices = b.TopKV2(swap_dims(b, x, dim, last), k)
        else:
            negated, indices = b.TopKV2(swap_dims(b, b.Neg(x), dim, last), k)
            values = b.Neg(negated)
        return [swap_dims(b, result, dim, last) for result in (values, indices)]

    picked = letters(x.rank, [dim], "_")
    mapping = f"{letters(x.rank)}->{picked},{picked}"
    # Without `aggregate_to_topk` the op returns all its candidates, of which there may be more.
    if node.output.sizes[dim] != k or not _picks_few(k, x.sizes[dim]):
        return Rule(mapping, whole=LETTERS[dim])
    return Rule(mapping, reduction=None, awkward=LETTERS[dim], decompose=exactly)


def _without_nan(b: Builder, x: Value, places: Value, k: int) -> Value:
    """Replaces each NaN by a number that ranks as it does in the CPU's kernel.

    That kernel starts its heap with the first k items, and every comparison with NaN is false. So a
    NaN among those is never pushed out, and a later one never gets in.
    """
    if not x.dtype.is_floating:
        return x
    best, worst = (b.const(identity(reduction, x.dtype), x.dtype) for reduction in ("Min", "Max"))
    return b.SelectV2(b.IsNan(x), b.SelectV2(b.Less(places, k), best, worst) if k > 1 else worst, x)


def _in_top_k(b: Builder, node: Node, scores: Value, targets: Value, *k: Value) -> Value:
    """False for a target out of range, and in a row with a score that is not finite."""
    classes = scores.sizes[1]
    is_target = b.Equal(b.ExpandDims(targets, 1), b.iota(classes, 1, 2, targets.dtype))
    # Zero times a score that is not finite is NaN, so one sum finds both.
    own = b.Sum(b.SelectV2(is_target, scores, b.Mul(scores, 0)), 1)
    better = b.Sum(b.cast(b.Greater(scores, b.ExpandDims(own, 1)), tf.int32), 1)
    exists = b.LogicalAnd(b.GreaterEqual(targets, 0), b.Less(targets, classes))
    is_near = b.Less(b.cast(better, targets.dtype), k[0] if k else node.attrs["k"])
    return b.LogicalAnd(b.LogicalAnd(exists, b.IsFinite(own)), is_near)


register_rule("InTopK InTopKV2", Rule("bc,b->b", awkward="c", decompose=_in_top_k))
register_rule("NthElement", Rule("..._->...", padding={0: 0}))


def _count_below(site: Site) -> list[Value] | Value:
    """An item's place in a sorted row is the sum of its places in the row's blocks."""
    if "n" not in site.axes:
        return site.apply()
    b, dtype = site.b, site.node.output.dtype
    (places,) = site.apply({0: site.masked(0, identity("Min", site.inputs[0].dtype), "n")})
    left = b.Sub(site.factors.sizes["n"], site.offset("n", dtype))
    return b.cast(b.Minimum(places, b.Maximum(left, 0)), dtype)


@rule("LowerBound UpperBound")
def search_sorted(node: Node) -> Rule:
    """The sorted items are gathered if the number of counts to add up could be far larger."""
    return Rule("bn,bm->bm", whole="n" if node.output.sizes[1] is None else "", lower=_count_below)
