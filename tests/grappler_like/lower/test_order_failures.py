"""A call that fails leaves each variable with all of its blocks updated, or none."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, layout, nodes_after

SIZE = 1 << 12


def gather(ids):
    return tf.gather(tf.ones(3), ids)


def feeds_the_update(w, ids):
    w.assign_add(gather(ids))


def beside_the_update(w, ids):
    w.assign_add(tf.ones(SIZE))
    return gather(ids)


def divides_integers(w, ids):
    w.assign_add(tf.cast(9 // (9 - ids), tf.float32))


def inverts_a_singular_matrix(w, ids):
    matrices = tf.reshape(1 - tf.cast(ids, tf.float32) / 9, [-1, 1, 1])
    w.assign_add(tf.reshape(tf.linalg.inv(matrices), [-1]))


def in_a_loop(w, ids):
    for i in tf.range(4):
        w.assign_add(gather(ids * (i // 2)))


def in_a_branch(w, ids):
    w.assign_add(tf.ones(SIZE))
    return tf.cond(tf.reduce_sum(ids) > 0, lambda: gather(ids), lambda: tf.zeros(SIZE))


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "step",
    [
        feeds_the_update,
        beside_the_update,
        divides_integers,
        inverts_a_singular_matrix,
        in_a_loop,
        in_a_branch,
    ],
)
def test_a_failure_on_one_device_tears_no_variable(step, config):
    rows = layout("x", dr.Mesh(X4))
    w = dr.Variable(np.zeros(SIZE, np.float32), rows)
    ids = dr.shard(np.array([0] * (SIZE - 1) + [9], np.int32), rows)
    function = dr.function(step, config=config)
    for _ in range(30):
        with pytest.raises(tf.errors.InvalidArgumentError):
            function(w, ids)
        assert len(np.unique(w.numpy())) == 1


def test_a_step_that_cannot_fail_gets_no_edges():
    def step(w, x):
        return w.assign_sub(tf.transpose(x) @ tf.tanh(x @ w))

    nodes = nodes_after("order_effects", step, T((6, 8), "-x", variable=True), T((8, 6), "x-"))
    assert "NoOp" not in {node.op for node in nodes}
