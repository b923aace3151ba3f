import tensorflow as tf

from tests.oracle import T, compare, kinds

ROWS = T((8, 6), "x-")


def test_independent_small_reductions_travel_together(config):
    def totals(x):
        return [tf.reduce_sum(x, 0), tf.reduce_sum(x * x), tf.matmul(x, x, transpose_a=True)]

    program = compare(totals, ROWS, config=config)
    assert kinds(program) == ["all_reduce"]
    assert program.bytes_per_device == 1.5 * (6 + 1 + 36) * 4


def test_a_reduction_that_needs_another_or_follows_a_write_keeps_its_place(config):
    def twice(total, x):
        total.assign_add(tf.reduce_sum(x, 0))
        return tf.reduce_sum(x * total, 0), tf.reduce_max(x, 0)

    program = compare(twice, T((6,), variable=True), ROWS, config=config)
    assert kinds(program) == ["all_reduce"] * 3
