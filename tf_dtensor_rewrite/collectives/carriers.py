"""Reinterprets a value's bits as a dtype that TensorFlow's collective kernels take: its carrier.

Gathers, all-to-alls and broadcasts only move bits, so bfloat16 can travel as float16, and a pair of
booleans as one float16. The four carriers are those that every implementation takes, NCCL included.
"""

import math

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import resize
from tf_dtensor_rewrite.graph import Builder, Value

_NATIVE = (tf.float16, tf.float32, tf.float64, tf.int64)
_ONE_BYTE = (tf.bool, tf.int8, tf.uint8)

# int32 is among these since a GPU keeps it in host memory, out of NCCL's reach.
_SAME_BITS = dict.fromkeys([tf.bfloat16, tf.int16, tf.uint16], tf.float16)
_SAME_BITS |= dict.fromkeys([tf.int32, tf.uint32], tf.float32)
_SAME_BITS |= dict.fromkeys([tf.uint64, tf.complex64, tf.complex128], tf.float64)


def has_carrier(dtype: tf.DType) -> bool:
    """Whether `pack` takes the dtype. Strings and handles have no fixed bits."""
    return dtype in _NATIVE or dtype in _SAME_BITS or dtype in _ONE_BYTE


def pack(b: Builder, value: Value) -> Value:
    """The same bits in a dtype that kernels take. The first dimension stays as it is."""
    if value.dtype in _NATIVE:
        return value
    if value.dtype in _SAME_BITS:
        return b.Bitcast(value, type=_SAME_BITS[value.dtype])
    rows, width = value.sizes[0], math.prod(value.sizes[1:])
    even = resize(b, b.reshape(to_bytes(b, value), [rows, width]), 1, width + width % 2)
    return b.Bitcast(b.reshape(even, [rows, even.sizes[1] // 2, 2]), type=tf.float16)


def unpack(b: Builder, packed: Value, like: Value) -> Value:
    """Undoes `pack(like)`. The number of rows may have changed on the way."""
    if like.dtype in _NATIVE:
        return packed
    if like.dtype in _SAME_BITS:
        return b.Bitcast(packed, type=like.dtype)
    rows, pairs = packed.sizes
    even = b.reshape(b.Bitcast(packed, type=tf.uint8), [rows, 2 * pairs])
    exact = resize(b, even, 1, math.prod(like.sizes[1:]))
    return from_bytes(b, b.reshape(exact, [rows, *like.sizes[1:]]), like.dtype)


def to_bytes(b: Builder, value: Value) -> Value:
    """The bytes of each number, along a new last dimension if there are several."""
    return b.cast(value, tf.uint8) if value.dtype == tf.bool else b.Bitcast(value, type=tf.uint8)


def from_bytes(b: Builder, data: Value, dtype: tf.DType) -> Value:
    return b.cast(data, dtype) if dtype == tf.bool else b.Bitcast(data, type=dtype)
