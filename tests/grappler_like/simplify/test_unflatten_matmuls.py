"""A tensordot over a sharded sequence gathers nothing, forwards or backwards."""

import pytest
import tensorflow as tf

from tests.oracle import XY, T, compare, grad, kinds

X, W = T((3, 7, 6), "xy-"), T((6, 5))


def dense(x, w):
    return tf.tensordot(x, w / 4, 1)


def test_a_dense_layer_needs_no_communication():
    assert not kinds(compare(dense, X, W, mesh=XY, out="xy-"))


def test_its_gradients_need_only_the_sum_for_the_weights():
    assert kinds(compare(grad(dense), X, W, mesh=XY, out="xy-,--")) == ["all_reduce"]


def test_merged_dimensions_may_be_contracted():
    def project(x, w):
        return tf.tensordot(x, w, 2)

    program = compare(project, T((2, 3, 5, 6), "---x"), T((5, 6, 2, 3), "-x--"))
    assert kinds(program) == ["all_reduce"]


def test_the_batch_may_be_of_unknown_size():
    def selected(x, w, keep):
        dx, dw = grad(dense)(tf.gather(x, tf.where(keep)[:, 0]), w)
        return tf.reduce_sum(dx, 0), dw

    keep = T((3,), dtype="bool", value=[1, 0, 1])
    assert kinds(compare(selected, T(X.shape, "-x-"), W, keep)) == ["all_reduce"]


@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_sides_that_were_merged_differently_still_multiply(flip_a, flip_b):
    def multiply(a, b):
        a, b = tf.reshape(a, [6, 6]), tf.reshape(b, [6, 6])
        product = tf.matmul(a, b, transpose_a=flip_a, transpose_b=flip_b)
        return tf.reshape(product, [4, 9]), tf.matmul(b, a, flip_a, flip_b) + 1

    compare(multiply, T((2, 3, 3, 2), "-x--"), T((2, 3, 6), "--x"))
