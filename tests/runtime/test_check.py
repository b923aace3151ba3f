"""dr.check passes what is right, and points at the op where a wrong function goes astray."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.experimental import dtensor

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, assert_holds, layout
from tf_dtensor_rewrite.rules import RULES
from tf_dtensor_rewrite.runtime.check import Mismatch, check

ROWS = T((8, 6), "x-")


@pytest.fixture
def rows():
    return ROWS.sharded(dr.Mesh(X4))


@pytest.fixture
def wrong_rule(monkeypatch):
    """A cumulative sum that forgets the blocks before it."""
    monkeypatch.setitem(RULES, "Cumsum", dr.Rule("...->..."))


def wrong(a):
    b = tf.tanh(a)
    return tf.exp(tf.cumsum(b))


WRONG_LINE = rf"Cumsum .*test_check.py:{inspect.getsourcelines(wrong)[1] + 2}\b"


def test_a_training_step_passes_and_its_variables_stay_as_they_were(rows, config):
    initial = T((6, 5), "-x", variable=True)
    w, steps = initial.sharded(rows.layout.mesh), tf.Variable(0)

    def step(a, rate):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(a @ w))
        w.assign_sub(rate * tape.gradient(loss, w))
        w.scatter_add(tf.IndexedSlices(tf.ones([1, 5]), [2]))
        return {"loss": loss, "step": steps.assign_add(1), "name": tf.constant("sgd")}

    check(dr.function(step, config=config), rows, rate=0.1)
    assert_holds(w, initial.array(), tol=0)
    assert steps.numpy() == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "complex64"])
def test_rounding_is_no_difference(dtype):
    check(lambda a: tf.reduce_sum(a * a, 0), T((64, 6), "x-", dtype).sharded(dr.Mesh(X4)))


def test_a_function_with_dtensors_annotations_is_checked(rows):
    columns = dtensor.Layout.from_string(layout("-x", rows.layout.mesh).to_string())
    check(lambda a: dtensor.relayout(a, columns) * 2, rows)


def test_the_first_op_that_diverges_is_named_with_its_line(rows, wrong_rule, config):
    with pytest.raises(Mismatch, match=WRONG_LINE + r": at \[2, 0\]"):
        check(dr.function(wrong, config=config), rows)


def test_it_is_found_inside_a_loop_and_a_branch(rows, wrong_rule):
    def fn(a):
        for i in tf.range(3):
            a = wrong(a) if i == 1 else tf.sin(a)
        return a

    with pytest.raises(Mismatch, match=WRONG_LINE):
        check(fn, rows)


def test_a_difference_in_a_variable_alone_is_found_and_undone(rows, wrong_rule):
    v = dr.Variable(np.zeros((8, 6), "float32"), rows.layout, name="total")

    def fn(a):
        v.assign_add(wrong(a))

    with pytest.raises(Mismatch, match=WRONG_LINE + r".*\n.*variable 'total'"):
        check(fn, rows)
    assert not v.numpy().any()


def test_a_wide_tolerance_accepts_a_difference(rows, wrong_rule):
    check(wrong, rows, rtol=10.0)


def test_an_error_in_one_call_only_is_a_difference(rows, wrong_rule):
    def fn(a):
        tf.debugging.assert_less(tf.cumsum(a * 0 + 1), 3.0)

    with pytest.raises(Mismatch, match=r"Cumsum.*\nThe unsharded call alone raises"):
        check(fn, rows)


def test_an_error_in_both_calls_is_raised_as_it_is(rows):
    with pytest.raises(tf.errors.InvalidArgumentError):
        check(lambda a: tf.debugging.assert_less(a, -9.0) and None, rows)


def test_stateful_random_numbers_are_explained(rows):
    with pytest.raises(Mismatch, match=r"RandomUniform.*stateless"):
        check(lambda a: a + tf.random.uniform(a.shape), rows)


@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 1e-3), ("float32", 1e-7), ("float64", 1e-30)]
)
def test_a_small_result_is_judged_by_its_own_size(wrong_rule, dtype, size):
    small = T((16,), "x", dtype, value=size).sharded(dr.Mesh(X4))
    with pytest.raises(Mismatch, match="diverges is Cumsum"):
        check(lambda a: tf.cumsum(a), small)


def test_a_small_update_is_judged_by_its_own_size(rows, wrong_rule):
    w = dr.Variable(np.ones((8, 6), "float32"), rows.layout)
    with pytest.raises(Mismatch, match="variable"):
        check(lambda a: w.assign_sub(1e-5 * tf.cumsum(tf.abs(a)), read_value=True) * 0, rows)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_cancels_to_rounding_errors_is_no_difference(dtype):
    a = T((64, 6), "x-", dtype).sharded(dr.Mesh(X4))
    bias = dr.Variable(np.zeros(6, dtype), layout("-", a.layout.mesh))

    def fn(a):
        drawn = dr.relayout(
            tf.random.stateless_normal([64], [1, 2], dtype=dtype), layout("x", mesh)
        )
        residual = tf.reduce_mean(a - tf.reduce_mean(a, 0), 0)
        bias.assign_sub(residual)
        return residual, tf.reduce_mean(drawn - tf.reduce_mean(drawn))

    mesh = a.layout.mesh
    check(fn, a)


def test_an_iterator_from_outside_is_refused_and_not_advanced(rows):
    numbers = tf.data.Dataset.range(3, output_type=tf.float32)
    iterator = iter(numbers)
    with pytest.raises(dr.UnsupportedError, match="Read a batch outside"):
        check(lambda a: a + next(iterator), rows)
    assert next(iterator) == 0
    check(lambda a: a + next(iter(numbers)), rows)


def test_a_wrong_op_is_found_after_a_loop_over_rows(rows, wrong_rule):
    with pytest.raises(Mismatch, match=WRONG_LINE):
        check(lambda a: wrong(tf.map_fn(tf.sort, a)), rows)
