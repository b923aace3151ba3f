"""Keeps the numbers of stateless random ops, which XLA's own kernels would change.

The common ops are spelled out as TensorFlow's CPU kernels compute them: Philox-4x32-10 in integer
arithmetic, then a conversion of its bits. The host runs the others.
"""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ops import COMPILED, is_stateless_random
from tf_dtensor_rewrite.rules.philox import FLOATS, halves, philox, unit_float, words_after

_SEEDING_KEY = (0x3EC8F720, 0x02461E29)
_SEEDING = "StatelessRandomGetKeyCounter"

_WORDS = (tf.int32, tf.uint32)


def differs_under_xla(node: Node) -> bool:
    """Whether this is a stateless random op that cannot be spelled out."""
    return _needs_cpu_numbers(node) and not can_spell_out(node)


def can_spell_out(node: Node) -> bool:
    dtypes, _ = _DISTRIBUTIONS.get(node.op, ((), None))
    is_known = node.attrs.get("dtype") in dtypes and node.output.is_static
    return _needs_cpu_numbers(node) and (is_known or node.op == _SEEDING)


def _needs_cpu_numbers(node: Node) -> bool:
    """In a function with `jit_compile=True`, XLA's numbers are the right ones."""
    return is_stateless_random(node.op) and COMPILED not in node.attrs


def spell_out(b: Builder, node: Node) -> list[Value]:
    """The op's results, from integer and float ops that mean the same in XLA."""
    if node.op == _SEEDING:
        seeds = b.Unpack(b.cast(b.cast(node.inputs[0], tf.int64), tf.uint64), num=2)
        key = [b.const(word, tf.uint32) for word in _SEEDING_KEY]
        mix = philox(b, key, [word for seed in seeds for word in halves(b, seed)])
        return [b.Pack([_joined(b, *mix[:2])]), b.Pack([0, _joined(b, *mix[2:])])]
    size = node.output.size
    bits = words_after(b, node.inputs[1], node.inputs[2], b.iota(math.ceil(size / 4)))
    samples = b.reshape(b.Pack(_DISTRIBUTIONS[node.op][1](b, node, bits), axis=1), [None])
    return [b.reshape(cut(b, samples, {0: range(size)}), node.output.sizes)]


def _joined(b: Builder, low: Value, high: Value) -> Value:
    return b.BitwiseOr(b.cast(low, tf.uint64), b.LeftShift(b.cast(high, tf.uint64), 32))


def _uniform(b: Builder, node: Node, bits: list[Value]) -> list[Value]:
    return [unit_float(b, word, node.output.dtype) for word in bits]


def _normal(b: Builder, node: Node, bits: list[Value]) -> list[Value]:
    """The Box-Muller transform of each pair of words."""
    samples = []
    for first, second in (bits[:2], bits[2:]):
        radius = b.Sqrt(b.Mul(-2, b.Log(b.Maximum(unit_float(b, first, tf.float32), 1e-7))))
        angle = b.Mul(2 * math.pi, unit_float(b, second, tf.float32))
        samples += [b.Mul(b.Sin(angle), radius), b.Mul(b.Cos(angle), radius)]
    return [b.cast(sample, node.output.dtype) for sample in samples]


def _any_integer(b: Builder, node: Node, bits: list[Value]) -> list[Value]:
    return [b.cast(word, node.output.dtype) for word in bits]


def _bounded_integer(b: Builder, node: Node, bits: list[Value]) -> list[Value]:
    low, high = (b.cast(bound, tf.uint32) for bound in node.inputs[4:])
    return _any_integer(b, node, [b.AddV2(low, b.FloorMod(w, b.Sub(high, low))) for w in bits])


_Distribution = Callable[[Builder, Node, list[Value]], list[Value]]
_DISTRIBUTIONS: dict[str, tuple[Sequence[tf.DType], _Distribution]] = {
    "StatelessRandomUniformV2": (list(FLOATS), _uniform),
    "StatelessRandomNormalV2": (list(FLOATS), _normal),
    "StatelessRandomUniformFullIntV2": (_WORDS, _any_integer),
    "StatelessRandomUniformIntV2": (_WORDS, _bounded_integer),
}
