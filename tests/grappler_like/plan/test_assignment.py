"""An axis that an op cannot keep moves to another dimension, if that is cheaper than a gather."""

import pytest
import tensorflow as tf

from tests.oracle import T, compare, grad, kinds

ALONG_ROWS = {
    "sort": tf.sort,
    "fft": lambda x: tf.abs(tf.signal.fft(tf.complex(x, x))),
}


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_an_axis_moves_to_the_batch_and_back(name):
    program = compare(ALONG_ROWS[name], T((7, 16), "-x"), out="-x")
    assert kinds(program) == ["all_to_all", "all_to_all"]


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_it_is_gathered_if_the_result_is_wanted_whole(name):
    assert kinds(compare(ALONG_ROWS[name], T((7, 16), "-x"), out="--")) == ["all_gather"]


def test_a_mean_of_partial_sums_is_reduced_last():
    program = compare(lambda x, w: tf.reduce_mean(x @ w), T((8, 8), "-x"), T((8, 8), "x-"))
    assert program.bytes_per_device == 6


def test_sampling_from_sharded_rows_moves_nothing():
    def sample(logits):
        return tf.random.stateless_categorical(logits, 3, [3, 11])

    assert not kinds(compare(sample, T((301, 700), "x-"), out="x-"))


@pytest.mark.parametrize("height", [8, 7])
def test_upsampling_by_a_whole_number_gathers_nothing(height):
    def upsample(images):
        return tf.image.resize(images, [3 * height, 6], "nearest")

    program = compare(grad(upsample), T((2, height, 3, 2), "-x--"), out="-x--")
    assert set(kinds(program)) <= ({"exchange"} if height % 4 else set())


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_it_moves_to_the_batch_if_the_result_may_lie_anywhere(name):
    program = compare(lambda x: ALONG_ROWS[name](x) * 2, T((8, 16), "-x"))
    assert kinds(program) == ["all_to_all"]


def test_it_is_gathered_if_a_later_op_has_another_use_for_the_axis():
    program = compare(lambda a, x: a @ ALONG_ROWS["fft"](x), T((64, 8), "x-"), T((8, 16), "-x"))
    assert kinds(program) == ["all_gather"]


def test_a_slab_fft_takes_two_all_to_alls_without_any_hint():
    def solve(u):
        u = tf.signal.fft(tf.transpose(tf.signal.fft2d(u), [1, 2, 0]))
        return tf.signal.ifft2d(tf.transpose(tf.signal.ifft(u * 0.9), [2, 0, 1]))

    program = compare(solve, T((8, 8, 8), "x--", "complex64"), tol=1e-3)
    assert kinds(program) == ["all_to_all"] * 2
    assert program.bytes_per_device == 2 * 3 / 4 * (2 * 8 * 8 * 8)
