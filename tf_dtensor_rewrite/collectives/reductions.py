"""Turns the terms of a reduction into ones that TensorFlow's collective kernels reduce correctly.

The kernels add, multiply and compare float16, float32, float64 and int64. On CPUs they also take
bfloat16 and int32, which on GPUs they refuse at run time. Other terms are widened:

    any(bool)      ->      cast(max(cast(terms, float16)), bool)

Integers wrap around, so a sum or a product that is cast back is the same as a narrow one.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Value

_WIDENED = {tf.bool: tf.float16}
_WIDENED |= dict.fromkeys([tf.int8, tf.uint8, tf.int16, tf.uint16], tf.int32)
_WIDENED |= dict.fromkeys([tf.uint32, tf.uint64], tf.int64)
_WIDENED_ON_GPUS = {tf.bfloat16: tf.float32, tf.int32: tf.int64}
_REDUCIBLE = (tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)
_EXTREMES = ("Max", "Min")


@dataclasses.dataclass(frozen=True)
class Reduction:
    """One of "Add", "Mul", "Max", "Min", "Any" and "All", over terms of a dtype."""

    name: str
    dtype: tf.DType
    on_gpus: bool

    @property
    def has_kernel(self) -> bool:
        """Whether a kernel can do it. If not, each device must collect all the terms."""
        if self.dtype.is_complex:
            return self.name == "Add"
        if self.dtype == tf.uint64:
            return self.name not in _EXTREMES  # As int64, the largest numbers are negative.
        return self._kernel_dtype in _REDUCIBLE

    @property
    def attrs(self) -> dict[str, str]:
        """The attributes of the kernel."""
        return {
            "merge_op": {"Any": "Max", "All": "Min"}.get(self.name, self.name),
            "final_op": "Id",
        }

    def encode(self, b: Builder, term: Value) -> Value:
        """The operand of the kernel. For a sum, its first dimension is the term's."""
        if self.dtype.is_complex:
            return b.Bitcast(term, type=self.dtype.real_dtype)
        term = b.cast(term, self._kernel_dtype)
        if not self._loses_nans:
            return term
        flag = b.cast(b.IsNan(term), term.dtype)
        return b.Pack([term, flag if self.name == "Max" else b.Neg(flag)])

    def decode(self, b: Builder, reduced: Value) -> Value:
        """The result, from the output of the kernel."""
        if self.dtype.is_complex:
            return b.Bitcast(reduced, type=self.dtype)
        if self._loses_nans:
            extreme, flag = b.Unpack(reduced, num=2)
            reduced = b.SelectV2(b.Equal(flag, 0), extreme, np.nan)
        return b.cast(reduced, self.dtype)

    @property
    def _kernel_dtype(self) -> tf.DType:
        dtype = _WIDENED.get(self.dtype, self.dtype)
        return _WIDENED_ON_GPUS.get(dtype, dtype) if self.on_gpus else dtype

    @property
    def _loses_nans(self) -> bool:
        """NCCL's max and min skip a NaN, so a flag that says where one was is reduced as well."""
        return self.on_gpus and self.dtype.is_floating and self.name in _EXTREMES
