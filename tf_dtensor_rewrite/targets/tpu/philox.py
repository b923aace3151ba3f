"""Keeps the numbers of stateless random ops, which XLA's own kernels would change.

The common ops are spelt out as TensorFlow's CPU kernels compute them: Philox-4x32-10 in integer
arithmetic, then a conversion of its bits. The host runs the others.
"""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ops import COMPILED, is_stateless_random

_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SEEDING_KEY = (0x3EC8F720, 0x02461E29)
_SEEDING = "StatelessRandomGetKeyCounter"

# For each float: the integer of its width, the bits of its mantissa, and the bits of 1.0.
_FLOATS = {
    tf.float32: (tf.uint32, 0x7FFFFF, 0x3F800000),
    tf.bfloat16: (tf.uint16, 0x7F, 0x3F80),
    tf.float16: (tf.uint16, 0x3FF, 0x3C00),
}
_WORDS = (tf.int32, tf.uint32)


def differs_under_xla(node: Node) -> bool:
    """Whether this is a stateless random op that cannot be spelt out."""
    return _means_the_cpus(node) and not can_spell_out(node)


def can_spell_out(node: Node) -> bool:
    dtypes, _ = _DISTRIBUTIONS.get(node.op, ((), None))
    is_known = node.attrs.get("dtype") in dtypes and node.output.is_static
    return _means_the_cpus(node) and (is_known or node.op == _SEEDING)


def _means_the_cpus(node: Node) -> bool:
    """In a function with `jit_compile=True`, XLA's numbers are the right ones."""
    return is_stateless_random(node.op) and COMPILED not in node.attrs


def spell_out(b: Builder, node: Node) -> list[Value]:
    if node.op == _SEEDING:
        seeds = b.Unpack(b.cast(b.cast(node.inputs[0], tf.int64), tf.uint64), num=2)
        key = [b.const(word, tf.uint32) for word in _SEEDING_KEY]
        mix = _philox(b, key, [word for seed in seeds for word in _words(b, seed)])
        return [b.Pack([_joined(b, *mix[:2])]), b.Pack([0, _joined(b, *mix[2:])])]
    size = node.output.size
    low, high = b.Unpack(cut(b, node.inputs[2], {0: range(2)}), num=2)
    lows = b.AddV2(low, b.cast(b.iota(math.ceil(size / 4)), tf.uint64))
    highs = b.AddV2(high, b.cast(b.Less(lows, low), tf.uint64))
    key = _words(b, b.reshape(node.inputs[1], ()))
    bits = _philox(b, key, _words(b, lows) + _words(b, highs))
    samples = b.reshape(b.Pack(_DISTRIBUTIONS[node.op][1](b, node, bits), axis=1), [None])
    return [b.reshape(cut(b, samples, {0: range(size)}), node.output.sizes)]


def _philox(b: Builder, key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Four random words from a key of two words and a counter of four."""
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _words(b, b.Mul(b.cast(word, tf.uint64), multiplier))
            for word, multiplier in zip(counter[::2], _MULTIPLIERS)
        )
        first = b.BitwiseXor(b.BitwiseXor(high1, counter[1]), key[0])
        third = b.BitwiseXor(b.BitwiseXor(high0, counter[3]), key[1])
        counter = [first, low1, third, low0]
        key = [b.AddV2(word, step) for word, step in zip(key, _KEY_STEPS)]
    return list(counter)


def _words(b: Builder, wide: Value) -> list[Value]:
    """The low and the high half of a uint64."""
    return [b.cast(wide, tf.uint32), b.cast(b.RightShift(wide, 32), tf.uint32)]


def _joined(b: Builder, low: Value, high: Value) -> Value:
    return b.BitwiseOr(b.cast(low, tf.uint64), b.LeftShift(b.cast(high, tf.uint64), 32))


def _unit(b: Builder, bits: Value, dtype: tf.DType) -> Value:
    """A float in [0, 1): one in [1, 2) that has the low bits as its mantissa, less 1."""
    integer, mantissa, one = _FLOATS[dtype]
    pattern = b.cast(b.BitwiseOr(b.BitwiseAnd(bits, mantissa), one), integer)
    return b.Sub(b.Bitcast(pattern, type=dtype), 1)


def _uniform(b: Builder, node: Node, bits: list[Value]) -> list[Value]:
    return [_unit(b, word, node.output.dtype) for word in bits]


def _normal(b: Builder, node: Node, bits: list[Value]) -> list[Value]:
    """The Box-Muller transform of each pair of words."""
    samples = []
    for first, second in (bits[:2], bits[2:]):
        radius = b.Sqrt(b.Mul(-2, b.Log(b.Maximum(_unit(b, first, tf.float32), 1e-7))))
        angle = b.Mul(2 * math.pi, _unit(b, second, tf.float32))
        samples += [b.Mul(b.Sin(angle), radius), b.Mul(b.Cos(angle), radius)]
    return [b.cast(sample, node.output.dtype) for sample in samples]


def _any_integer(b: Builder, node: Node, bits: list[Value]) -> list[Value]:
    return [b.cast(word, node.output.dtype) for word in bits]


def _bounded_integer(b: Builder, node: Node, bits: list[Value]) -> list[Value]:
    low, high = (b.cast(bound, tf.uint32) for bound in node.inputs[4:])
    return _any_integer(b, node, [b.AddV2(low, b.FloorMod(w, b.Sub(high, low))) for w in bits])


_Distribution = Callable[[Builder, Node, list[Value]], list[Value]]
_DISTRIBUTIONS: dict[str, tuple[Sequence[tf.DType], _Distribution]] = {
    "StatelessRandomUniformV2": (list(_FLOATS), _uniform),
    "StatelessRandomNormalV2": (list(_FLOATS), _normal),
    "StatelessRandomUniformFullIntV2": (_WORDS, _any_integer),
    "StatelessRandomUniformIntV2": (_WORDS, _bounded_integer),
}
