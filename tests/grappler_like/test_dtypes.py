"""Every dtype crosses every collective bit for bit."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, assert_holds, kinds, layout

NUMBERS = """int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
    complex64 complex128""".split()
SHAPE = (7, 6)


def awkward(dtype):
    """Random bits, so NaNs with payloads too, and -0.0."""
    if dtype not in NUMBERS:
        return tf.constant(T(SHAPE, dtype=dtype).array()).numpy()
    kind = tf.as_dtype(dtype)
    bits = np.random.default_rng(0).bytes(np.prod(SHAPE) * kind.size)
    array = np.frombuffer(bits, kind.as_numpy_dtype).reshape(SHAPE).copy()
    if not kind.is_integer:
        array[0, :3] = -0.0, np.nan, -np.inf
    return array


@pytest.mark.parametrize("dtype", [*NUMBERS, "bool", "string"])
def test_moving_data_changes_no_bit(dtype, config):
    mesh, other = dr.Mesh(XY), dr.Mesh({"x": 3}, ["CPU:4", "CPU:5", "CPU:6"])
    array = awkward(dtype)

    def fn(rows, blocks, whole):
        moved = [dr.relayout(rows, layout(spec, mesh)) for spec in ("--", "-x", "y-")]
        moved += [dr.relayout(x, layout("yx", mesh)) for x in (blocks, whole)]
        return [*moved, dr.copy_to_mesh(blocks, layout("-x", other))]

    function = dr.function(fn, config=config)
    args = [dr.shard(array, layout(spec, mesh)) for spec in ("x-", "xy", "--")]
    for result in function(*args):
        assert_holds(result, array, tol=0)
    assert {"all_gather", "exchange"} <= set(kinds(function.lower(*args)))


@pytest.mark.parametrize("dtype", [*NUMBERS, "bool"])
def test_reductions_are_exact_where_their_order_does_not_matter(dtype, config):
    mesh, a = dr.Mesh(XY), tf.cast(T(SHAPE, dtype="int32", high=3).array(), dtype)
    reductions = [tf.reduce_any, tf.reduce_all] if dtype == "bool" else [tf.reduce_sum]
    if a.dtype.is_floating or a.dtype.is_integer:
        reductions += [tf.reduce_max, tf.reduce_min]

    def fn(a):
        scattered = dr.relayout(reductions[0](a, 1), layout("(xy)", mesh))
        return [scattered, *(reduce(a, 0) for reduce in reductions)]

    results = dr.function(fn, config=config)(dr.shard(a, layout("xy", mesh)))
    for got, want in zip(results, tf.function(fn)(a), strict=True):
        assert_holds(got, want, tol=0)
