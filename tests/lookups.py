"""Lookups with their training steps, and ids of several distributions."""

import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import T
from tf_dtensor_rewrite.collectives import dispatch
from tf_dtensor_rewrite.rules import routes

ROWS = 61


@pytest.fixture
def routed(monkeypatch):
    """Has even the smallest lookups routed, in messages so short that they take several rounds."""
    monkeypatch.setattr(routes, "SORTING_BYTES", -1e9)
    monkeypatch.setattr(dispatch, "_poisson_bound", lambda mean, chance: 2)


def ids(shape, spec, skew="uniform", rows=ROWS, dtype="int32"):
    return T(shape, spec, dtype, value=skewed(skew, shape, rows))


def table(spec="x-", shape=(ROWS, 6), dtype="float32"):
    return T(shape, spec, dtype, variable=True)


def skewed(name, shape, rows=ROWS):
    rng = np.random.default_rng(0)
    return {
        "uniform": rng.integers(0, rows, shape),
        "zipf": np.minimum(rng.zipf(1.3, shape), rows) - 1,
        "one row": np.full(shape, rows - 1),
        "one owner": rng.integers(0, rows // 4, shape),
    }[name]


def plain(w, ids):
    return tf.gather(w, ids)


def pooled(w, ids):
    return tf.reduce_sum(tf.gather(w, ids), 1)


def averaged(w, ids):
    return tf.reduce_mean(tf.nn.embedding_lookup(w, ids), 1, keepdims=True)


def masked(w, ids):
    return tf.reduce_sum(tf.gather(w, ids) * tf.cast(ids % 3, w.dtype)[..., None], 1)


def twice(w, ids):
    return pooled(w, ids) * tf.gather(w, ids[:, 0])


def descent(look_up, rate=0.01):
    """A step of gradient descent, which returns what was looked up."""

    def step(w, *ids):
        with tf.GradientTape() as tape:
            found = look_up(w, *ids)
            loss = tf.reduce_sum(tf.sin(found))
        change = tape.gradient(loss, w)
        w.scatter_sub(tf.IndexedSlices(change.values * rate, change.indices))
        return found

    return step


def with_squares(look_up, rate=0.01):
    """A step that also adds up the squares of the gradient, as Adagrad does."""

    def step(w, squares, ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(found := look_up(w, ids)))
        change = tape.gradient(loss, w)
        squares.scatter_add(tf.IndexedSlices(tf.square(change.values), change.indices))
        w.scatter_sub(tf.IndexedSlices(rate * change.values, change.indices))
        return found

    return step
