"""Softmax and cross-entropy. With sharded classes, only a number or two a row is communicated."""

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives.abstract import all_reduce
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.indexing import BY_EXAMPLE, local_indices
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site, run_on_blocks
from tf_dtensor_rewrite.targets.traits import traits_of

_MANY_LOGITS = 1 << 15
"""From here on, the ops for sharded classes also beat the CPU's kernel on whole rows."""


def _wide(b: Builder, logits: Value) -> Value:
    return b.cast(logits, tf.float32) if logits.dtype.size < 4 else logits


def _exponentials(b: Builder, logits: Value) -> tuple[Value, Value, Value]:
    """The logits less their largest, the exponentials of those, and each row's sum of these."""
    wide = _wide(b, logits)
    shifted = b.Sub(wide, b.Max(wide, -1, keep_dims=True))
    exponentials = b.Exp(shifted)
    return shifted, exponentials, b.Sum(exponentials, -1, keep_dims=True)


def softmax(b: Builder, node: Node, logits: Value) -> Value:
    shifted, exponentials, total = _exponentials(b, logits)
    if node.op == "LogSoftmax":
        return b.cast(b.Sub(shifted, b.Log(total)), logits.dtype)
    return b.cast(b.Mul(exponentials, b.Reciprocal(total)), logits.dtype)


def cross_entropy(b: Builder, node: Node, logits: Value, labels: Value) -> list[Value]:
    shifted, exponentials, total = _exponentials(b, logits)
    labels = b.cast(labels, shifted.dtype)
    loss = b.Sum(b.Mul(labels, b.Sub(b.Log(total), shifted)), -1)
    gradient = b.Sub(b.RealDiv(exponentials, total), labels)
    return [b.cast(loss, logits.dtype), b.cast(gradient, logits.dtype)]


def _sparse_cross_entropy(site: Site) -> list[Value]:
    is_slow = traits_of(site.mesh).has_slow_cross_entropy and site.inputs[0].size >= _MANY_LOGITS
    if "c" not in site.axes and not (is_slow and "c" in site.factors.sizes):
        return run_on_blocks(site)
    b, axes, dtype = site.b, site.axes.get("c", ()), site.node.output.dtype
    logits, labels = _wide(b, site.masked(0, -np.inf, "c")), site.masked(1, 0)
    largest = all_reduce(b, b.Max(logits, 1, keep_dims=True), axes, "Max")
    exponentials = b.Exp(b.Sub(logits, largest))

    columns, is_here = local_indices(site, labels, "c", check=False)
    rows = b.Range(b.const(0, columns.dtype), b.cast(b.Size(labels), columns.dtype), 1)
    places = b.Pack([rows, b.SelectV2(is_here, columns, 0)], axis=1)
    by_row = {BY_EXAMPLE: True}  # This lets the rows be split in time.
    shifted = b.Sub(b.GatherNd(logits, places, **by_row), b.Squeeze(largest, squeeze_dims=[1]))
    own = b.SelectV2(is_here, shifted, 0)
    total, picked = b.Unpack(all_reduce(b, b.Pack([b.Sum(exponentials, 1), own]), axes), num=2)
    total = b.AddV2(total, _check_labels(site, labels, total.dtype))

    shares = b.Mul(exponentials, b.ExpandDims(b.Reciprocal(total), 1))
    gradient = b.TensorScatterAdd(shares, places, b.Neg(b.cast(is_here, total.dtype)), **by_row)
    return [b.cast(b.Sub(b.Log(total), picked), dtype), b.cast(gradient, dtype)]


def _check_labels(site: Site, labels: Value, dtype: tf.DType) -> Value:
    """Zero for a good label. A bad one is left to the kernel: it raises, or off the CPU gives NaN.

    The kernel sees one class, unless it is about to raise and must tell how many there are.
    """
    b, classes = site.b, site.factors.sizes["c"]
    is_bad = b.LogicalOr(b.Less(labels, 0), b.GreaterEqual(labels, classes))
    raises = traits_of(site.mesh).raises_on_bad_index
    width = b.SelectV2(b.Any(is_bad, 0), classes, 1) if raises else b.const(1)
    zeros = b.Fill(b.ConcatV2([b.shape(labels), b.ExpandDims(width, 0)], 0), b.const(0, dtype))
    return b.SparseSoftmaxCrossEntropyWithLogits(zeros, b.SelectV2(is_bad, labels, 0))[0]


register_rule("Softmax LogSoftmax", Rule("...c->...c", awkward="c", decompose=softmax))
register_rule(
    "SparseSoftmaxCrossEntropyWithLogits",
    Rule("bc,b->b,bc", reduction=None, padding={1: 0}, lower=_sparse_cross_entropy),
)


@rule("SoftmaxCrossEntropyWithLogits")
def dense_cross_entropy(node: Node) -> Rule | None:
    if node.inputs[0].shape != node.inputs[1].shape:
        return None
    return Rule("bc,bc->b,bc", awkward="c", decompose=cross_entropy)
