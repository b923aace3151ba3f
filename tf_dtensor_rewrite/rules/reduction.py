"""Ops that reduce over some dimensions."""

import math

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block, mask_padding
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site

_REDUCTIONS = {"Sum": "Add", "Prod": "Mul", "Max": "Max", "Min": "Min", "Any": "Any", "All": "All"}
_SHORT_FLOATS = (tf.bfloat16, tf.float16)


def reduced_dims(node: Node) -> list[int] | None:
    """The dimensions that operand 1 names, if it is a constant."""
    axes, rank = node.inputs[1].const, node.inputs[0].rank
    return None if axes is None else sorted({a % rank for a in axes.ravel().tolist() if rank})


@rule("Sum Prod Max Min Any All Mean EuclideanNorm")
def reduce(node: Node) -> Rule | None:
    if (dims := reduced_dims(node)) is None:
        return None
    rank = node.inputs[0].rank
    mapping = f"{letters(rank)}->{letters(rank, dims, '_' if node.attrs['keep_dims'] else '')}"
    reduced = "".join(LETTERS[dim] for dim in dims)
    if node.op == "EuclideanNorm":
        whole = reduced if node.output.dtype.is_integer else ""
        return Rule(mapping, whole=whole, awkward=reduced, decompose=_norm)
    if node.op == "Mean" or (node.op == "Sum" and node.output.dtype in _SHORT_FLOATS):
        linear = (0,) if node.output.dtype in (tf.float32, tf.float64) else ()
        return Rule(mapping, linear=linear, awkward=reduced, decompose=_wide_sum)
    return Rule(mapping, reduction=_REDUCTIONS[node.op], linear=(0,) if node.op == "Sum" else ())


def _wide_sum(b: Builder, node: Node, x: Value, axes: Value) -> Value:
    """A sum or a mean whose partial sums are wide enough not to round or overflow."""
    wide = tf.float32 if x.dtype in _SHORT_FLOATS else x.dtype
    if x.dtype.is_integer:
        wide = tf.uint64 if x.dtype.is_unsigned else tf.int64
    total = b.Sum(b.cast(x, wide), axes, keep_dims=node.attrs["keep_dims"])
    if node.op == "Mean":
        sizes = [x.sizes[dim] for dim in reduced_dims(node) or ()]
        least = int(wide.is_integer)  # TensorFlow's mean of no integers is 0.
        if None in sizes:
            count = b.Prod(b.GatherV2(b.Shape(x, out_type=tf.int64), reduced_dims(node), 0), 0)
            count = b.cast(b.Maximum(count, least), wide)
        else:
            count = b.const(max(math.prod(sizes), least), wide)
        total = b.Div(total, count)
    return b.cast(total, x.dtype)


def _norm(b: Builder, node: Node, x: Value, axes: Value) -> Value:
    squares = b.Mul(x, b.Conj(x) if x.dtype.is_complex else x)
    return b.Sqrt(b.Sum(squares, axes, keep_dims=node.attrs["keep_dims"]))


register_rule("L2Loss", "...->")
register_rule("IsotonicRegression", Rule("..._->..._,..._", padding={0: 0}))


def _histogram(site: Site) -> Value:
    """Every value lands in some bin. So the padding is counted in the first, then subtracted."""
    b, (values, layout, shape), dtype = site.b, site.blocks[0], site.node.output.dtype
    lowest, _ = b.Unpack(site.inputs[1], num=2)
    (counts,) = site.apply({0: site.masked(0, lowest)})
    if not layout.uneven_dims(shape):
        return counts
    is_padding = mask_padding(
        b, Block(b.Fill(b.shape(values), b.const(0, dtype)), layout, shape), 1
    )
    padding = b.Sum(is_padding, list(range(len(shape))))
    return b.TensorScatterSub(counts, [[0]], b.ExpandDims(padding, 0))


register_rule("HistogramFixedWidth", Rule("...->_", lower=_histogram))
