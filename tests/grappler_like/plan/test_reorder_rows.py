"""Flattening a batch with a sharded sequence moves nothing, if the rows are treated apart."""

import pytest
import tensorflow as tf

from tests.oracle import XY, T, compare, grad, kinds

SEQUENCE, LABELS = T((4, 6, 5), "xy-"), T((4, 6), "xy", "int32", high=5)


def dense(x, w, bias):
    return tf.reshape(tf.nn.gelu(tf.reshape(x, [-1, 5]) @ w + bias), [*x.shape[:2], 3])


def test_a_flat_dense_layer_needs_only_the_sums_for_its_weights():
    inputs = SEQUENCE, T((5, 3)), T((3,))
    assert not kinds(compare(dense, *inputs, mesh=XY, out="xy-"))
    assert set(kinds(compare(grad(dense), *inputs, mesh=XY, out="xy-,--,-"))) == {"all_reduce"}


def test_cross_entropy_leaves_the_logits_where_they_are():
    def losses(labels, logits):
        sparse = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return sparse + tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 5), logits)

    assert not kinds(compare(losses, LABELS, SEQUENCE, mesh=XY, out="xy"))
    assert not kinds(compare(grad(losses), LABELS, SEQUENCE, mesh=XY, out="xy-"))


def test_an_embeddings_gradient_is_added_up_in_place():
    assert kinds(compare(grad(tf.gather), T((5, 3)), LABELS, mesh=XY)) == ["all_reduce"]


def test_a_dilated_convolution_keeps_its_images():
    def convolve(x, w):
        return tf.nn.convolution(x, w / 4, padding="SAME", dilations=2)

    program = compare(grad(convolve), T((8, 5, 6, 2), "x---"), T((3, 3, 2, 2)), out="x---,----")
    assert kinds(program) == ["all_reduce"]


@pytest.mark.parametrize(
    ("shape", "spec"),
    [((4, 6, 5), "xy-"), ((3, 7, 5), "-x-"), ((3, 8, 5), "x--"), ((3, 7, 5), "yx-")],
)
def test_ops_that_mind_the_order_of_rows_get_it(shape, spec):
    def mixed(x, other):
        rows = tf.tanh(tf.reshape(x, [-1, 5]))
        score = tf.reduce_sum(rows * tf.reshape(other, [-1, 5]), 1)
        ranked = score * tf.range(score.shape[0], dtype=tf.float32)
        return tf.cumsum(score), tf.argmax(score), ranked[::-2], tf.tile(score, [2]), ranked

    compare(mixed, T(shape, spec), T(shape, "--x"), mesh=XY)
    compare(mixed, T(shape, spec), T(shape), mesh=XY)
