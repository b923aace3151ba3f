"""Makes a model twice from one seed, so that the plain one is the oracle for the distributed."""

import keras
import numpy as np

import tf_dtensor_rewrite as dr

AXES = {"data": 2, "model": 2}
MEGATRON = {"up/kernel": [None, "model"], "up/bias": ["model"], "down/kernel": ["model", None]}

_rng = np.random.default_rng(0)
X = _rng.normal(size=(11, 6)).astype("float32")
Y = _rng.integers(0, 3, 11)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def mlp(kind=keras.Model, dtype=None):
    """Its hidden size does not divide."""
    inputs = keras.Input((6,))
    hidden = keras.layers.Dense(7, "tanh", name="up", dtype=dtype)(inputs)
    hidden = keras.layers.Dropout(0.25, dtype=dtype)(hidden)
    return kind(inputs, keras.layers.Dense(3, name="down", dtype=dtype)(hidden))


def seeded(build):
    keras.utils.set_random_seed(1)
    return build()


def distributed(model, layouts=MEGATRON, axes=AXES, **options):
    return dr.keras.distribute(model, dr.Mesh(axes), layouts, batch_axis="data", **options)


def twins(build=mlp, *args, **options):
    return seeded(build), distributed(seeded(build), *args, **options)


def assert_close(got, want, tol=1e-5):
    keras.tree.assert_same_structure(got, want)
    for a, b in zip(keras.tree.flatten(got), keras.tree.flatten(want)):
        np.testing.assert_allclose(np.asarray(a, "float64"), np.asarray(b, "float64"), tol, tol)


def assert_same_use(models, use, tol=1e-5):
    """Uses both models in the same way, and compares what comes back and the weights."""
    want, got = ((seeded(lambda m=model: use(m)), model.get_weights()) for model in models)
    assert_close(got, want, tol)


def specs(variables):
    return [variable.value.layout.specs for variable in variables]
