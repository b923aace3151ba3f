"""Taking a gradient's norm does not stop it from being reduce-scattered."""

import pytest
import tensorflow as tf

from tests.oracle import T, compare


@pytest.mark.parametrize("norm", [tf.norm, lambda g: tf.linalg.global_norm([g])])
def test_clipping_adds_one_number_to_a_fully_sharded_step(norm):
    def step(w, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ w))
        gradient = tape.gradient(loss, w)
        return w.assign_sub(gradient / norm(gradient))

    program = compare(step, T((8, 8), "x-", variable=True), T((64, 8), "x-"))
    assert program.bytes_per_device == 2 * 3 / 4 * 8 * 8 * 4 + 6
