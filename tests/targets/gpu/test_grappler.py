"""Without jit_compile, a GPU's graph goes through Grappler. CPUs stand in for the GPUs."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, compare, grad
from tf_dtensor_rewrite.tf_private import context

pytestmark = pytest.mark.usefixtures("cpus_as_gpus")

RAW_OPS = dr.Config(collectives="raw_ops")


def dense(x, w, bias):
    return tf.nn.relu(tf.nn.bias_add(x @ w, bias))


def ops_that_run():
    inputs = [t.sharded(dr.Mesh(XY)) for t in (T((8, 6), "x-"), T((6, 4), "-y"), T((4,), "y"))]
    with context.collect_graphs():
        pass  # This empties the collector, which may still hold the graphs of an earlier test.
    with context.collect_graphs(optimized=True) as graphs:
        dr.function(dense, config=RAW_OPS)(*inputs)
    return {node.op for graph in graphs for node in graph.node}


def test_grappler_fuses_a_product_with_its_bias_and_activation():
    ops = ops_that_run()
    assert any("FusedMatMul" in op for op in ops) and "Relu" not in ops


def test_the_users_settings_for_grappler_hold():
    tf.config.optimizer.set_experimental_options({"remapping": False})
    try:
        assert "Relu" in ops_that_run()
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": None})


def test_collectives_transfers_and_branches_survive_grappler():
    def fn(x, w, bias):
        h = dense(x, w, bias)[::-1]
        return tf.cond(tf.reduce_sum(h) > 0, lambda: tf.sin(h), lambda: h * h)

    compare(grad(fn), T((7, 6), "xy"), T((6, 4), "y-"), T((4,)), mesh=XY, config=RAW_OPS)
