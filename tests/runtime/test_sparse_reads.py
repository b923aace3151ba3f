"""Outside a function, reading a few rows of a large variable does not join it."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T

TABLE = T((40_001, 8), "xy", variable=True)


@pytest.fixture(scope="module")
def table():
    return TABLE.sharded(dr.Mesh(XY))


@pytest.mark.parametrize(
    "read",
    [
        lambda w: tf.gather(w, [[3, 40_000, 3], [20_001, 0, 7]]),
        lambda w: tf.nn.embedding_lookup(w, np.int64(9)),
        lambda w: tf.gather(w, tf.zeros([0, 2], tf.int32)),
        lambda w: tf.gather_nd(w, [[30_000, 7], [1, 0], [2, 2]]),
        lambda w: w[-1],
        lambda w: w[tf.constant(5), None, 2:],
        lambda w: w[20_005:19_995:-3, ::2],
    ],
)
def test_a_read_and_its_gradient_are_tensorflows(table, monkeypatch, read):
    monkeypatch.setattr(dr.Variable, "read_whole", lambda self: pytest.fail("It was joined."))
    results = []
    for w in (table, TABLE.plain()):
        with tf.GradientTape() as tape:
            rows = read(w)
            loss = tf.reduce_sum(tf.square(rows))
        results.append((rows, tape.gradient(loss, w)))
    for got, want in zip(*results):
        assert type(got) is type(want)
        np.testing.assert_array_equal(tf.convert_to_tensor(got), tf.convert_to_tensor(want))


@pytest.mark.parametrize("read", [lambda w: tf.gather(w, [1, 2, 40_001]), lambda w: w[40_001]])
def test_a_row_outside_the_table_raises(table, read):
    with pytest.raises(tf.errors.InvalidArgumentError, match="40001"):
        read(table)


def test_a_slice_can_still_be_assigned():
    got, want = TABLE.sharded(dr.Mesh(XY)), TABLE.plain()
    for w in (got, want):
        w[2:4].assign(tf.ones([2, 8]))
    np.testing.assert_array_equal(got.numpy(), want.numpy())
