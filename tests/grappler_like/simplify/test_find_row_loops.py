"""A loop over independent rows runs on each device's own rows. Any other loop keeps its meaning."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare, grad, kinds, layout, nodes_after


def by_index(x):
    return tf.map_fn(lambda i: x[i] * tf.cast(i, x.dtype), tf.range(x.shape[0]), x.dtype)


def positive_mean(row):
    kept = tf.boolean_mask(row, row > 0)
    return tf.cond(tf.size(kept) > 2, lambda: tf.reduce_mean(kept), lambda: row[0])


def halvings(row):
    start = (tf.reduce_sum(tf.abs(row)), 0)
    return tf.while_loop(lambda v, n: v > 0.5, lambda v, n: (v / 2, n + 1), start)[1]


def checked(row):
    tf.debugging.assert_positive(tf.reduce_sum(row * row))  # The padding would fail.
    return row + 1


MAPS = {
    "map_fn": lambda x: tf.map_fn(tf.cumsum, x),
    "several": lambda x: tf.map_fn(lambda a: (a[0] * a[1], a[1] + 1), (x, x[:, 0])),
    "by index": by_index,
    "branch": lambda x: tf.map_fn(positive_mean, x),
    "inner loop": lambda x: tf.map_fn(halvings, x, tf.int32),
    "nested": lambda x: tf.map_fn(lambda row: tf.map_fn(tf.sin, row), x),
    "chained": lambda x: tf.map_fn(tf.sin, tf.map_fn(tf.cumsum, x) + 1),
    "check": lambda x: tf.map_fn(checked, x),
    "vectorized": lambda x: tf.vectorized_map(lambda row: row[tf.argmax(row)], x),
    "in a loop": lambda x: tf.while_loop(
        lambda i, v: i < 2, lambda i, v: (i + 1, tf.map_fn(tf.cumsum, v)), (0, x)
    )[1],
}


@pytest.mark.parametrize("rows", [8, 5])
@pytest.mark.parametrize("name", MAPS)
def test_independent_rows_stay_on_their_devices(name, rows, config):
    program = compare(MAPS[name], T((rows, 6), "x-"), config=config)
    assert not kinds(program)
    assert not program.fallbacks


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("rows", [8, 5])
def test_the_gradient_only_sums_that_of_the_weights(rows, variable, config):
    def gradients(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            tape.watch(w)
            y = tf.map_fn(lambda row: tf.tanh(row @ w) + row[:, :4], x)
        return tape.gradient(y, [x, w])

    inputs = T((rows, 2, 6), "x--"), T((6, 4), variable=variable)
    assert kinds(compare(gradients, *inputs, config=config)) == ["all_reduce"]


def test_each_device_is_charged_its_own_rows():
    program = compare(lambda x, w: tf.map_fn(lambda r: r @ w, x), T((8, 2, 6), "x--"), T((6, 6)))
    assert program.flops_per_device == 2 * (2 * 2 * 6 * 6)


def test_unseeded_draws_differ_between_rows_and_agree_between_replicas():
    noisy = dr.function(lambda x: tf.map_fn(lambda row: row + tf.random.uniform([3]), x))
    x = dr.shard(np.zeros((6, 3), np.float32), layout("x-", dr.Mesh(XY)))
    result = noisy(x)
    assert len(np.unique(result.numpy())) == 18
    np.testing.assert_array_equal(result.shards[0], result.shards[1])
    assert not kinds(noisy.lower(x))


def rows_of(x, body):
    def step(i, rows):
        return i + 1, body(i, rows)

    start = tf.TensorArray(x.dtype, x.shape[0], clear_after_read=False).unstack(x)
    return tf.while_loop(lambda i, _: i < x.shape[0], step, (0, start))[1].stack()


DEPENDENT = {
    "scan": lambda x: tf.scan(lambda total, row: total + row, x),
    "fold": lambda x: tf.foldl(lambda total, row: total / 2 + row, x),
    "previous row": lambda x: rows_of(x, lambda i, a: a.write(i, a.read(tf.maximum(i - 1, 0)) + 1)),
    "mirrored row": lambda x: rows_of(x, lambda i, a: a.write(i, a.read(x.shape[0] - 1 - i) + 1)),
    "first row": lambda x: rows_of(x, lambda i, a: a.write(0, a.read(i) + a.read(0))),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_loop_whose_rows_depend_on_each_other_is_left_alone(name):
    nodes = nodes_after("find_row_loops", DEPENDENT[name], T((8, 3), "x-"))
    assert "MapRows" not in {node.op for node in nodes}


@pytest.mark.parametrize(("rows", "weights"), [("--y", "--"), ("x--", "-y")])
def test_a_loop_is_still_partitioned_inside_where_that_divides_more(rows, weights):
    def apply(x, w):
        return tf.map_fn(lambda row: row @ w, x)

    inputs = T((4, 2, 6), rows), T((6, 6), weights)
    nodes = nodes_after("find_row_loops", apply, *inputs, mesh=XY)
    assert "MapRows" not in {node.op for node in nodes}


@pytest.mark.parametrize(("mesh", "spec"), [(X4, "x-"), (XY, "xy"), (XY, "(yx)-")])
@pytest.mark.parametrize("name", ["by index", "branch", "nested", "chained"])
def test_any_gradient_is_right_whether_or_not_its_loop_is_divided(name, mesh, spec):
    compare(grad(MAPS[name]), T((5, 6), spec), mesh=mesh)
