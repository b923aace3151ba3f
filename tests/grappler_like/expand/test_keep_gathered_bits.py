"""A lookup in a sharded table moves its items bit for bit, although it adds them to zeros."""

import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import XY, T, compare, kinds

IDS = T((3,), dtype="int32", value=[4, 0, 2])


def tiny(shape, spec, dtype, **options):
    """Subnormal numbers of both signs, and both zeros."""
    smallest = {"float64": 5e-324, "float16": 6e-8}.get(dtype, 1e-40)
    steps = np.resize([1, -2, -0.0, 3, 0, -5, 7], shape)
    return T(shape, spec, dtype, value=steps * smallest, **options)


@pytest.mark.parametrize("width", [4, 5])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "complex64"])
def test_every_kind_of_lookup_keeps_subnormals(dtype, width, config):
    def read(table, ids):
        rows = tf.gather(table, ids)
        points = tf.gather_nd(table, tf.stack([ids, ids // 2], 1))
        return rows, points, table[ids[0]], table[ids[1], ids[2]], tf.linalg.diag_part(table)

    compare(read, tiny((5, width), "x-", dtype), IDS, config=config, tol=0)


@pytest.mark.parametrize(("spec", "out"), [("x-", "x-"), ("(xy)-", "-y"), ("xy", "yx")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reduce_scatter_of_moved_rows_of_a_variable_keeps_them(spec, out, dtype, config):
    def read(table, ids):
        return tf.transpose(tf.gather(table, ids))

    table = tiny((5, 4), spec, dtype, variable=True)
    program = compare(read, table, IDS, mesh=XY, out=out, config=config, tol=0)
    assert "all_gather" not in kinds(program)


def test_lookups_that_are_added_still_share_one_sum():
    def add(first, second, ids):
        return tf.gather(first, ids) + tf.gather(second, ids)

    assert kinds(compare(add, T((5, 4), "x-"), T((5, 4), "x-"), IDS)) == ["all_reduce"]


def test_a_lookup_of_no_rows_can_be_scattered(config):
    compare(tf.gather, T((8, 4), "x-"), T((0,), dtype="int32"), config=config, out="x-", tol=0)
    compare(tf.gather, T((8, 0), "x-"), IDS, config=config, out="-x", tol=0)
