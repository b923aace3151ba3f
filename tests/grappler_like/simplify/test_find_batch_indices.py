"""Indexing within each example of a sharded batch moves nothing, forwards or backwards."""

import pytest
import tensorflow as tf

from tests.oracle import XY, T, compare, grad, kinds


def points(i):
    return tf.stack([i, i % 3], -1)


def crop(x, i, each):
    boxes = tf.repeat(tf.sigmoid(x[:, :4, 0]), each, 0)
    owners = tf.repeat(tf.range(x.shape[0]), each)
    return tf.image.crop_and_resize(x[..., None], boxes, owners, [2, 2])


PICKS = {
    "top_k": lambda x, i: tf.math.top_k(x, 2).values,
    "gather": lambda x, i: tf.gather(x, i, batch_dims=1),
    "gather_nd": lambda x, i: tf.gather_nd(x, i[..., None], batch_dims=1),
    "pairs": lambda x, i: tf.gather_nd(x, tf.stack([tf.range(x.shape[0]), i[:, 0]], 1)),
    "points": lambda x, i: tf.gather_nd(x, points(i), batch_dims=1),
    "vectorized": lambda x, i: tf.vectorized_map(lambda a: tf.gather_nd(*a), (x, points(i))),
    "update": lambda x, i: tf.tensor_scatter_nd_update(
        x, tf.stack([tf.range(x.shape[0]), i[:, 0]], 1), x[:, 0] * 2
    ),
    "crop": lambda x, i: crop(x, i, 1),
    "crops": lambda x, i: crop(x, i, 2),
}


def inputs(batch, spec):
    return T((batch, 5, 3), spec), T((batch, 3), spec[:2], "int32", high=5)


@pytest.mark.parametrize("batch", [8, 2048])
@pytest.mark.parametrize("name", PICKS)
def test_a_pick_and_its_gradient_stay_with_the_example(name, batch):
    assert not kinds(compare(grad(PICKS[name]), *inputs(batch, "x--"), out="x--"))


@pytest.mark.parametrize("name", PICKS)
def test_any_layout_gives_the_same_gradient(name):
    compare(grad(PICKS[name]), *inputs(7, "xy-"), mesh=XY)
    compare(grad(PICKS[name]), *inputs(5, "x--"))


def test_indices_that_may_leave_their_example_still_do():
    def spill(x, i):
        return tf.math.unsorted_segment_sum(x, i + tf.range(8)[:, None] * 2, 16)

    compare(spill, T((8, 3), "x-"), T((8, 3), "x-", "int32", value=[-3, 0, -1]))


@pytest.mark.parametrize("bins", [{}, {"minlength": 4}, {"minlength": 6, "maxlength": 6}])
def test_each_device_counts_its_own_rows(bins, config):
    def count(ids, weights):
        plain = tf.math.bincount(ids, axis=-1, **bins)
        return plain, tf.math.bincount(ids, weights, axis=-1, **bins)

    program = compare(count, T((7, 9), "x-", "int32"), T((7, 9), "x-"), config=config)
    assert kinds(program) == ([] if "maxlength" in bins else ["all_reduce"])
    assert program.bytes_per_device < 8  # Only the largest id.
