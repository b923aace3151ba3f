"""A chain of movements costs what its net effect does."""

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import T, compare

ROWS, ROW = T((16, 6), "x-"), 6 * 4


def laplacian(a):
    padded = tf.pad(a, [[1, 1], [0, 0]])
    return padded[2:] - 2 * padded[1:-1] + padded[:-2]


@pytest.mark.parametrize(
    ("fn", "rows"),
    [
        (lambda a: tf.pad(a, [[1, 0], [0, 0]])[:-1], 1),
        (laplacian, 2),
        (lambda a: tf.concat([a[1:], a[:1]], 0), 1),
        (lambda a: tf.concat(tf.split(a, 2), 0), 0),
        (lambda a: tf.reverse(a[::-1], [0]), 0),
        (lambda a: tf.roll(tf.roll(a, 7, 0), -6, 0), 1),
    ],
)
def test_a_chain_moves_only_its_net_effect(fn, rows):
    assert compare(fn, ROWS, out="x-").bytes_per_device == rows * ROW


def test_moving_a_replicated_tensor_into_a_sharded_one_is_free():
    assert compare(lambda a: tf.roll(a, 5, 0)[3:], T((15, 6)), out="x-").bytes_per_device == 0


def test_a_slice_that_is_wanted_whole_goes_straight_to_everyone():
    assert compare(lambda a: a[2:6], ROWS, out="--").bytes_per_device == 4 * ROW


def overwrite(a, n):
    new = tf.roll(a, 1, 0)[n::2]
    return tf.raw_ops.TensorStridedSliceUpdate(input=a, begin=[n], end=[99], strides=[2], value=new)


STEPS = [
    lambda a, n: a[n:],
    lambda a, n: a[:: n + 1],
    lambda a, n: a[:: -n - 1, ::-1],
    lambda a, n: tf.pad(a, [[n, 1], [0, 1]]),
    lambda a, n: tf.pad(a, [[1, n], [0, 0]], constant_values=7),
    lambda a, n: tf.roll(a, n, 0),
    lambda a, n: tf.concat([a, a[n:]], 0),
    lambda a, n: tf.tile(a, [n + 1, 1]),
    lambda a, n: tf.raw_ops.StridedSliceGrad(
        shape=[a.shape[0] * (n + 1), a.shape[1]], begin=[0], end=[999], strides=[n + 1], dy=a
    ),
    overwrite,
]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2)), min_size=2, max_size=4),
    st.sampled_from(["x-", "xy", "(yx)-", "--"]),
    st.sampled_from(["x-", "yx", "--"]),
)
def test_any_chain_agrees_with_tensorflow(config, steps, spec, out):
    def chain(a):
        for step, n in steps:
            a = step(a, n)
        return a

    compare(chain, T((9, 3), spec), mesh={"x": 3, "y": 2}, config=config, out=out, tol=0)
