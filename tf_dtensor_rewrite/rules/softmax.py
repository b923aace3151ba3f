"""Softmax and cross-entropy. With sharded classes, only a number or two a row is communicated."""

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule


def _exponentials(b: Builder, logits: Value) -> tuple[Value, Value, Value]:
    """The logits less their largest, the exponentials of those, and each row's sum of these."""
    wide = b.cast(logits, tf.float32) if logits.dtype.size < 4 else logits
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


def sparse_cross_entropy(b: Builder, node: Node, logits: Value, labels: Value) -> list[Value]:
    classes = logits.sizes[1]
    # Looking the labels up in a table of the classes raises on a bad one, as the kernel does.
    table = b.Range(b.const(0, labels.dtype), classes, 1)
    labels = b.GatherV2(table, labels, 0)
    is_label = b.Equal(b.ExpandDims(labels, 1), b.Range(b.const(0, labels.dtype), classes, 1))
    shifted, exponentials, total = _exponentials(b, logits)
    picked = b.Sum(b.SelectV2(is_label, shifted, np.zeros(())), -1)
    loss = b.Sub(b.Log(b.Squeeze(total, squeeze_dims=[1])), picked)
    gradient = b.Sub(b.RealDiv(exponentials, total), b.cast(is_label, shifted.dtype))
    return [b.cast(loss, logits.dtype), b.cast(gradient, logits.dtype)]


register_rule("Softmax LogSoftmax", Rule("...c->...c", awkward="c", decompose=softmax))
register_rule(
    "SparseSoftmaxCrossEntropyWithLogits",
    Rule("bc,b->b,bc", padding={1: 0}, awkward="c", decompose=sparse_cross_entropy),
)


@rule("SoftmaxCrossEntropyWithLogits")
def dense_cross_entropy(node: Node) -> Rule | None:
    if node.inputs[0].shape != node.inputs[1].shape:
        return None
    return Rule("bc,bc->b,bc", awkward="c", decompose=cross_entropy)
