"""Propagation and expansion communicate no more than the job needs."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare, grad, kinds, layout

COLUMNS, WEIGHTS = T((16, 64), "-x"), T((64, 8), "x-")
PRODUCT = 16 * 8 * 4  # The bytes of COLUMNS @ WEIGHTS.
GATHER, REDUCE = 3 / 4, 2 * 3 / 4

TWO_PRODUCTS = {
    "sum": lambda a, u, v, r: a @ u + a @ v,
    "scaled_difference": lambda a, u, v, r: 0.5 * (a @ u) - (a @ v) / 3,
    "beside_a_residual": lambda a, u, v, r: tf.add_n([a @ u, r, a @ v]),
    "after_a_residual": lambda a, u, v, r: r + a @ u + a @ v,
    "around_a_bias": lambda a, u, v, r: a @ u + r[0] + a @ v,
    "rearranged": lambda a, u, v, r: tf.reshape(a @ u, [8, 16]) + tf.transpose(a @ v),
}


@pytest.mark.parametrize("name", TWO_PRODUCTS)
def test_partial_sums_are_added_before_they_are_reduced(name):
    program = compare(TWO_PRODUCTS[name], COLUMNS, WEIGHTS, WEIGHTS, T((16, 8)), out="--", tol=1e-3)
    assert kinds(program) == ["all_reduce"]
    assert program.bytes_per_device == REDUCE * PRODUCT


def test_a_partial_sum_is_reduced_where_it_is_smallest():
    shrunk = compare(lambda a, u: tf.reduce_sum(a @ u, 0), COLUMNS, WEIGHTS, tol=1e-3)
    grown = compare(lambda a, u: tf.tile(a @ u, [4, 1]), COLUMNS, WEIGHTS, out="--", tol=1e-3)
    assert (shrunk.bytes_per_device, grown.bytes_per_device) == (REDUCE * 8 * 4, REDUCE * PRODUCT)


def test_a_partial_sum_with_several_users_is_reduced_once():
    program = compare(lambda a, u: (tf.tanh(a @ u), -(a @ u), a @ u), COLUMNS, WEIGHTS, tol=1e-3)
    assert program.bytes_per_device == REDUCE * PRODUCT


def test_a_sum_whose_users_are_sharded_is_scattered():
    program = compare(lambda a, u, r: tf.tanh(a @ u) * r, COLUMNS, WEIGHTS, T((16, 8), "x-"))
    assert kinds(program) == ["reduce_scatter"]
    assert program.bytes_per_device == GATHER * PRODUCT


def test_a_sharded_variables_gradient_is_scattered_into_it():
    def step(w, a):
        w.assign_sub(0.01 * grad(lambda w: a @ w)(w)[0])

    program = compare(
        lambda w, a: step(w, a) or [], T((8, 8), "x-", variable=True), T((64, 8), "x-")
    )
    assert kinds(program) == ["all_gather", "reduce_scatter"]
    assert program.bytes_per_device == 2 * GATHER * 8 * 8 * 4


def test_a_reshard_is_shared_by_all_who_need_it():
    def fn(a, b, w):
        return a @ w, b @ w, dr.relayout(w, layout("--", dr.Mesh(X4)))

    program = compare(fn, T((64, 8), "x-"), T((32, 8), "x-"), T((8, 4), "x-"))
    assert kinds(program) == ["all_gather"]


def test_a_conflict_moves_the_smaller_operand():
    program = compare(tf.matmul, T((64, 8), "x-"), T((8, 4), "-x"))
    assert program.bytes_per_device == GATHER * 8 * 4 * 4


def test_a_wanted_layout_reaches_back_to_where_a_tensor_is_made():
    program = compare(lambda s: tf.tanh(tf.fill([64, 64], s)) + 1, T(()), mesh=XY, out="xy")
    assert kinds(program) == []
    assert max(v.size for node in program.graph.nodes for v in node.outputs) == 32 * 32


def test_a_two_dimensional_mlp_reduces_each_tensor_once():
    a, u, v = T((16, 8), "x-"), T((8, 32), "-y"), T((32, 8), "y-")
    program = compare(grad(lambda a, u, v: tf.tanh(a @ u) @ v), a, u, v, mesh=XY, tol=1e-2)
    assert set(kinds(program)) == {"all_reduce"}
    assert program.bytes_per_device == 2 * (8 * 8 + 8 * 16) * 4


def test_only_an_op_that_could_have_divided_its_work_is_a_fallback():
    def fn(a):
        count = tf.shape(tf.where(a[0] > 0))[0]
        order = tf.math.invert_permutation(tf.range(count))
        return order, tf.raw_ops.SerializeTensor(tensor=a)

    program = compare(fn, T((8, 6), "x-"))
    assert {op: op.bytes for op in program.fallbacks if op != "Where"} == {
        "SerializeTensor": 8 * 6 * 4
    }
