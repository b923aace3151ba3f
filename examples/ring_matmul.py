"""Multiplies by a sharded weight while its parts travel round a ring, written with `per_device`.

The rows of both `x` and `w` are sharded, as under FSDP. The usual plan gathers all of `w`, and only
then multiplies. Here each device multiplies by the part of `w` that it holds while it passes that
part on. The transfer does not wait for the product, so the two overlap.
TensorFlow's gradient of it is a ring too, which runs the other way.

    python examples/ring_matmul.py
"""

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite import collectives

DEVICES, BATCH, FEATURES, HIDDEN = 4, 32, 256, 512


def ring_matmul(x, w):
    """Takes this device's rows of x and of w, and returns its rows of `x @ w`."""
    count, place = collectives.axis_size("ring"), collectives.axis_index("ring")
    to_previous = [(i, (i - 1) % count) for i in range(count)]
    depth = w.shape[0]

    def product(part, step):
        owner = (place + step) % count
        return tf.slice(x, [0, owner * depth], [x.shape[0], depth]) @ part

    total = product(w, 0)
    for step in range(1, count):
        w = collectives.permute(w, "ring", to_previous)
        total += product(w, step)
    return total


def with_gradients(matmul):
    def step(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            loss = tf.reduce_sum(tf.tanh(matmul(x, w)) ** 2)
        return loss, *tape.gradient(loss, [x, w])

    return step


def main():
    rows = dr.Layout(["ring", None], dr.Mesh({"ring": DEVICES}))
    by_hand = dr.per_device(ring_matmul, in_layouts=(rows, rows), out_layouts=rows)
    x = tf.random.stateless_normal([BATCH, FEATURES], [0, 1])
    w = tf.random.stateless_normal([FEATURES, HIDDEN], [0, 2], stddev=FEATURES**-0.5)
    sharded = dr.shard(x, rows), dr.shard(w, rows)

    results = dr.function(with_gradients(by_hand))(*sharded)
    for got, want in zip(results, with_gradients(tf.matmul)(x, w), strict=True):
        np.testing.assert_allclose(got.numpy(), want, rtol=1e-4, atol=1e-4)
    print("The loss and both gradients match plain TensorFlow.")
    print(dr.function(by_hand).lower(*sharded))


if __name__ == "__main__":
    dr.configure_cpu_devices(DEVICES)
    main()
