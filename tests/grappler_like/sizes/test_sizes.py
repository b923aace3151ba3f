"""Programs on sizes that vary, both as one program and padded as for a TPU."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, grad, layout
from tests.varying import compare_sizes, padded_as_for_a_tpu

SIZES = [(8, 5), (5, 7), (1, 3), (11, 4)]


def soiled(fn):
    """The same function, but its first argument has NaN in its padding."""
    return lambda x, *others: fn(x * tf.stop_gradient(x / x), *others)


def inputs(spec):
    return lambda size: [T((*size, 4), spec), T((4, 6), "-y"), T(size, spec[:2], "int32", high=6)]


def cross_entropy(x, w, labels):
    logits = tf.tensordot(x, w, 1)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def attend(x, w, labels):
    length = tf.shape(x)[1]
    is_earlier = tf.range(length)[:, None] >= tf.range(length)
    scores = tf.where(is_earlier, tf.matmul(x, x, transpose_b=True), -1e9)
    return tf.nn.softmax(scores) @ x


def recur(x, w, labels):
    steps = tf.transpose(x, [1, 0, 2])
    return tf.scan(lambda state, step: tf.tanh(state * step + w[:, 0]), steps, x[:, 0])


def branch(x, w, labels):
    return tf.cond(w[0, 0] > 0, lambda: x * tf.reduce_mean(x), lambda: tf.sin(x) * w[0, 1])


PADDABLE = {
    "cross_entropy": cross_entropy,
    "attend": attend,
    "moments": lambda x, w, labels: tf.nn.moments(x, [0, 1]),
    "broadcast": lambda x, w, labels: x * tf.reduce_max(x, 1, keepdims=True) + w[:, 0],
    "shift": lambda x, w, labels: x[:, 1:] - x[:, :-1],
    "positions": lambda x, w, labels: x + tf.tile(w, [2, 1])[: tf.shape(x)[1], :4],
    "einsum": lambda x, w, labels: tf.einsum("btd,bsd,de->sbte", x, x, w),
    "columns": lambda x, w, labels: tf.concat([x, x * x], -1)[..., 2:7],
    "lookup": lambda x, w, labels: tf.gather(tf.transpose(w), labels) * x,
    "convolve": lambda x, w, labels: tf.nn.conv1d(x, tf.stack([w, -w, w * w]), 1, "SAME"),
    "dropout": lambda x, w, labels: tf.nn.experimental.stateless_dropout(x, 0.5, [1, 2]),
    "cumsum": lambda x, w, labels: tf.cumsum(x, 1, reverse=True),
}
OTHERS = {"recur": recur, "branch": branch}


@pytest.mark.parametrize("name", PADDABLE | OTHERS)
def test_a_batch_of_any_size_stays_sharded_through_a_gradient(name, config):
    made = compare_sizes(soiled(grad((PADDABLE | OTHERS)[name])), inputs("x--"), SIZES, XY, config)
    assert made.counts == (1, 1)
    gathers = [node for node in made.general[0].walk() if node.op == "DTensorAllGather"]
    assert [node.origin.op for node in gathers if "x" in node.attrs["_axes"]] == []


@pytest.mark.parametrize("name", PADDABLE)
def test_padding_changes_nothing(name):
    with padded_as_for_a_tpu():
        sizes = [(3, 3), (5, 7), (2, 5), (8, 8), (1, 4)]
        made = compare_sizes(soiled(grad(PADDABLE[name])), inputs("x--"), sizes, XY)
    assert made.counts == (2, 0)
    assert (4, 8, 4) in [param.shape for param in made.special[1].params]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, labels: x[::-1],
        lambda x, w, labels: tf.concat([x, x[1:]], 0),
        lambda x, w, labels: tf.reshape(x, [-1, 2]),
        lambda x, w, labels: tf.reshape(tf.transpose(x, [1, 0, 2]), [-1]) + tf.reshape(x, [-1]),
        lambda x, w, labels: tf.boolean_mask(x, labels > 2),
        lambda x, w, labels: tf.sort(x, 0),
        lambda x, w, labels: tf.reduce_mean(labels, 0),
        lambda x, w, labels: tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=[1, 1, 4]),
    ],
)
@pytest.mark.parametrize("spec", ["x--", "(xy)--", "yx-"])
def test_what_a_rule_cannot_do_on_unknown_sizes_is_still_exact(fn, spec):
    def placed(size):
        return [T((*size, 4), spec), T((4, 6)), T(size, "y-", "int32")]

    assert compare_sizes(soiled(fn), placed, [*SIZES, (0, 2)], XY).counts[0] == 2


def test_an_op_that_cannot_be_padded_is_specialised():
    with padded_as_for_a_tpu():
        made = compare_sizes(lambda x: x[::-1], lambda n: [T((n, 2), "x-")], [5, 6, 7])
    assert made.counts == (3, 0)


def test_a_call_that_breaks_a_guard_gets_another_program():
    made = compare_sizes(lambda x: x[:6] * 2, lambda n: [T((n, 2), "-x")], [9, 8, 7, 4, 3, 12])
    assert made.counts == (1, 2)


def test_sizes_that_were_equal_so_far_may_part_and_broadcast():
    sizes = [(4, 4), (6, 6), (5, 1), (7, 7), (1, 3)]
    made = compare_sizes(grad(tf.multiply), lambda size: [T((n, 2), "x-") for n in size], sizes)
    assert made.counts == (1, 2)


def test_a_shape_function_that_is_wrong_without_a_size_is_not_believed():
    def fn(x):
        return tf.reduce_sum(tf.linalg.diag(x, k=2) + 1, [1, 2])

    made = compare_sizes(fn, lambda n: [T((4, n), "x-")], [3, 5, 6], must_generalise=False)
    assert made.counts == (3, 0)


def test_a_batch_of_any_size_is_looked_up_in_rows_on_the_same_axis(config):
    def placed(size):
        return [T((9, 4), "x-"), T((size,), "x", "int32")]

    def fn(table, ids):
        return dr.relayout(tf.gather(table, ids), layout("x-", dr.Mesh(X4)))

    made = compare_sizes(fn, placed, [8, 5, 1], config=config, tol=0)
    assert made.kinds == ["all_gather", "reduce_scatter"]


def test_the_mean_of_no_integers_is_zero():
    def placed(size):
        return [T((size,), "x", "int32", value=np.arange(size))]

    assert compare_sizes(tf.reduce_mean, placed, [5, 7, 0]).counts == (1, 1)
