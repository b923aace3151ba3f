"""Training steps that need 1 to 4 GB a device. Each function returns a step and its inputs."""

import tensorflow as tf

import tf_dtensor_rewrite as dr


def weights_of(mesh, shapes, specs):
    def make(seed, shape):
        return lambda: tf.random.stateless_normal(shape, [seed, 0], stddev=shape[0] ** -0.5)

    return [dr.Variable(make(*each), dr.Layout(specs, mesh)) for each in enumerate(shapes)]


def batch(mesh, *shape):
    layout = dr.Layout(["data", *[None] * (len(shape) - 1)], mesh)
    return dr.function(lambda: dr.relayout(tf.random.stateless_normal(shape, [1, 1]), layout))()


def adam(weights, loss):
    moments = [
        [dr.Variable(lambda w=w: tf.zeros(w.shape), w.layout) for _ in "mv"] for w in weights
    ]

    def step(x):
        with tf.GradientTape() as tape:
            value = loss(x)
        for weight, (m, v), grad in zip(weights, moments, tape.gradient(value, weights)):
            m.assign(0.9 * m + 0.1 * grad)
            v.assign(0.999 * v + 0.001 * grad * grad)
            weight.assign_sub(1e-4 * m / (tf.sqrt(v) + 1e-7))
        return value

    return step


def residual_mlp(mesh, rows, width, layers, specs):
    weights = weights_of(mesh, [(width, width)] * layers, specs)

    def loss(x):
        for w in weights:
            x += tf.nn.gelu(x @ w) * 0.1
        return tf.reduce_mean(x * x)

    return adam(weights, loss), [batch(mesh, rows, width)]


def mlp(mesh):
    """Nearly all of its memory is activations."""
    return residual_mlp(mesh, 1 << 18, 128, 10, [None, None])


def fsdp(mesh):
    """Nearly all of its memory is weights and Adam's moments."""
    return residual_mlp(mesh, 128, 4096, 16, ["data", None])


def causal_attention(q, k, v):
    places = tf.range(q.shape[2])
    scores = tf.matmul(q, k, transpose_b=True) * q.shape[3] ** -0.5
    return tf.nn.softmax(tf.where(places[:, None] >= places, scores, -1e9)) @ v


def blocks(mesh, examples, length, width, heads, layers):
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    weights = weights_of(mesh, shapes * layers, ["data", None])

    def norm(x):
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-5)

    def by_head(x):
        return tf.transpose(tf.reshape(x, [examples, length, heads, -1]), [0, 2, 1, 3])

    def loss(x):
        for first in range(0, len(weights), len(shapes)):
            *qkv, out, up, down = weights[first : first + len(shapes)]
            h = causal_attention(*(by_head(norm(x) @ w) for w in qkv))
            x += tf.reshape(tf.transpose(h, [0, 2, 1, 3]), x.shape) @ out
            x += tf.nn.gelu(norm(x) @ up) @ down
        return tf.reduce_mean(x * x)

    return adam(weights, loss), [batch(mesh, examples, length, width)]


def transformer(mesh):
    return blocks(mesh, 512, 128, 128, 2, 6)


def attention(mesh):
    """Its scores would take 4 GB a layer if they were whole."""
    return blocks(mesh, 128, 2048, 64, 4, 2)
