import pytest
import tensorflow as tf

from tests.oracle import T, grad
from tests.varying import compare_sizes

pytestmark = pytest.mark.tpu


def test_sizes_are_padded_to_a_few_and_give_the_same_answer(tpu, mesh):
    def loss(x, w, labels):
        x = tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x
        x = tf.nn.experimental.stateless_dropout(x, 0.25, [1, 2])
        logits = tf.tensordot(x, w, 1)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    def inputs(size):
        return [T((*size, 4), "x--"), T((4, 8), "-y"), T(size, "x-", "int32")]

    sizes = [(4, 4), (5, 3), (3, 7), (8, 2), (1, 6), (9, 5), (12, 8)]
    compare_sizes(grad(loss), inputs, sizes, mesh)
    assert len(tpu.modules) == 3
