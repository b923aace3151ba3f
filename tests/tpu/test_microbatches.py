"""Micro-batches on the simulated TPU."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare, grad
from tests.stages import plan

pytestmark = pytest.mark.tpu

THREE = dr.Config(microbatches=3)


def test_gradients_accumulate_in_one_computation(tpu, mesh):
    def loss(x, w):
        return tf.tanh(tf.nn.experimental.stateless_dropout(x, 0.25, [1, 2]) @ w)

    compare(grad(loss), T((16, 8), "x-"), T((8, 4), "-y"), mesh=mesh, config=THREE)
    assert len(tpu.modules) == 1


def test_a_pipeline_is_refused_by_name(strategy):
    path = [dr.Mesh({"x": 8}, strategy=strategy), dr.Mesh({"x": 1}, ["CPU:0"])]
    with pytest.raises(dr.UnsupportedError, match="pipelines do not run on TPUs"):
        plan(path, THREE)
