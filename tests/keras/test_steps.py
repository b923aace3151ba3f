import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import LOSS, X, Y, assert_close, assert_same_use, distributed, mlp, twins


def test_fit_matches_with_weights_validation_callbacks_and_a_short_last_batch(config):
    def fit(model):
        model.compile("adam", LOSS, metrics=["accuracy"], weighted_metrics=["accuracy"])
        losses = []
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
            keras.callbacks.LambdaCallback(
                on_batch_end=lambda _, logs: losses.append(logs["loss"])
            ),
            keras.callbacks.EarlyStopping(restore_best_weights=True, patience=5),
        ]
        history = model.fit(
            X,
            Y,
            sample_weight=np.linspace(0, 2, 11),
            batch_size=4,
            epochs=2,
            validation_data=(X[:3], Y[:3]),
            callbacks=callbacks,
            verbose=0,
        )
        return history.history, losses

    assert_same_use(twins(config=config), fit)


def test_a_dataset_of_unknown_length_runs_several_steps_an_execution():
    data = tf.data.Dataset.from_tensor_slices((X[:9], Y[:9])).filter(lambda x, y: True).batch(2)

    def use(model):
        model.compile("sgd", LOSS, steps_per_execution=2)
        history = model.fit(data, epochs=2, shuffle=False, verbose=0).history
        return history, model.evaluate(data, verbose=0), model.predict(data, verbose=0)

    assert_same_use(twins(), use)


def test_single_batches_and_eager_calls_match():
    def use(model):
        model.compile("sgd", LOSS, jit_compile=False)
        trained = model.train_on_batch(X, Y, class_weight={0: 1.0, 1: 2.0, 2: 0.5})
        with tf.GradientTape() as tape:
            loss = LOSS(Y, model(X, training=True))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return trained, loss, model.test_on_batch(X, Y), model.predict_on_batch(X), model(X)

    assert_same_use(twins(), use)


def test_a_model_trained_before_goes_on_with_its_optimizer_state_sharded():
    plain, model = twins()[0], twins()[0]
    for each in plain, model:
        each.compile(keras.optimizers.Adam(0.1), LOSS)
        each.train_on_batch(X, Y)
        each.predict_on_batch(X)
    distributed(model)
    assert_same_use([plain, model], lambda m: (m.train_on_batch(X, Y), m.predict_on_batch(X)))
    slots = [v for v in model.optimizer.variables if v.shape == (6, 7)]
    assert [slot.value.layout.specs for slot in slots] == [(None, "model")] * 2


def test_a_function_traced_before_fails_rather_than_use_the_old_weights():
    model = mlp()
    stale = tf.function(model).get_concrete_function(tf.constant(X))
    distributed(model)
    with pytest.raises(tf.errors.OpError):
        stale(tf.constant(X))


class Custom(keras.Model):
    def train_step(self, data):
        x, y = data[:2]
        with tf.GradientTape() as tape:
            logits = self(x, training=True)
            loss = self.compute_loss(x, y, logits)
        last = self.trainable_weights[2:]
        self.optimizer.apply(tape.gradient(loss, last), last)
        return self.compute_metrics(x, y, logits) | {"loss": loss, "peak": tf.reduce_max(logits)}


def test_a_custom_train_step_matches_and_builds_its_optimizer_only_once():
    def fit(model):
        model.compile(keras.optimizers.ScheduleFreeAdamW(), LOSS, metrics=["accuracy"])
        return model.fit(X[:8], Y[:8], batch_size=4, epochs=2, verbose=0).history

    assert_same_use(twins(lambda: mlp(Custom)), fit)


def test_the_stock_train_step_is_traced_once():
    traces = []

    def loss(labels, logits):
        traces.append(logits.shape)
        return LOSS(labels, logits)

    model = distributed(mlp())
    model.compile("adam", loss, metrics=["accuracy"])
    model.fit(X[:8], Y[:8], batch_size=4, epochs=2, verbose=0)
    assert traces == [(4, 3)]


def test_a_custom_loop_shards_the_state_of_its_own_optimizer():
    plain, model = twins()

    def train(model, wrap, x):
        optimizer = keras.optimizers.Adam(0.1)

        @wrap
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = LOSS(y, model(x, training=True))
            optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))
            return loss

        return [float(step(x, Y)) for _ in range(3)], optimizer

    want, _ = train(plain, tf.function, X)
    rows = dr.Layout(["data", None], model.weights[0].value.layout.mesh)
    got, optimizer = train(model, dr.function, dr.shard(X, rows))
    assert_close((got, model.get_weights()), (want, plain.get_weights()))
    assert optimizer.variables[2].value.layout == model.weights[0].value.layout


def test_a_model_around_a_distributed_one_is_partitioned_too():
    def use(backbone):
        model = keras.Sequential([keras.Input((6,)), backbone, keras.layers.Dense(3)])
        model.compile("adam", LOSS)
        outer.append(model)
        return model.train_on_batch(X, Y), model.get_weights()

    outer = []
    assert_same_use(twins(), use)
    assert dr.keras.lower(outer[1], X, Y).collectives


def test_the_plan_sums_activations_over_model_and_gradients_over_data():
    model = distributed(mlp())
    model.compile("adam", LOSS, jit_compile=True)
    program = dr.keras.lower(model, tf.TensorSpec((8, 6)), tf.TensorSpec((8,), tf.int32))
    assert {c.axes for c in program.collectives} == {("data",), ("model",)}
    assert np.isfinite(model.train_on_batch(X, Y))


def test_planning_needs_a_distributed_model():
    with pytest.raises(ValueError, match=r"dr\.keras\.distribute"):
        dr.keras.lower(mlp(), X, Y)
