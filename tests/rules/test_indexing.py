"""Gathers, scatters and segments leave a table sharded, and raise on a bad index."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, compare, grad, kinds

R = tf.raw_ops
ROW, ALL_REDUCE = 8 * 4, 2 * 3 / 4
TABLE, VARIABLE = T((62, 8), "x-"), T((62, 8), "x-", variable=True)
IDS, ROWS = T((12,), dtype="int32", high=62), T((12, 8))
BAGS = T((12,), dtype="int32", value=np.arange(12) // 4)


def scatter_add(w, i, rows):
    return w.scatter_add(tf.IndexedSlices(rows, i))


def sparse_descent(w, i):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(tf.nn.embedding_lookup(w, i)))
    change = tape.gradient(loss, w)
    unique, places = tf.unique(change.indices)
    rows = tf.math.unsorted_segment_sum(change.values, places, tf.size(unique))
    return w.scatter_sub(tf.IndexedSlices(0.1 * rows, unique))


@pytest.mark.parametrize(
    ("fn", "inputs", "out", "rows"),
    [
        (tf.gather, (TABLE, IDS), "--", ALL_REDUCE * 12),
        (lambda a, i: tf.gather_nd(a, i[:, None]), (TABLE, IDS), "--", ALL_REDUCE * 12),
        (grad(tf.gather), (TABLE, IDS), "x-", ALL_REDUCE * 12),
        (sparse_descent, (VARIABLE, IDS), "x-", ALL_REDUCE * 12),
        (scatter_add, (VARIABLE, IDS, ROWS), "x-", 0),
        (
            lambda a, i, u: tf.tensor_scatter_nd_update(a, i[:, None], u),
            (TABLE, IDS, ROWS),
            "x-",
            0,
        ),
        (lambda i, u: tf.scatter_nd(i[:, None], u, [62, 8]), (IDS, ROWS), "x-", 0),
        (lambda i: tf.one_hot(i, 62), (IDS,), "-x", 0),
        (lambda *a: tf.sparse.segment_mean(*a, 3), (TABLE, IDS, BAGS), "--", ALL_REDUCE * 3),
    ],
)
def test_a_table_is_never_gathered(config, fn, inputs, out, rows):
    program = compare(fn, *inputs, out=out, config=config)
    assert program.bytes_per_device <= rows * ROW
    assert not any(fallback.bytes for fallback in program.fallbacks)


def test_a_sparse_update_happens_in_place():
    program = compare(lambda *a: [scatter_add(*a)][:0], VARIABLE, IDS, ROWS)
    ops = {node.op for node in program.graph_def.node}
    assert "ResourceScatterAdd" in ops
    assert not ops & {"ReadVariableOp", "AssignVariableOp"}


def test_many_updates_are_added_up_before_they_move():
    points, updates = T((400, 1), "x-", "int32", high=4), T((400, 8), "x-")
    program = compare(tf.tensor_scatter_nd_add, T((4, 8)), points, updates)
    assert program.bytes_per_device == ALL_REDUCE * 4 * ROW


def test_sorted_segments_do_not_gather_their_rows():
    assert kinds(compare(tf.math.segment_mean, T((12, 8), "x-"), BAGS)) == ["all_reduce"]


@pytest.mark.parametrize("bad", [-2, 62, 63, 2**31 - 1])
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, i: tf.gather(w, i),
        lambda w, i: tf.gather_nd(w, i[:, None]),
        lambda w, i: scatter_add(w, i, tf.ones([2, 8])),
        lambda w, i: w.scatter_nd_update(i[:, None], tf.ones([2, 8])),
    ],
)
def test_an_index_outside_the_table_raises_even_if_it_falls_in_padding(fn, bad):
    w = VARIABLE.sharded(dr.Mesh(X4))
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{bad} is not in \[0, 62\)"):
        dr.function(fn)(w, tf.constant([3, bad]))
    np.testing.assert_array_equal(w.numpy(), VARIABLE.array())


def test_a_long_table_is_checked_without_a_table_of_its_length():
    table = T((100_000,), "x")
    program = compare(tf.gather, table, T((3,), dtype="int64", value=[0, 99_999, 25_000]), tol=0)
    assert max(v.size for node in program.graph.walk() for v in node.outputs) < 10
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"100000 is not in \[0, 100000\)"):
        dr.function(lambda a, i: tf.gather(a, i))(table.sharded(dr.Mesh(X4)), tf.constant(100_000))


def test_bad_indices_can_be_ignored():
    def both(a, i, u):
        policy = {"indices": i, "bad_indices_policy": "IGNORE"}
        return R.GatherNd(params=a, **policy), R.TensorScatterAdd(tensor=a, updates=u, **policy)

    compare(both, TABLE, T((4, 1), dtype="int32", value=[[-1], [5], [63], [99]]), T((4, 8)))


@pytest.mark.parametrize(
    "fn", [tf.math.segment_sum, lambda a, s: tf.sparse.segment_sum(a, s, s, 4)]
)
def test_segments_out_of_order_raise(fn):
    rows = T((4, 8), "x-").sharded(dr.Mesh(X4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not increasing"):
        dr.function(lambda a, s: fn(a, s))(rows, tf.constant([0, 2, 1, 3]))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "complex64", "string"])
def test_every_dtype_is_gathered_and_scattered_bit_for_bit(config, dtype):
    def both(a, i, u):
        return tf.gather(a, i), tf.tensor_scatter_nd_update(a, i[:, None], u)

    ids = T((6,), "x", "int32", high=5)
    compare(both, T((5, 3), "x-", dtype), ids, T((6, 3), dtype=dtype), config=config, tol=0)


def test_signed_zeros_and_nans_survive_a_gather(config):
    table = T((5,), "x", value=[-0.0, 0.0, np.nan, -np.inf, 1.0])
    compare(tf.gather, table, T((5,), dtype="int32", value=range(5)), config=config, tol=0)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_indices_may_have_any_shape(shape):
    def both(w, i, rows):
        return tf.gather(w, i), scatter_add(w, i, rows)

    compare(both, VARIABLE, T(shape, dtype="int32", high=62), T((*shape, 8)))


def test_shapes_that_depend_on_the_data_are_right_and_their_gathers_are_listed(config):
    def chosen(a, i):
        return tf.boolean_mask(a, i > 30), tf.where(a > 0), tuple(tf.unique_with_counts(i))

    program = compare(chosen, T((7, 3), "x-"), T((7,), "x", "int32", high=62), config=config, tol=0)
    assert set(program.fallbacks) == {"Where", "UniqueWithCounts"}
