import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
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


@pytest.mark.parametrize(
    ("kind", "fn", "specs", "out"),
    [
        ("all_gather", tf.identity, ["x--", "-x-", "--x"], "---,---,---"),
        ("all_to_all", tf.identity, ["x--", "-x-", "--x"], "--x,x--,-x-"),
        ("reduce_scatter", lambda x: tf.reduce_sum(x, 0), ["x--"] * 3, "x-,-x,-x"),
    ],
)
@pytest.mark.parametrize("shape", [(4, 8, 12), (8, 4, 4)])
def test_small_collectives_of_every_kind_travel_together(kind, fn, specs, out, shape):
    def run(collectives):
        inputs, config = [T(shape, spec) for spec in specs], dr.Config(collectives=collectives)
        return compare(lambda *xs: list(map(fn, xs)), *inputs, config=config, out=out)

    together, apart = run("raw_ops"), run("local")
    assert kinds(together) == [kind] and kinds(apart) == [kind] * 3
    assert together.bytes_per_device == apart.bytes_per_device


def test_large_collectives_and_other_dtypes_stay_apart():
    inputs = [T((8,), "x"), T((8,), "x", "int32"), *[T((1 << 18,), "x")] * 2]
    program = compare(
        lambda *xs: xs, *inputs, config=dr.Config(collectives="raw_ops"), out="-,-,-,-"
    )
    assert kinds(program) == ["all_gather"] * 4
