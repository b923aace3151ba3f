import tensorflow as tf

from tests.oracle import T, compare

SIZE = 64


def adam(x, weight, mean, variance):
    gradient = tf.reduce_sum(x, 0)
    mean.assign(0.9 * mean + 0.1 * gradient)
    variance.assign(tf.abs(variance) + gradient * gradient)
    return weight.assign_sub(mean / tf.sqrt(variance + 1))


def bytes_received(slots):
    state = T((SIZE,), "-", variable=True), *[T((SIZE,), slots, variable=True)] * 2
    return compare(adam, T((8, SIZE), "-x"), *state).bytes_per_device


def test_a_sharded_gradient_is_gathered_once_for_a_replicated_weight_and_its_slots():
    assert bytes_received("-") == 3 / 4 * 4 * SIZE


def test_with_sharded_slots_only_the_weights_step_is_gathered():
    assert bytes_received("x") == 3 / 4 * 4 * SIZE
