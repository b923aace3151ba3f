"""Philox-4x32-10, TensorFlow's generator, in ordinary integer ops.

It turns a key of two 32-bit words and a counter of four into four random words. The kernels count
upwards from one counter. Written like this, the counters may be any tensor.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Value

_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)

FLOATS = {
    tf.float32: (tf.uint32, 0x7FFFFF, 0x3F800000),
    tf.bfloat16: (tf.uint16, 0x7F, 0x3F80),
    tf.float16: (tf.uint16, 0x3FF, 0x3C00),
}
"""For each float that one word gives: the integer of its width, its mantissa's bits, and 1.0's."""


def words_after(b: Builder, key: Value, counter: Value, steps: Value) -> list[Value]:
    """The four words of each counter that lies some steps after a stateless op's own.

    Args:
        key, counter: The op's operands, which are uint64 vectors with the low half first.
    """
    low, high = b.Unpack(b.Slice(counter, [0], [2]), num=2)
    lows = b.AddV2(low, b.cast(steps, tf.uint64))
    highs = b.AddV2(high, b.cast(b.Less(lows, low), tf.uint64))
    return philox(b, halves(b, b.reshape(key, ())), halves(b, lows) + halves(b, highs))


def philox(b: Builder, key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Four random words from a key of two words and a counter of four."""
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            halves(b, b.Mul(b.cast(word, tf.uint64), multiplier))
            for word, multiplier in zip(counter[::2], _MULTIPLIERS)
        )
        first = b.BitwiseXor(b.BitwiseXor(high1, counter[1]), key[0])
        third = b.BitwiseXor(b.BitwiseXor(high0, counter[3]), key[1])
        counter = [first, low1, third, low0]
        key = [b.AddV2(word, step) for word, step in zip(key, _KEY_STEPS)]
    return list(counter)


def halves(b: Builder, wide: Value) -> list[Value]:
    """The low and the high word of a uint64."""
    return [b.cast(wide, tf.uint32), b.cast(b.RightShift(wide, 32), tf.uint32)]


def unit_float(b: Builder, word: Value, dtype: tf.DType) -> Value:
    """A float in [0, 1): one in [1, 2) that has the word's low bits as its mantissa, less 1."""
    integer, mantissa, one = FLOATS[dtype]
    pattern = b.cast(b.BitwiseOr(b.BitwiseAnd(word, mantissa), one), integer)
    return b.Sub(b.Bitcast(pattern, type=dtype), 1)
