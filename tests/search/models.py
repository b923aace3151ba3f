"""Training steps on tensors, each with the layouts that a person would write for it."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr


@dataclasses.dataclass
class Model:
    """`weights` holds each shape, and the dimension that tensor parallelism splits."""

    weights: dict
    batch: list
    loss: Callable

    def step(self, state, *batch):
        """Gradient descent with momentum."""
        weights, momenta = state
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = self.loss(weights, *batch)
        grads = tape.gradient(loss, weights)
        momenta = {n: 0.9 * momenta[n] + tf.convert_to_tensor(grads[n]) for n in weights}
        return ({n: weights[n] - 0.1 * momenta[n] for n in weights}, momenta), loss

    @property
    def specs(self):
        weights = {name: tf.TensorSpec(shape) for name, (shape, _) in self.weights.items()}
        return ((weights, dict(weights)), *self.batch)

    def values(self):
        rng = np.random.default_rng(0)

        def value(spec):
            if spec.dtype.is_integer:
                return rng.integers(0, 8, spec.shape, np.int32)
            return rng.normal(0, 0.05, spec.shape).astype(np.float32)

        return tf.nest.map_structure(value, self.specs)

    def by_hand(self, mesh):
        """Data-parallel, FSDP and tensor-parallel layouts, and the first and last together."""
        axes = tuple(mesh.axes)

        def along(rank, dim, axes):
            return dr.Layout([axes if d == dim else None for d in range(rank)], mesh)

        def plan(batch_axes, weight_axes, fsdp=False):
            weights = {
                name: along(len(shape), (0 if shape[1:] else None) if fsdp else dim, weight_axes)
                for name, (shape, dim) in self.weights.items()
            }
            batch = [along(len(spec.shape), 0, batch_axes) for spec in self.batch]
            return ((weights, dict(weights)), *batch)

        return {
            "data": plan(axes, ()),
            "fsdp": plan(axes, axes, fsdp=True),
            "tensor": plan((), axes),
            "data and tensor": plan(axes[:1], axes[1:]),
        }

    def lower(self, layouts):
        def spec(plain, layout):
            return dr.TensorSpec(plain.shape, plain.dtype, layout)

        if not hasattr(self, "function"):
            self.function = dr.function(self.step)
        return self.function.lower(*tf.nest.map_structure(spec, self.specs, layouts))


def cross_entropy(labels, logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def mlp(batch, width, hidden, pairs=1):
    def loss(w, x, y):
        for i in range(pairs):
            x = tf.tanh(x @ w[f"up{i}"]) @ w[f"down{i}"]
        return tf.reduce_mean(tf.square(x - y))

    weights = {}
    for i in range(pairs):
        weights |= {f"up{i}": ((width, hidden), 1), f"down{i}": ((hidden, width), 0)}
    return Model(weights, [tf.TensorSpec([batch, width])] * 2, loss)


def transformer(batch, length, width, layers=2, heads=8, vocabulary=64):
    weights = {"embed": ((vocabulary, width), None), "unembed": ((width, vocabulary), None)}
    for i in range(layers):
        weights |= {f"{name}{i}": ((width, width), 1) for name in "qkv"}
        weights |= {f"out{i}": ((width, width), 0), f"gain{i}": ((width,), None)}
        weights |= {f"up{i}": ((width, 4 * width), 1), f"down{i}": ((4 * width, width), 0)}

    def loss(w, tokens, labels):
        x = tf.gather(w["embed"], tokens)
        for i in range(layers):
            h = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-3) * w[f"gain{i}"]
            q, k, v = (tf.reshape(h @ w[f"{n}{i}"], [batch, length, heads, -1]) for n in "qkv")
            scores = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k))
            x += tf.reshape(tf.einsum("bhqk,bkhd->bqhd", scores, v), x.shape) @ w[f"out{i}"]
            x += tf.tanh(x @ w[f"up{i}"]) @ w[f"down{i}"]
        return cross_entropy(labels, x @ w["unembed"])

    return Model(weights, [tf.TensorSpec([batch, length], tf.int32)] * 2, loss)


def experts(groups, tokens, width, count=8):
    """Each expert takes the tokens that score highest for it."""

    def loss(w, x, y):
        gates = tf.nn.softmax(tf.einsum("gsd,de->gse", x, w["router"]))
        top = tf.math.top_k(tf.transpose(gates, [0, 2, 1]), tokens // count)
        dispatch = tf.one_hot(top.indices, tokens)
        h = tf.einsum("gecs,gsd->egcd", dispatch, x)
        h = tf.einsum("egcf,efd->egcd", tf.tanh(tf.einsum("egcd,edf->egcf", h, w["up"])), w["down"])
        out = tf.einsum("gecs,egcd->gsd", dispatch * top.values[..., None], h)
        return tf.reduce_mean(tf.square(out - y))

    weights = {
        "router": ((width, count), None),
        "up": ((count, width, 4 * width), 2),
        "down": ((count, 4 * width, width), 1),
    }
    return Model(weights, [tf.TensorSpec([groups, tokens, width])] * 2, loss)


def convnet(batch, side, channels):
    def loss(w, images, labels):
        x = tf.tanh(tf.nn.conv2d(images, w["first"], 1, "SAME"))
        x = tf.nn.avg_pool2d(tf.tanh(tf.nn.conv2d(x, w["second"], 1, "SAME")), 2, 2, "VALID")
        return cross_entropy(labels, tf.tanh(tf.reshape(x, [batch, -1]) @ w["up"]) @ w["head"])

    weights = {
        "first": ((3, 3, 3, channels), 3),
        "second": ((3, 3, channels, channels), 2),
        "up": ((side * side * channels // 4, 256), 1),
        "head": ((256, 10), 0),
    }
    images = tf.TensorSpec([batch, side, side, 3])
    return Model(weights, [images, tf.TensorSpec([batch], tf.int32)], loss)


def recommender(batch, rows, width):
    def loss(w, users, items, ratings):
        x = tf.concat([tf.gather(w["users"], users), tf.gather(w["items"], items)], 1)
        return tf.reduce_mean(tf.square(tf.tanh(x @ w["up"]) @ w["head"] - ratings))

    weights = dict.fromkeys(("users", "items"), ((rows, width), 0))
    weights |= {"up": ((2 * width, 128), 1), "head": ((128, 1), 0)}
    ids = tf.TensorSpec([batch], tf.int32)
    return Model(weights, [ids, ids, tf.TensorSpec([batch, 1])], loss)
