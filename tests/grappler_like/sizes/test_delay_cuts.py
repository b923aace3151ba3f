"""The users of a sparse lookup stay sharded, although it leaves out empty bags at the end."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.grappler_like.simplify.test_sparse_lookups import BATCH, TABLE, batch, ragged, unsafe
from tests.oracle import X4, T, assert_holds, compare

KERNEL = T((8, 3))
FULL, SHORT, ONE, NONE = [2] * BATCH, [3, 0] * 3 + [1, 0, 0, 0], [4] + [0] * 9, [0] * BATCH


def training(model):
    def step(w, kernel, ids):
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            y = model(w, kernel, ids)
            loss = tf.reduce_sum(tf.sin(y))
        change, kernel_change = tape.gradient(loss, [w, kernel])
        w.scatter_sub(change)
        return y, loss, kernel_change

    return step


def check(model, *batches):
    """Runs one program on each batch, and returns it."""
    mesh, step = dr.Mesh(X4), training(model)
    f, w, plain, kernel = dr.function(step), TABLE.sharded(mesh), TABLE.plain(), KERNEL.plain()
    for ids in map(batch, batches):
        got = f(w, kernel, ids.sharded(mesh))
        for mine, theirs in zip([*got, w], [*step(plain, kernel, ids.plain()), plain], strict=True):
            assert_holds(mine, theirs)
    return f.lower(w, kernel, ids.sharded(mesh))


def dense(w, kernel, ids):
    return tf.tanh(unsafe(w, ragged(ids)) @ kernel + kernel[0])


def dropped_out(w, kernel, ids):
    return tf.nn.experimental.stateless_dropout(dense(w, kernel, ids), 0.5, [1, 2])


def side_by_side(w, kernel, ids):
    return tf.concat([dense(w, kernel, ids), unsafe(w, ragged(ids * 2 % 401), "sum")], 1)


PADDED = [
    dense,
    pytest.param(dropped_out, marks=pytest.mark.slow),
    side_by_side,
    pytest.param(
        lambda *args: tf.reshape(tf.nn.softmax(dense(*args)), [-1]), marks=pytest.mark.slow
    ),
    lambda *args: (y := dense(*args)) - tf.reduce_max(tf.stop_gradient(y), 0),
]


@pytest.mark.parametrize("model", PADDED)
def test_users_run_on_the_padding_too(model):
    program = check(model, FULL, SHORT, ONE)
    assert program.graph.results[0].layout.specs[0] == "x"
    assert all(None not in collective.shape for collective in program.collectives)


def test_a_batch_of_empty_bags_gives_no_rows():
    check(dense, NONE)


def test_a_mean_counts_only_the_bags_that_tensorflow_makes():
    program = compare(lambda *args: tf.reduce_mean(dense(*args), 0), TABLE, KERNEL, batch(SHORT))
    assert "all_gather" not in [c.kind for c in program.collectives if c.dtype == tf.float32]


@pytest.mark.slow
def test_an_op_that_cannot_be_padded_gets_the_real_rows():
    check(lambda w, kernel, ids: dense(w, kernel, ids)[::-1] @ tf.transpose(kernel), FULL, SHORT)


def test_a_single_bag_is_still_broadcast_against_the_labels():
    def errors(w, kernel, ids):
        return dense(w, kernel, ids) - tf.cast(ids[:, :1] % 7, tf.float32)

    check(errors, FULL, ONE)
    with pytest.raises(tf.errors.InvalidArgumentError):
        dr.function(errors)(*(x.sharded(dr.Mesh(X4)) for x in (TABLE, KERNEL, batch(SHORT))))


def beside_dense_features(w, kernel, ids):
    return tf.concat([dense(w, kernel, ids), tf.cast(ids % 7, tf.float32)], 1)


def test_a_later_concatenation_with_the_batch_needs_no_cut():
    program = check(beside_dense_features, FULL)
    assert [result.layout.specs[:1] for result in program.graph.results] == [("x",), (), (None,)]


def with_fewer_ids(w, kernel, ids):
    return tf.concat([dense(w, kernel, ids), unsafe(w, ragged(ids[:, 2:]))], 1)


@pytest.mark.parametrize("model", [beside_dense_features, with_fewer_ids])
def test_unequal_numbers_of_bags_raise_before_any_update(model):
    mesh, ids = dr.Mesh(X4), batch(SHORT)
    w = TABLE.sharded(mesh)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Dimension 0 in both shapes"):
        dr.function(training(model))(w, KERNEL.plain(), ids.sharded(mesh))
    np.testing.assert_array_equal(w.numpy(), TABLE.array())


@pytest.mark.slow
def test_a_tape_outside_the_function_gets_the_gradient():
    mesh, ids, kernel = dr.Mesh(X4), batch(SHORT), KERNEL.plain()

    def gradient(model, w, ids):
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            y = tf.convert_to_tensor(model(w, kernel, ids))
            loss = tf.reduce_sum(tf.sin(y))
        return tape.gradient(loss, kernel)

    table = dr.shard(TABLE.array(), TABLE.sharded(mesh).layout)
    got = gradient(dr.function(dense), table, ids.sharded(mesh))
    np.testing.assert_allclose(got, gradient(dense, TABLE.plain(), ids.plain()), 1e-4)
