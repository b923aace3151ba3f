"""Shapes are those of whole tensors, however late they are known."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, assert_holds, compare, grad, kinds, layout

BLOCKS = T((7, 6), "xy")


def test_a_shape_is_the_whole_tensors():
    def fn(a, v):
        return (
            tf.shape(a),
            tf.size(a),
            tf.rank(a),
            tf.shape_n([a, v]),
            tf.raw_ops.VariableShape(input=v.handle),
        )

    assert kinds(compare(fn, BLOCKS, T((5, 3), "x-", variable=True), mesh=XY)) == []


@pytest.mark.parametrize("shape", [[None, 6], [None, None], None])
def test_a_signature_is_specialised_for_each_call(shape):
    def heads(a):
        split = tf.reshape(a, [tf.shape(a)[0], 2, -1])
        return tf.nn.softmax(split) * tf.cast(tf.shape(a)[0], a.dtype) + tf.ones(tf.shape(split))

    plain = tf.function(grad(heads), [tf.TensorSpec(shape)])
    sharded = dr.function(plain)
    for rows in (8, 5, 1):
        a = T((rows, 6), "x-")
        placed = a.sharded(dr.Mesh(X4))
        assert_holds(sharded(placed)[0], plain(a.plain())[0])
        assert kinds(sharded.lower(placed)) == []


DATA_DEPENDENT = {
    "where": lambda a: tf.gather_nd(a, tf.where(a > 0)),
    "nothing_selected": lambda a: tf.reduce_sum(tf.boolean_mask(a, a[:, 0] > 99), 0),
    "masked_rows": lambda a: tf.matmul(tf.boolean_mask(a, a[:, 0] > 0), a, transpose_b=True),
    "unique": lambda a: tf.unique_with_counts(tf.cast(tf.reshape(a, [-1]), tf.int32)),
    "partition": lambda a: tf.dynamic_partition(a, tf.cast(a[:, 0] > 0, tf.int32), 2),
    "repeat": lambda a: tf.repeat(a, tf.cast(a[:, 0] > 0, tf.int32) + 1, axis=0),
    "ragged": lambda a: tf.reduce_sum(tf.ragged.boolean_mask(a, a > 0), 1),
    "sparse": lambda a: tf.sparse.sparse_dense_matmul(tf.sparse.from_dense(a), tf.transpose(a)),
    "unknown_rank": lambda a: tf.squeeze(tf.boolean_mask(a, a[:, 0] > 0)[:1]) + a,
    "sizes_of_a_selection": lambda a: tf.shape(tf.boolean_mask(a, a[:, 0] > 0)),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_a_shape_may_depend_on_data(name, config):
    compare(DATA_DEPENDENT[name], BLOCKS, mesh=XY, config=config)


def test_a_selection_is_differentiable(config):
    compare(grad(DATA_DEPENDENT["masked_rows"]), BLOCKS, mesh=XY, config=config, tol=1e-3)


def test_an_unknown_batch_leaves_the_weights_sharded():
    mesh = dr.Mesh(X4)
    up, down = (T(s, spec).sharded(mesh) for s, spec in [((6, 8), "-x"), ((8, 6), "x-")])

    def fn(a, up, down):
        heads = tf.reshape(tf.tensordot(a, up, 1), [tf.shape(a)[0], 3, 4, 2])
        return tf.tensordot(tf.reshape(tf.nn.softmax(heads), [-1, 3, 8]), down, 1)

    spec = dr.TensorSpec([None, 3, 6], np.float32, layout("---", mesh))
    program = dr.function(fn).lower(spec, up, down)
    assert (kinds(program), program.fallbacks) == (["all_reduce"], [])
