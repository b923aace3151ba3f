"""An optimizer's slots lie as their variable does, also outside `dr.keras`."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.lookups import ROWS, ids, pooled, table
from tests.oracle import X4, assert_holds


def test_only_an_untrained_variable_of_the_same_shape_is_a_slot():
    w = table().sharded(dr.Mesh(X4))
    with tf.distribute.get_strategy().extended.colocate_vars_with(w):
        slots = [
            tf.Variable(tf.ones(w.shape), trainable=False),
            tf.Variable(functools.partial(tf.ones, shape=w.shape), trainable=False),
        ]
        others = [tf.Variable(tf.ones([ROWS]), trainable=False), tf.Variable(tf.ones(w.shape))]
    for slot in slots:
        assert slot.layout == w.layout
        assert_holds(slot, np.ones(w.shape, np.float32))
    assert not any(isinstance(each, dr.Variable) for each in others)


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "legacy.Adagrad", "legacy.Ftrl"])
def test_an_optimizer_of_tf_keras_trains_a_table_with_sharded_slots(name):
    make = functools.reduce(getattr, name.split("."), pytest.importorskip("tf_keras").optimizers)
    mesh, batch = dr.Mesh(X4), ids((8, 3), "x-")

    def train(wrap, w, batch):
        optimizer = make(0.1)

        @wrap
        def step(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(pooled(w, batch)))
            optimizer.apply_gradients([(tape.gradient(loss, w), w)])

        step(batch), step(batch)
        state = optimizer.variables() if "legacy" in name else optimizer.variables
        return [w, *(each for each in state if each.shape == w.shape)]

    got = train(dr.function, table().sharded(mesh), batch.sharded(mesh))
    want = train(tf.function, table().plain(), batch.plain())
    assert len(got) > 1
    for sharded, plain in zip(got, want, strict=True):
        assert sharded.layout.specs == ("x", None)
        assert_holds(sharded, plain)
