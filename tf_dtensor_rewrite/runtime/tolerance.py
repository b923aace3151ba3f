"""Tells an error from rounding, for `dr.check`.

A value is judged by its own size, so that a gradient of 1e-7 that is four times too small fails.
But the sum 1 + 1e-7 - 1 is as small, and may honestly come out as 0 in another order. The two are
told apart by experiment: the unsharded function runs again with the operands of its sums moved by
one rounding step, and the distance by which a result moves is the noise that it may have.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor

_NOISE_MARGIN = 8
"""How many times the measured noise an error may be. Few runs are made to measure it."""

# Parts of the names of the ops in which digits can cancel.
_SUMMING = (
    *("Add", "Sub", "Sum", "sum", "Mean", "MatMul", "Conv", "Pool", "Softmax", "Norm", "Grad"),
    *("FFT", "Solve", "Inverse", "Determinant", "Log"),
)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The `rtol` and `atol` of `dr.check`."""

    rtol: float | None
    atol: float | None

    def difference(self, got: Any, wanted: Any, start: Any = None, noise: float = 0.0) -> str:
        """How a value differs from the unsharded one, on any device. Empty if it does not.

        Args:
            start: For a variable, its value before the call.
            noise: How far rounding moves the unsharded value.
        """
        wanted = np.asarray(wanted)
        if tuple(got.shape) != wanted.shape:
            return f"its shape is {list(got.shape)} sharded and {list(wanted.shape)} unsharded"
        blocks = [(got, (slice(0, None),) * wanted.ndim)]
        if isinstance(got, ShardedTensor):
            boxes = got.layout.blocks(wanted.shape)
            blocks = list(zip(got.shards, (boxes[index] for index in got.layout.mesh.local)))
        limit = self._limit(wanted, start, noise)
        for block, box in blocks:
            ours, theirs = np.asarray(block), np.asarray(wanted[box])
            if limit is None:
                same = ours == theirs
            else:
                same = np.isclose(ours.astype(complex), theirs.astype(complex), 0, limit, True)
            if not np.all(same):
                at = tuple(np.argwhere(~np.asarray(same))[0])
                index = [int(part.start + i) for part, i in zip(box, at)]
                return f"at {index} it is {ours[at]} sharded and {theirs[at]} unsharded"
        return ""

    def _limit(self, wanted: np.ndarray, start: Any, noise: float) -> float | None:
        """The largest error allowed, or None for a dtype that does not round."""
        dtype = tf.as_dtype(wanted.dtype).real_dtype
        if not dtype.is_floating:
            return None
        epsilon = _epsilon(dtype)
        rtol = epsilon**0.5 if self.rtol is None else self.rtol
        size = _largest(wanted)
        # An update may be wrong through and through, and still be small beside the variable.
        change = min(size, distance(start, wanted))
        relative = rtol * change + min(rtol, 2 * epsilon) * size
        if self.atol is not None:
            return relative + self.atol
        return min(relative + _NOISE_MARGIN * noise, rtol * size + epsilon**0.75)


def distance(value: Any, wanted: Any) -> float:
    """The largest finite difference between two values. Infinite if they cannot be compared."""
    if value is None or tuple(value.shape) != tuple(wanted.shape):
        return np.inf
    with np.errstate(invalid="ignore"):
        return _largest(np.asarray(value).astype(complex) - np.asarray(wanted).astype(complex))


def _largest(array: np.ndarray) -> float:
    sizes = np.abs(array.astype(complex))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def _epsilon(dtype: tf.DType) -> float:
    return float(np.spacing(dtype.real_dtype.as_numpy_dtype(1)))


def with_rounding_noise(graph: Graph) -> Graph:
    """A copy of a graph in which each operand of a sum is off by up to one rounding step."""

    def perturbed(b: Builder, value: Value) -> Value:
        if not (value.dtype.is_floating or value.dtype.is_complex):
            return value
        uniform = b.RandomUniform(b.Shape(value), dtype=tf.float64)
        factor = b.AddV2(b.Mul(b.Sub(uniform, 0.5), 2 * _epsilon(value.dtype)), 1.0)
        return b.Mul(value, b.cast(factor, value.dtype))

    def visit(b: Builder, node: Node) -> None:
        if any(part in node.op for part in _SUMMING):
            node.inputs = [perturbed(b, value) for value in node.inputs]

    return rewrite_nodes(graph.copy(), visit)
