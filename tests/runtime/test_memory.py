"""What is dropped is freed, caches are bounded, and a constant is held once."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, assert_holds, compare, layout
from tf_dtensor_rewrite.tf_private import context

START = np.ones((8, 4), np.float32)


@pytest.fixture
def rows():
    return layout("x-", dr.Mesh(X4))


def function_count():
    for _ in range(3):  # Some of TensorFlow's finalizers free further cycles.
        gc.collect()
    return len(context.context().list_function_names())


def in_a_branch(v):
    return tf.cond(tf.reduce_sum(v) > 0, lambda: v.assign_add(START) * 1, lambda: v * 2)


USES = {
    "scatter": lambda v: v.scatter_nd_update([[0, 0]], [1.0]),
    "row": lambda v: v[1].assign([1.0] * 4),
    "partitioned": dr.function(in_a_branch),
    "plain": tf.function(in_a_branch),
    "nested": tf.function(lambda v: tf.function(in_a_branch)(v)),
    "closure": lambda v: dr.function(lambda: v.assign_add(START))(),
}


@pytest.mark.parametrize("use", USES)
def test_a_dropped_variable_is_freed(rows, use):
    v = dr.Variable(START, rows)
    USES[use](v)
    pieces = [weakref.ref(handle) for handle in v._held.handles]
    del v
    function_count()
    assert [piece() for piece in pieces] == [None] * 4


@pytest.mark.parametrize("use", ["scatter", "partitioned", "closure"])
def test_the_programs_of_dropped_variables_and_functions_are_freed(rows, use):
    counts = []
    for _ in range(2):
        for _ in range(3):
            USES[use](dr.Variable(START, rows))
        counts.append(function_count())
    assert counts[1] <= counts[0]


def test_a_dropped_module_is_freed_with_the_programs_of_its_methods(rows):
    class Scale(tf.Module):
        def __init__(self):
            self.w = dr.Variable(START, rows)

        @dr.function
        def __call__(self):
            return self.w * 2

    module = Scale()
    module()
    piece = weakref.ref(module.w._held.handles[0])
    del module
    function_count()
    assert piece() is None


def test_updates_of_one_shape_share_a_program(rows):
    v, plain, counts = dr.Variable(START, rows), tf.Variable(START), []
    for i in range(4):
        for each in (v, plain):
            each[i].assign([float(i)] * 4)
            each[4:, i].assign([-1.0 * i] * 4)
            each.scatter_nd_add([[i, 1]], [0.5 * i])
            each.scatter_sub(tf.IndexedSlices([[1.0 * i] * 4], [7 - i]))
        counts.append(function_count())
    assert counts[-1] <= counts[0]
    assert_holds(v, plain, 0)


def test_large_constants_are_not_written_into_the_graph(config):
    first, second = (T((48, 48)).array(seed) / 7 for seed in (1, 2))
    sizes = []

    def fn(x):
        x = x @ first + first[:8]
        for i in tf.range(3):
            x = tf.tanh(x @ second) if i == 1 else tf.tanh(x @ first)
        return x, tf.constant(second), first * tf.reduce_sum(x)

    def measure(name, graph):
        if name == "lower_collectives":
            sizes.extend(node.output.size for node in graph.walk() if node.op == "Const")

    options = dr.Config(collectives=config.collectives, after_pass=measure)
    compare(tf.function(fn), T((8, 48), "x-"), config=options, out="x-,-x,x-")
    assert 0 < max(sizes) < first.size
