"""With its state sharded and its weights replicated, an optimizer's update is divided (ZeRO-1)."""

import tensorflow as tf

from tests.oracle import T, compare, kinds


def step(x, w, momentum):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.tanh(x @ w) ** 2)
    momentum.assign(0.9 * momentum + tape.gradient(loss, w))
    w.assign_sub(0.1 * momentum)
    return x


def test_sharded_state_divides_the_update_and_moves_no_more_bytes(config):
    x, w = T((512, 16), "x-"), T((16, 16), variable=True)
    whole = compare(step, x, w, w, config=config)
    divided = compare(step, x, w, T((16, 16), "x-", variable=True), config=config)
    assert kinds(whole) == ["all_reduce"]
    assert kinds(divided) == ["reduce_scatter", "all_gather"]
    assert divided.bytes_per_device == whole.bytes_per_device
