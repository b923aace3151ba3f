"""Keras's Embedding is routed and pooled as it is, under the optimizers that keep it sparse."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import assert_same_use, twins
from tests.lookups import routed, skewed  # noqa: F401

BY_ROW = {"embeddings": ["data", None]}


def recommender(rows=301, width=4, bag=5):
    layers = keras.layers
    ids = keras.Input((bag,), dtype="int32")
    found = layers.Embedding(rows, width, mask_zero=bag > 1)(ids)
    return keras.Model(ids, layers.Dense(1)(layers.GlobalAveragePooling1D()(found)))


def train(optimizer, ids):
    def use(model):
        model.compile(optimizer(), "mse")
        return [model.train_on_batch(ids, np.cos(ids[:, :1])) for _ in range(3)]

    return use


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adafactor"])
def test_training_matches(request, name, is_routed):
    if is_routed:
        request.getfixturevalue("routed")
    ids = skewed("zipf", (14, 5), 301)
    ids[:, 0] += 1 - ids[:, 0] // 300  # No bag is empty.
    use = train(lambda: getattr(keras.optimizers, name)(0.05), ids)
    assert_same_use(twins(recommender, BY_ROW, {"data": 4}), use, 1e-4)


def test_a_zero_divisor_still_gives_nan_where_keras_does():
    def optimizer():
        return keras.optimizers.Adagrad(0.05, initial_accumulator_value=0.0, epsilon=0.0)

    models = twins(lambda: recommender(bag=1), BY_ROW, {"data": 4})
    for model in models:
        model.compile(optimizer(), "mse")
        model.train_on_batch(np.arange(12)[:, None] * 7, np.ones([12, 1]))
    want, got = (model.get_weights()[0] for model in models)
    assert 0 < np.isfinite(want).sum() < want.size
    np.testing.assert_allclose(got, want, 1e-5)


def planned(optimizer, rows, examples=4096):
    with dr.keras.scope(dr.Mesh.abstract({"data": 8}), BY_ROW, batch_axis="data"):
        model = recommender(rows, 32, bag=1)
    model.compile(optimizer, "mse")
    batch = tf.TensorSpec([examples, 1], tf.int32), tf.TensorSpec([examples, 1])
    return dr.keras.lower(model, *batch)


def test_adagrad_moves_as_much_as_sgd_however_large_the_table():
    adagrad = planned("adagrad", 100_000_000)
    assert adagrad.bytes_per_device < 1.05 * planned("sgd", 200_000).bytes_per_device
    assert "no zero or NaN" in str(adagrad)


@pytest.mark.parametrize(("optimizer", "exchanges"), [("sgd", 2), ("adafactor", 4)])
def test_a_huge_batch_moves_no_more_than_the_table_in_each_exchange(optimizer, exchanges):
    assert planned(optimizer, 4096, examples=1 << 20).bytes_per_device < exchanges * 4096 * 32 * 4
