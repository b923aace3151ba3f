"""Ranks, scans, diagonals and a decoder's cache work along a sharded dimension."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.oracle import T, compare, grad

NAN, INF, ALL_REDUCE = np.nan, np.inf, 2 * 3 / 4
COLUMNS, SQUARE = T((8, 64), "-x"), T((8, 8), "x-")
ODD = [
    [NAN, 1, 2, NAN, 2],
    [NAN] * 5,
    [NAN, -INF, -INF, NAN, -INF],
    [-INF, np.finfo("f").min, -INF, INF, INF],
    [0.0, -0.0, 0.0, -0.0, NAN],
]


@pytest.mark.parametrize(
    ("fn", "inputs", "out", "items"),
    [
        (lambda a: tf.argmax(a, 1), [COLUMNS], "-", 2 * ALL_REDUCE * 8),
        (lambda a: tuple(tf.math.top_k(a, 2)), [COLUMNS], "--,--", 3 * 8 * 2 * 2),
        (tf.argsort, [COLUMNS], "--", 3 * 8 * 16),
        (lambda a: tf.math.in_top_k(tf.range(8), a, 9), [COLUMNS], "-", 2 * ALL_REDUCE * 8),
        (lambda a: tf.cumsum(a, 1), [COLUMNS], "-x", 3 * 8),
        (grad(lambda a: tf.cumsum(a, 1) / 64), [COLUMNS], "-x", 2 * 3 * 8),
        (lambda a: tf.linalg.band_part(a, -1, 0), [SQUARE], "x-", 0),
        (tf.linalg.diag_part, [SQUARE], "x", 0),
        (tf.linalg.diag_part, [T((8, 8), "-x")], "x", 0),
        (lambda a: tf.linalg.set_diag(a, tf.ones(8)), [SQUARE], "x-", 0),
        (tf.linalg.diag, [T((8,), "x")], "x-", 0),
        (lambda a: tf.nn.depth_to_space(a, 2), [T((1, 8, 2, 4), "-x--")], "-x--", 0),
        (lambda a: tf.tile(a, [2, 1]), [SQUARE], "x-", 4 * 8),
        (lambda a: tf.tile(a, [50, 1]), [SQUARE], "x-", 6 * 8),
    ],
)
def test_only_what_the_op_needs_is_moved(fn, inputs, out, items):
    assert compare(fn, *inputs, out=out).bytes_per_device == 4 * items


def test_argmax_and_in_top_k_treat_nan_and_infinity_as_the_kernels_do(config):
    def ranks(a):
        return tf.argmax(a, 1), tf.argmin(a, 1), tf.math.in_top_k([1, 0, 1, 3, 0], a, 2)

    compare(ranks, T((5, 5), "-x", value=ODD), config=config)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "float64"])
def test_argmax_takes_the_first_of_equals_in_every_dtype(dtype):
    x = T((3, 5), "-x", dtype, value=[[0, 1, 1, 0, 1], [0] * 5, [1, 1, 1, 1, 0]])
    compare(lambda a: (tf.argmax(a, 1), tf.argmin(a, 1)), x)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_top_k_passes_over_nan_as_the_kernel_does(k):
    rows = T((5, 39)).array()
    rows[0], rows[1, 10:20], rows[2, 10], rows[3, 30], rows[4, 0] = (np.nan,) * 5
    compare(lambda a: tuple(tf.math.top_k(a, k)), T(rows.shape, "-x", value=rows))


def test_top_k_never_picks_padding(config):
    x = T((2, 25), "-x", value=[[-INF] * 25, [-INF] * 24 + [-1]])
    compare(lambda a: tuple(tf.math.top_k(a, 3)), x, config=config, tol=0)


def test_a_range_is_made_block_by_block():
    program = compare(lambda a: a + tf.range(4000), T((4000,), "x", "int32"))
    assert max(v.size for node in program.graph.walk() for v in node.outputs) == 1000


@pytest.mark.parametrize("start", [-3, 0, 3, 8, 99])
def test_a_cache_sharded_along_its_length_is_updated_where_it_lies(start):
    def update(cache, new, at):
        return xla.dynamic_update_slice(cache, new, tf.stack([0, at]))

    inputs = T((2, 10), "-x"), T((2, 2)), T((), dtype="int32", value=start)
    assert compare(update, *inputs, out="-x", tol=0).bytes_per_device == 0
