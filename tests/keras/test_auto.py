import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import assert_same_use, seeded, specs

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(2, 11, 256)).astype("float32")


def wide(width=256, hidden=1024):
    inputs = keras.Input((width,))
    middle = keras.layers.Dense(hidden, "tanh", name="up")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(width, name="down")(middle))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return model


def auto(model, layouts="auto", **options):
    return dr.keras.distribute(model, dr.Mesh({"x": 4}), layouts, **options)


@pytest.mark.parametrize("batch_axis", [None, "x"])
def test_predict_and_fit_match_while_the_weights_move(batch_axis):
    def use(model):
        before = model.predict(X, 11, verbose=0)
        history = model.fit(X, Y, 8, epochs=2, shuffle=False, verbose=0).history
        return before, history, model.predict(X, 11, verbose=0)

    assert_same_use((seeded(wide), auto(seeded(wide), batch_axis=batch_axis)), use)


def test_large_weights_get_megatrons_layout_and_so_do_their_slots():
    model = auto(wide())
    model.train_on_batch(X[:8], Y[:8])
    assert specs(model.weights[:3]) == [(None, "x"), ("x",), ("x", None)]
    assert specs(model.optimizer.momentums) == specs(model.weights)


def test_a_large_batch_is_split_though_no_batch_axis_is_named():
    with dr.keras.scope(dr.Mesh({"x": 4}), "auto"):
        model = wide(16, 32)
    batch = tf.TensorSpec([8192, 16])
    program = dr.keras.lower(model, batch, batch)
    assert not any(weight.value.layout.axes for weight in model.weights)
    assert [p.layout.specs for p in program.placements if p.role == "input"] == [("x", None)] * 2


def test_pins_and_the_limit_hold_and_the_printed_mapping_gives_the_same_layouts():
    options = dr.keras.Auto(memory_limit=3e6, pinned={"up/kernel": ["x", None]})
    model = auto(wide(), options)
    assert dr.keras.lower(model, X, Y).peak_bytes_per_device <= 3e6
    assert model.weights[0].value.layout.specs == ("x", None)
    assert specs(auto(wide(), dr.keras.plan(model).to_keras()).weights) == specs(model.weights)


def test_a_function_that_holds_weights_from_before_the_search_fails_rather_than_lags():
    model = auto(wide(16, 32))
    batch = np.ones((8192, 16), "float32")
    forward = dr.function(lambda x: model(x))
    forward(batch)
    model.train_on_batch(batch, batch)
    with pytest.raises((tf.errors.OpError, ValueError)):
        forward(batch)
