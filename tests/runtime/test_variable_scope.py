import functools

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, assert_holds, layout

VALUE = T((6, 3)).array()


@pytest.fixture
def rows():
    return layout("x-", dr.Mesh(X4))


def by_row(rows):
    return dr.variable_scope(lambda name, shape: rows if shape.rank == 2 else None)


@pytest.mark.parametrize(
    "initial",
    [
        VALUE,
        VALUE.tolist(),
        lambda: tf.constant(VALUE),
        functools.partial(lambda shape: tf.reshape(VALUE, shape), shape=(6, 3)),
    ],
)
def test_a_variable_is_born_in_the_layout_for_its_name_and_shape(rows, initial):
    asked = []
    with dr.variable_scope(lambda *given: asked.append(given) or rows), tf.name_scope("layer"):
        w = tf.Variable(initial, name="w", trainable=False, constraint=tf.abs)
    assert asked == [("layer/w", (6, 3))]
    assert (w.name, w.layout, w.trainable, w.constraint) == ("layer/w:0", rows, False, tf.abs)
    assert_holds(w, VALUE, tol=0)


def test_scalars_changing_shapes_and_those_without_a_layout_stay_plain(rows):
    with by_row(rows):
        made = [tf.Variable(1), tf.Variable(VALUE, shape=[None, 3]), tf.Variable(lambda: VALUE[0])]
    made.append(tf.Variable(VALUE))
    for variable, want in zip(made, [1, VALUE, VALUE[0], VALUE]):
        assert not isinstance(variable, dr.Variable)
        np.testing.assert_array_equal(variable, want)


def test_an_initializer_that_is_told_its_shape_never_runs_whole(rows):
    def ones(shape):
        assert not tf.executing_eagerly()
        return tf.ones(shape)

    with by_row(rows):
        w = tf.Variable(functools.partial(ones, shape=(6, 3)))
    assert_holds(w, np.ones((6, 3), np.float32))


def test_variables_may_be_made_in_a_functions_first_call(rows):
    made = []

    @dr.function
    def scale(x):
        if not made:
            with by_row(rows):
                made.extend([tf.Variable(tf.ones((6, 3)) * 2), tf.Variable(lambda: VALUE)])
        return x * made[0] + made[1]

    assert_holds(scale(dr.shard(VALUE, rows)), 3 * VALUE)
    assert [each.layout for each in made] == [rows, rows]


def test_says_what_is_wrong(rows):
    with pytest.raises(ValueError, match="takes a function"):
        dr.variable_scope(rows)
    with dr.variable_scope(lambda *_: rows), pytest.raises(dr.LayoutError, match="variable 'b'"):
        tf.Variable([1.0], name="b")


def test_tf_keras_under_mixed_precision_restores_late_and_has_sharded_slots(rows, tmp_path):
    tf_keras = pytest.importorskip("tf_keras")

    def dense():
        return tf_keras.layers.Dense(3, dtype="mixed_bfloat16")

    saved, restored = dense(), dense()
    saved.build((None, 6))
    tf.train.Checkpoint(d=restored).read(tf.train.Checkpoint(d=saved).write(tmp_path / "c"))
    with by_row(rows):
        restored.build((None, 6))
    np.testing.assert_array_equal(restored.kernel.numpy(), saved.kernel.numpy())
    optimizer = tf_keras.optimizers.Adam()
    optimizer.build([restored.kernel])
    assert [slot.layout for slot in optimizer.variables[1:]] == [rows, rows]


def test_tf_keras_builds_a_model_without_reading_its_weights():
    """They have no values on an abstract mesh, and in a cluster others hold most of them."""
    tf_keras = pytest.importorskip("tf_keras")
    rows = layout("x-", dr.Mesh.abstract({"x": 4}))
    with by_row(rows):
        model = tf_keras.Sequential([tf_keras.layers.Embedding(8, 4), tf_keras.layers.Dense(3)])
    assert model.output_shape == (None, None, 3)
    assert [weight.layout for weight in model.weights[:2]] == [rows, rows]


def test_a_plain_function_that_is_named_like_a_graph_of_tf_keras_reads_the_value(rows):
    w = dr.Variable(VALUE, rows)

    def build_graph():
        return w + 0

    np.testing.assert_array_equal(tf.function(build_graph)(), VALUE)
