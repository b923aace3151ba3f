"""Trains a model whose two layers lie on two meshes, and compares it with plain TensorFlow.

The first stage is data parallel on four devices. The second is model parallel on two others.
Activations go forwards through `copy_to_mesh`, and their gradients come back through it.

    python examples/two_stages.py
"""

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr

BATCH, FEATURES, HIDDEN, TARGETS = 64, 16, 32, 4
STEPS, LEARNING_RATE = 100, 0.2


def make_step(w1, w2, handover):
    """One step of gradient descent. `handover` is the activations' layout on the second mesh."""

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            hidden = dr.copy_to_mesh(tf.tanh(x @ w1), handover)
            loss = tf.reduce_mean(tf.square(hidden @ w2 - y))
        for weight, gradient in zip([w1, w2], tape.gradient(loss, [w1, w2])):
            weight.assign_sub(LEARNING_RATE * gradient)
        return loss

    return step


def train():
    """Returns the losses of the sharded run and of the plain one."""
    first = dr.Mesh({"data": 4}, ["CPU:0", "CPU:1", "CPU:2", "CPU:3"], name="first")
    second = dr.Mesh({"model": 2}, ["CPU:4", "CPU:5"], name="second")
    handover = dr.Layout([None, "model"], second)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((BATCH, FEATURES), np.float32)
    y = np.tanh(x[:, :TARGETS] - x[:, -TARGETS:])
    w1 = 0.2 * rng.standard_normal((FEATURES, HIDDEN), np.float32)
    w2 = 0.2 * rng.standard_normal((HIDDEN, TARGETS), np.float32)

    sharded_w1 = dr.Variable(w1, dr.Layout([None, None], first), name="w1")
    sharded_w2 = dr.Variable(w2, dr.Layout(["model", None], second), name="w2")
    sharded_step = dr.function(make_step(sharded_w1, sharded_w2, handover))
    batch = (
        dr.shard(x, dr.Layout(["data", None], first)),
        dr.shard(y, dr.Layout([None, None], second)),
    )
    print(sharded_step.lower(*batch))

    # Outside dr.function, a traced copy_to_mesh is an identity.
    plain_step = make_step(tf.Variable(w1), tf.Variable(w2), handover)
    losses = np.array(
        [(float(sharded_step(*batch)), float(plain_step(x, y))) for _ in range(STEPS)]
    )
    for index in range(0, STEPS, 20):
        print(f"step {index:3}: loss {losses[index, 0]:.5f}, unsharded {losses[index, 1]:.5f}")
    return losses.T


if __name__ == "__main__":
    dr.configure_cpu_devices(6)
    np.testing.assert_allclose(*train(), rtol=1e-4)
