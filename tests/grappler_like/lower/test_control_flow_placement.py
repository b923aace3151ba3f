"""What TensorFlow really sends between devices, read from the graphs that it runs on each."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, assert_holds, grad

ZERO = np.int64(0)


def branch(x, n):
    return tf.cond(n > 1, lambda: tf.tanh(x), lambda: x) * 2


def loop_from_zeros(x, n):
    def body(i, y):
        return i + 1, tf.tanh(y + x)

    return tf.while_loop(lambda i, y: i < n, body, (ZERO, tf.zeros_like(x)))[1]


def branch_in_loop(x, n):
    def body(i, y):
        return i + 1, branch(y, i)

    return tf.while_loop(lambda i, y: i < n, body, (ZERO, branch(x, n)))[1]


def nested(x, n):
    return tf.cond(n > 0, lambda: loop_from_zeros(branch(x, n), n), lambda: tf.ones_like(x))


def case(x, n):
    arms = [lambda: tf.zeros_like(x), lambda: tf.sin(x), lambda: x * x]
    return tf.switch_case(tf.cast(n, tf.int32), arms)


def scan(x, n):
    return tf.scan(lambda a, row: tf.tanh(a + row), tf.transpose(branch(x, n)))


@pytest.mark.parametrize("fn", [branch, loop_from_zeros, branch_in_loop, nested, case, scan])
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("wrap", [lambda fn: fn, grad], ids=["forward", "gradient"])
def test_no_block_leaves_its_device(fn, fuse, wrap):
    mesh, x, fn = dr.Mesh(X4), T((8, 6), "x-"), wrap(fn)
    sharded = dr.function(fn, config=dr.Config(collectives="raw_ops", fuse=fuse))
    context.enable_run_metadata()
    try:
        results = {n: sharded(x.sharded(mesh), tf.constant(n, tf.int64)) for n in (0, 1, 3)}
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    for n, got in results.items():
        want = tf.function(fn)(x.plain(), tf.constant(n, tf.int64))
        assert_holds(tf.nest.flatten(got)[0], tf.nest.flatten(want)[0])
    nodes = {n.name: n for f in functions for graph in f.partition_graphs for n in graph.node}
    sends = [node for node in nodes.values() if node.op == "_Send"]
    assert sends  # The predicate, at least.
    sources = [
        nodes[send.input[0].partition(":")[0]]
        for send in sends
        if send.attr["T"].type in (tf.float32, tf.variant)
    ]
    # A control edge between devices is sent as an empty constant.
    is_signal = [
        n.op == "Const" and n.attr["value"].tensor.tensor_shape.dim[0].size == 0 for n in sources
    ]
    assert [node.name for node, signal in zip(sources, is_signal) if not signal] == []
