"""Builds ops that bound the magnitude of a graph's values, without computing those values.

    s = MatMul(q, k); t = Mul(s, 0.125)      ->      |t| <= depth * max|q| * max|k| * 0.125

A bound is a float32 scalar. It is NaN or infinite if the value may hold a NaN or an infinity.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives.abstract import ALL_GATHER
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ops import PRODUCTS, VIEWS
from tf_dtensor_rewrite.rules import rule_for

MOVES = VIEWS | {"BroadcastTo", "Cast", "Identity", "Neg", "Tile", "Transpose"}
"""Ops each of whose items has the magnitude of one item of their first operand."""


class Unbounded(Exception):
    """No bound is known for an op's results."""


class Bounds:
    """Adds each bound to a builder when it is first asked for."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self.of: Callable[[Value], Value] = functools.cache(self._checked)

    def _checked(self, value: Value) -> Value:
        """The bound, or NaN where the value could overflow its dtype."""
        bound = self._derive(value)
        if value.dtype != tf.float16:
            return bound
        return self._b.SelectV2(self._b.Less(bound, float(tf.float16.max)), bound, np.nan)

    def _derive(self, value: Value) -> Value:
        b, node = self._b, value.node
        if value.const is not None and not value.dtype.is_complex:
            return b.const(np.abs(value.const.astype(np.float32)).max(), tf.float32)
        if value.dtype.is_bool:
            return b.const(1.0)
        if node is None or node.op in (ALL_GATHER, "Slice"):
            return self._measure(value)
        if node.op in MOVES:
            return self.of(node.inputs[0])
        if node.op == "Softmax":  # A masked logit may be infinite. `masks.py` checks the others.
            return b.const(1.0)
        if node.op in ("Sigmoid", "Tanh"):
            return b.AddV2(nan_unless_finite(b, self.of(node.inputs[0])), 1.0)
        if node.op in ("Add", "AddV2", "AddN", "Sub", "SelectV2"):
            terms = node.inputs[1:] if node.op == "SelectV2" else node.inputs
            return b.AddN([self.of(term) for term in terms])
        if node.op == "TanhGrad":
            return b.Mul(self.of(node.inputs[0]), self.of(node.inputs[1]))
        if node.op in ("Div", "RealDiv") and (divisor := node.inputs[1].const) is not None:
            return b.RealDiv(self.of(node.inputs[0]), float(np.abs(divisor).min()))
        if node.op in ("Mul", "Sum", *PRODUCTS):
            factors = node.inputs[:1] if node.op == "Sum" else node.inputs
            return functools.reduce(b.Mul, map(self.of, factors), b.const(float(_terms(node))))
        raise Unbounded(node.op)

    def _measure(self, value: Value) -> Value:
        """The largest magnitude. The mean is there for its NaNs, which a maximum may drop."""
        if value.dtype.is_complex:
            raise Unbounded(value.dtype.name)
        b, dims = self._b, list(range(value.rank))
        extremes = [b.op(op, value, b.const(dims, tf.int32)) for op in ("Max", "Min", "Mean")]
        high, low, mean = (b.cast(each, tf.float32) for each in extremes)
        return b.AddV2(b.Maximum(high, b.Neg(low)), nan_unless_finite(b, mean))


def nan_unless_finite(b: Builder, x: Value) -> Value:
    """Zero for a finite number. Grappler would replace `x * 0` by zero for any other too."""
    return b.Sub(x, x)


def _terms(node: Node) -> int:
    """How many terms are added up for each item of an op's result."""
    if (found := rule_for(node)) is None:
        raise Unbounded(node.op)
    return math.prod(found[1].sizes.get(factor, 1) for factor in found[1].reduced[0])
