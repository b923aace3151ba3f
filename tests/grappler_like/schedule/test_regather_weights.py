import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare, kinds, layout

WIDTH = 64
WEIGHT_BYTES = WIDTH * WIDTH * 4


def train(depth, width=WIDTH, **options):
    def step(x, *weights):
        with tf.GradientTape() as tape:
            for weight in weights:
                x = tf.tanh(x @ weight / 8)
            loss = tf.reduce_mean(tf.square(x))
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(gradient)
        return loss

    weights = [T((width, width), "x-", variable=True)] * depth
    return compare(step, T((8 * width, width), "x-"), *weights, **options)


def test_a_deep_model_gathers_its_lower_layers_again_for_the_backward_pass(config):
    # The first layer has no backward use, and the top three are still at hand.
    assert kinds(train(8, config=config)).count("all_gather") == 8 + 4


def test_uneven_weights_are_gathered_again_too():
    assert kinds(train(6, width=WIDTH + 1)).count("all_gather") == 6 + 2


def test_a_shallow_or_a_narrow_model_gathers_each_weight_once():
    assert kinds(train(4)).count("all_gather") == 4
    assert kinds(train(8, width=16)).count("all_gather") == 8


def test_a_layer_adds_its_activation_and_its_blocks_to_the_peak_but_no_whole_weight():
    growth = (train(10).peak_bytes_per_device - train(6).peak_bytes_per_device) / 4
    activation = 2 * WEIGHT_BYTES
    assert growth <= activation + WEIGHT_BYTES / 2


def test_a_weight_that_an_exchange_brings_is_not_kept_either():
    def step(x, *weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            for weight in weights:
                x = tf.tanh(x @ dr.relayout(weight, layout("y-", mesh)))
            loss = tf.reduce_sum(x * x)
        return [w - g for w, g in zip(weights, tape.gradient(loss, weights))]

    def peak(depth):
        x = dr.TensorSpec([64, 1024], tf.float32, layout("x-", mesh))
        weight = dr.TensorSpec([1024, 1024], tf.float32, layout("xy", mesh))
        return dr.function(step).lower(x, *[weight] * depth).peak_bytes_per_device

    mesh, gathered = dr.Mesh.abstract({"x": 16, "y": 2}), 4 * 1024 * 1024 // 2
    assert (peak(16) - peak(8)) / 8 < gathered / 4
