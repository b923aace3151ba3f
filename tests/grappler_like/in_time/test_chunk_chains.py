import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, compare, grad, kinds

pytestmark = pytest.mark.usefixtures("small_chunks")


def loops(program):
    return sum(node.op == "While" for node in program.graph.walk())


def largest(program):
    return max(value.size for node in program.graph.walk() for value in node.outputs)


def causal(scores):
    places = tf.range(scores.shape[-1])
    return tf.where(places[:, None] >= places, scores, -1e9)


def by_matmul(q, k, v):
    return tf.nn.softmax(causal(tf.matmul(q, k, transpose_b=True) * 0.5)) @ v


def by_einsum(q, k, v):
    future = 1 - tf.linalg.band_part(tf.ones([q.shape[2]] * 2), -1, 0)
    scores = tf.einsum("bhqd,bhkd->bqhk", q, k) / 2 - 1e9 * future[:, None]
    return tf.einsum("bqhk,bhkd->bhqd", tf.nn.softmax(scores), v)


def by_hand(q, k, v):
    scores = tf.matmul(q, k, transpose_b=True)
    weights = tf.exp(scores - tf.stop_gradient(tf.reduce_max(scores, -1, keepdims=True)))
    return weights / tf.reduce_sum(weights, -1, keepdims=True) @ v


def with_dropout(q, k, v):
    weights = tf.nn.softmax(causal(tf.matmul(q, k, transpose_b=True)))
    return tf.nn.experimental.stateless_dropout(weights, 0.25, [1, 2]) @ v


def with_grouped_heads(q, k, v):
    return by_matmul(q, *(tf.repeat(x[:, :2], 2, axis=1) for x in (k, v)))


def then_projected(attention):
    return grad(lambda *qkv: attention(*qkv) @ tf.constant(T((4, 4)).array()) * 0.1)


@pytest.mark.parametrize(
    ("attention", "spec", "length"),
    [
        (by_matmul, "xy--", 128),
        (by_matmul, "-yx-", 131),
        (by_einsum, "x-y-", 160),
        (by_hand, "xy--", 127),
        (with_dropout, "xy--", 127),
        (with_dropout, "--(xy)-", 190),
        (with_grouped_heads, "x---", 128),
    ],
)
def test_attention_and_its_gradient_never_hold_the_scores(attention, spec, length, config):
    x = T((2, 4, length, 4), spec)
    program = compare(then_projected(attention), x, x, x, mesh=XY, config=config)
    assert loops(program) >= 2
    assert largest(program) <= length * length // 2


def test_a_loop_with_collectives_may_give_a_replicated_result_as_it_is(config):
    """With one column, a stack of rows needs no reshape."""

    def attend(q, k):
        weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True))
        return weights @ k, tf.reduce_sum(weights * weights)

    program = compare(grad(attend), T((84, 1)), T((2048, 1), "x-"), mesh=XY, config=config)
    assert loops(program)


def test_attention_whose_queries_are_its_keys_and_are_made_in_the_chain():
    def attend(x):
        long = tf.tanh(tf.einsum("ls,bsd->bld", tf.constant(T((96, 3)).array()), x))
        return by_matmul(long, long, long)[:, :3]

    assert loops(compare(attend, T((64, 3, 7), "x--"), mesh=XY))


def test_a_language_models_logits_are_made_once_and_in_chunks():
    def loss_and_gradients(x, w, labels):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ w)
            loss = tf.reduce_mean(losses)
        return loss, *tape.gradient(loss, [x, w])

    labels = T((4, 101), "x-", "int32", high=1000)
    for columns in ("--", "-y"):
        inputs = T((4, 101, 4), "x--"), T((4, 1000), columns), labels
        program = compare(loss_and_gradients, *inputs, mesh=XY)
        assert largest(program) <= 101 * 1000 // 4
        assert program.flops_per_device < 2 * 101 * 1000 * (3 * 2 * 4 + 16)


def test_a_bad_label_raises_as_it_does_unsharded():
    mesh = dr.Mesh(XY)
    loss = dr.function(
        lambda x, w, labels: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ w)
    )
    inputs = T((400, 4), "x-"), T((4, 1000)), T((400,), "x", "int32", value=1000)
    placed = [each.sharded(mesh) for each in inputs]
    assert loops(loss.lower(*placed))
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 1000"):
        loss(*placed)


@pytest.mark.parametrize("reduce", [tf.reduce_min, tf.reduce_mean, tf.reduce_logsumexp])
def test_any_reduction_of_pairwise_distances_runs_in_chunks(reduce):
    def nearest(x, y):
        distances = tf.reduce_sum(tf.square(x[:, None] - y), -1)
        return reduce(distances, 0) if reduce is not tf.reduce_logsumexp else reduce(distances, 1)

    assert largest(compare(nearest, T((403, 3), "x-"), T((301, 3)))) <= 101 * 301 // 2


def test_scores_that_are_returned_are_not_computed_twice():
    def weights_too(q, v):
        weights = tf.nn.softmax(tf.matmul(q, q, transpose_b=True))
        return weights @ v, weights

    assert not loops(compare(weights_too, T((4, 128, 4), "x--"), T((4, 128, 4), "x--")))


def test_a_matrix_that_many_iterations_read_is_kept():
    def sinkhorn(x, y):
        kernel, u = tf.exp(tf.matmul(x, y, transpose_b=True) * 0.1), tf.ones([4, 128, 1])
        for _ in range(3):
            u = 1 / (kernel @ (1 / tf.matmul(kernel, u, transpose_a=True)))
        return u

    assert not loops(compare(sinkhorn, T((4, 128, 4), "x--"), T((4, 128, 4), "x--")))


def test_a_variable_that_is_written_between_two_sinks_keeps_its_order():
    def twice(q, v):
        weights = tf.nn.softmax(tf.matmul(q, q, transpose_b=True))
        v.assign(weights @ v)
        return weights @ v

    assert loops(compare(twice, T((4, 128, 4), "x--"), T((4, 128, 4), "x--", variable=True))) == 2


def test_keys_and_values_of_a_sharded_sequence_arrive_a_few_heads_at_a_time(config):
    x = T((1, 8, 256, 4), "--x-")
    program = compare(then_projected(by_matmul), x, x, x, config=config, out="--x-,--x-,--x-")
    assert set(kinds(program)) == {"all_gather", "reduce_scatter"}
    assert max(np.prod(each.shape) for each in program.collectives) < 8 * 256 * 4


def test_a_million_tokens_are_planned_in_a_few_gigabytes():
    mesh = dr.Mesh.abstract({"sequence": 64})
    layout = dr.Layout([None, None, "sequence", None], mesh)
    x = dr.TensorSpec([1, 32, 1 << 20, 128], tf.float32, layout)
    assert dr.function(grad(by_matmul)).lower(x, x, x).peak_bytes_per_device < 8 << 30
