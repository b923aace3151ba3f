"""Keras models for `benchmarks.features`. Each takes a batch of ids, and gives logits for each."""

from typing import NamedTuple

import keras
import tensorflow as tf
from keras import layers, ops

import tf_dtensor_rewrite as dr

HEADS = EXPERTS = 4


class Size(NamedTuple):
    rows: int
    length: int
    width: int
    depth: int
    words: int


class Mixture(keras.Layer):
    """Feed-forward experts whose weights are stacked, and mixed by a router."""

    def build(self, shape):
        self.router = self.add_weight((shape[-1], EXPERTS))
        self.up = self.add_weight((EXPERTS, shape[-1], shape[-1]))
        self.down = self.add_weight((EXPERTS, shape[-1], shape[-1]))

    def call(self, x):
        hidden = ops.gelu(ops.einsum("btd,edf->ebtf", x, self.up))
        outputs = ops.einsum("ebtf,efd->ebtd", hidden, self.down)
        return ops.einsum("ebtd,bte->btd", outputs, ops.softmax(ops.matmul(x, self.router)))


class ByHand(keras.Layer):
    """Megatron's feed-forward layer. If it is given a mesh, it is written with `per_device`."""

    mesh = None

    def build(self, shape):
        self.up = self.add_weight((shape[-1], 4 * shape[-1]), name="up")
        self.down = self.add_weight((4 * shape[-1], shape[-1]), name="down")

    def call(self, x):
        def mlp(x, up, down):
            return tf.nn.gelu(x @ up) @ down

        operands = x, tf.convert_to_tensor(self.up), tf.convert_to_tensor(self.down)
        if self.mesh is None:
            return mlp(*operands)
        specs = [None] * 3, [None, "model"], ["model", None]
        layouts = tuple(dr.Layout(each, self.mesh) for each in specs)
        summed = lambda *blocks: dr.collectives.all_reduce(mlp(*blocks), "model")  # noqa: E731
        return dr.per_device(summed, layouts, layouts[0])(*operands)

    def compute_output_shape(self, shape):
        return shape


def transformer(size: Size, feed_forward: type[keras.Layer] | None = None) -> keras.Model:
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(size.words, size.width)(ids)
    for _ in range(size.depth):
        normal = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(HEADS, size.width // HEADS)
        x += attention(normal, normal, use_causal_mask=True)
        normal = layers.LayerNormalization()(x)
        if feed_forward:
            x += feed_forward()(normal)
        else:
            x += layers.Dense(size.width)(layers.Dense(4 * size.width, "gelu")(normal))
    return keras.Model(ids, layers.Dense(size.words)(x))


def recommender(size: Size) -> keras.Model:
    """Each row is a bag of ids, which several large tables look up."""
    ids = keras.Input((None,), dtype="int32", name="ids")
    bags = [ops.sum(layers.Embedding(size.words, size.width)(ids), 1) for _ in range(size.depth)]
    hidden = layers.Dense(size.width, "relu")(ops.concatenate(bags, 1))
    return keras.Model(ids, layers.Dense(2)(hidden))
