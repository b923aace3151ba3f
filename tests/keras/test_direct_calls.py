"""`model(x)` runs partitioned, and behaves as the eager call that it is."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.keras.twins import MEGATRON, X, assert_close, assert_same_use, mlp, twins
from tf_dtensor_rewrite.keras.weights import Weight


@pytest.fixture
def no_joins(monkeypatch):
    def refuse(weight):
        raise AssertionError(f"{weight.name} was joined")

    return lambda: monkeypatch.setattr(Weight, "read_together", refuse)


def around(layer):
    inputs = keras.Input((6,))
    hidden = layer()(layers.Dense(8, name="up")(inputs))
    return keras.Model(inputs, layers.Dense(3, name="down")(hidden))


def test_no_weight_is_joined_and_dropout_draws_the_same_numbers(no_joins):
    plain, model = twins(mlp)
    no_joins()
    for rows, training in [(11, False), (11, True), (11, True), (1, False), (5, False)]:
        got = model(X[:rows], training=training)
        assert isinstance(got, tf.Tensor)
        assert_close(got, plain(X[:rows], training=training))


def test_a_changed_attribute_takes_effect_and_nothing_else_traces_again():
    traces = []

    class Scale(layers.Layer):
        factor = 1.0

        def call(self, x):
            traces.extend([x] * tf.is_symbolic_tensor(x))
            return self.factor * x

    def use(model):
        before = [model(X), model(X)]
        model.layers[2].factor = 3.0
        return *before, model(X), model(X)

    models = twins(lambda: around(Scale))
    traces.clear()
    assert_same_use(models, use)
    assert len(traces) == 2


def test_freezing_batch_normalisation_takes_effect():
    def use(model):
        first = model(X, training=True)
        model.trainable = False
        return first, model(X, training=True)

    assert_same_use(twins(lambda: around(layers.BatchNormalization)), use)


def test_masks_and_losses_are_those_of_the_last_call(no_joins):
    def build():
        dense = layers.Dense(4, activity_regularizer="l2", name="up")
        embedding = layers.Embedding(9, 4, mask_zero=True)
        return keras.Sequential([keras.Input((3,), dtype="int32"), embedding, dense])

    plain, model = twins(build, {"up/kernel": MEGATRON["up/kernel"]})
    no_joins()
    for ids in np.array([[[1, 2, 0], [3, 0, 0]], [[4, 5, 6], [7, 8, 0]]]):
        got, want = model(ids), plain(ids)
        assert_close([got, got._keras_mask, model.losses], [want, want._keras_mask, plain.losses])


class Reads(layers.Layer):
    def call(self, x):
        return x * float(x.numpy().max())

    def compute_output_shape(self, shape):
        return shape


class Keeps(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seen = []

    def call(self, x):
        self.seen.append(x)
        return x

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize(("layer", "reason"), [(Reads, "numpy"), (Keeps, "tensor in `seen`")])
def test_python_that_cannot_be_traced_runs_eagerly_and_says_why(layer, reason):
    def use(model):
        return model(X), model(2 * X), list(getattr(model.layers[2], "seen", []))

    with pytest.warns(UserWarning, match=f"(?s)runs eagerly.*{reason}"):
        assert_same_use(twins(lambda: around(layer)), use)


def test_a_bad_input_raises_the_error_of_keras_and_spoils_nothing(no_joins):
    plain, model = twins(mlp)
    with pytest.raises(ValueError, match="incompatible with the layer"):
        model(X[:, :4])
    no_joins()
    assert_close(model(X), plain(X))


def test_a_tape_sees_inside_the_call():
    def use(model):
        both = keras.Model(model.input, [model.get_layer("up").output, model.output])
        with tf.GradientTape() as tape:
            hidden, logits = both(X)
        return tape.gradient(logits, hidden)

    assert_same_use(twins(mlp), use)
