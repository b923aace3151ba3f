import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare, layout


def test_the_batch_keeps_its_axis_through_a_table_that_is_sharded_over_it_too():
    def forward(table, tokens, up, down):
        return tf.tanh(tf.gather(table, tokens) @ up) @ down

    inputs = T((8, 16), "-x"), T((32, 8), "x-", "int32"), T((16, 64), "x-"), T((64, 16), "-x")
    program = compare(forward, *inputs)
    assert program.graph.results[0].layout.specs == ("x", None, None)
    assert program.bytes_per_device <= 3 / 4 * 4 * (8 * 16 + 2 * 16 * 64)


def test_a_small_batch_gives_its_axis_to_a_large_weight():
    mesh = dr.Mesh.abstract({"x": 4})
    x = dr.TensorSpec([256, 256], tf.float32, layout("x-", mesh))
    w = dr.TensorSpec([256, 32768], tf.float32, layout("-x", mesh))
    program = dr.function(lambda x, w: tf.reduce_sum(tf.tanh(x @ w), 1)).lower(x, w)
    assert program.bytes_per_device < 2 * 4 * 256 * 256


def test_attention_with_dropout_on_a_sharded_sequence_moves_no_scores():
    def attend(query, key, value, seed):
        with tf.GradientTape() as tape:
            tape.watch(operands := [query, key, value])
            scores = tf.nn.softmax(tf.transpose(tf.matmul(key, query, transpose_b=True)))
            scores = tf.where(tf.range(256) > 3, scores, 0.0)
            kept = tf.nn.experimental.stateless_dropout(scores, 0.1, seed)
            loss = tf.reduce_sum(tf.square(kept @ value))
        return tape.gradient(loss, operands)

    program = compare(attend, *[T((256, 4), "x-")] * 3, T((2,), dtype="int32"), tol=1e-3)
    assert max(collective.bytes for collective in program.collectives) < 256 * 256 / 4
