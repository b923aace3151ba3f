import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, assert_holds, compare, layout

RAW = dr.Config(collectives="raw_ops")
NUMBERS = """float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64
    complex64 complex128""".split()


def ops(program):
    return {node.op for node in program.graph_def.node}


def reshards(mesh):
    specs = ("--", "-x", "x-", "yx", "(yx)-")
    return lambda x: [dr.relayout(x, layout(spec, mesh)) for spec in specs]


@pytest.mark.parametrize("dtype", [*NUMBERS, "bool", "string"])
def test_moves_every_dtype_bit_for_bit(dtype):
    mesh, value = dr.Mesh(XY), T((6, 6), dtype=dtype).array()
    if dtype in NUMBERS:  # Any bits at all, so NaNs with payloads and subnormals too.
        value = np.frombuffer(np.random.default_rng(0).bytes(value.nbytes), value.dtype)
    value = tf.constant(value.reshape(6, 6))
    for got in dr.function(reshards(mesh), config=RAW)(dr.shard(value, layout("xy", mesh))):
        assert_holds(got, value, 0)
    turn = dr.function(lambda x: dr.relayout(x, layout("-x", mesh)), config=RAW)
    assert_holds(turn(dr.shard(value, layout("x-", mesh))), value, 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int8", "int32", "uint64", "complex64"])
def test_sums_every_kind_of_dtype(dtype):
    whole_numbers = T((8, 4), "x-", dtype, value=np.arange(32).reshape(8, 4) % 5)
    compare(lambda x: [tf.reduce_sum(x, 0)] * 2, whole_numbers, config=RAW, out="-,x", tol=0)


def test_takes_extremes_with_nans_and_truth_values():
    def reduce(x):
        return tf.reduce_max(x, 0), tf.reduce_min(x, 0), tf.reduce_any(x > 2), tf.reduce_all(x < 9)

    value = np.array([[0, 1, 0], [1, np.nan, 1], [2, 0, 5], [np.nan, 3, 1]])
    compare(reduce, T((4, 3), "x-", value=value), config=RAW)


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (10, 2, 11, 9), (1, 3, 0, 2)])
def test_devices_come_in_any_order(order):
    mesh = dr.Mesh(XY, [f"CPU:{index}" for index in order])
    move = reshards(mesh)
    program = compare(lambda x: move(x[::-1]), T((4, 8), "xy"), mesh=mesh, config=RAW, tol=0)
    assert {"CollectiveGatherV2", "Send", "Recv"} <= ops(program)
    program = compare(
        tf.matmul, T((8, 64), "-(yx)"), T((64, 8), "(yx)-"), mesh=mesh, config=RAW, out="(xy)-"
    )
    assert "CollectiveAllToAllV2" in ops(program)


def test_shapes_may_change_from_call_to_call():
    mesh = dr.Mesh(X4)

    def widen(x, n):
        wide = x * tf.ones([1, n])
        return tf.reduce_sum(wide, 0), dr.relayout(wide, layout("--", mesh)), wide[::-1]

    x, sharded = T((8, 1), "x-"), dr.function(widen, config=RAW)
    for n in map(tf.constant, (3, 0, 5)):
        for got, want in zip(sharded(x.sharded(mesh), n), tf.function(widen)(x.plain(), n)):
            assert_holds(got, want)


def test_the_call_after_a_failed_one_works_also_on_new_groups():
    mesh = dr.Mesh(X4, ["CPU:15", "CPU:13", "CPU:7", "CPU:5"])

    @dr.function(config=RAW)
    def share(x, y):
        quotient = x // y
        turned = [dr.relayout(quotient, layout(spec, mesh)) for spec in ("--", "-x")]
        return tf.reduce_sum(quotient), quotient[::-1], *turned

    x = dr.shard(np.full((4, 4), 8), layout("x-", mesh))
    for size in (1, 2, 4):
        with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
            share(x, dr.shard(np.array([[8], [8], [0], [8]]), x.layout))
        total, *others = share(x, dr.shard(np.full((4, 1), size), x.layout))
        assert int(total) == 128 // size
        for other in others:
            assert_holds(other, np.full((4, 4), 8 // size))


def test_eight_threads_call_at_once():
    mesh = dr.Mesh(X4, [f"CPU:{index}" for index in (8, 12, 14, 6)])
    functions = [dr.function(fn, config=RAW) for fn in (tf.reduce_sum, tf.reduce_max)]

    def call(n):
        x = dr.shard(np.full(8 + n % 2, n, np.float32), layout("x", mesh))
        return [float(fn(x)) for fn in functions]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(64))) == [[n * (8 + n % 2), n] for n in range(64)]


def test_an_all_to_all_among_more_than_eleven_devices_keeps_its_blocks_apart():
    mesh, x = dr.Mesh({"x": 16}), T((16, 16), "x-")
    compare(lambda x: x, x, mesh=mesh, config=RAW, out="-x", tol=0)


@pytest.mark.parametrize("ring_order", ["", "0,1,3,2", "2,0,3,1"])
def test_a_stored_graph_is_right_however_its_devices_are_ranked(ring_order):
    mesh, x = dr.Mesh(X4), T((64, 8), "x-")

    def every_kind(x):
        product = dr.relayout(tf.matmul(x, x, transpose_a=True), layout("-x", mesh))
        return product, dr.relayout(x, layout("--", mesh)), dr.relayout(-x, layout("-x", mesh))

    program = dr.function(every_kind, config=RAW).lower(x.sharded(mesh))
    assert {"reduce_scatter", "all_gather", "all_to_all"} <= {c.kind for c in program.collectives}
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 4})
    config.gpu_options.experimental.collective_ring_order = ring_order
    inputs = [f"{node.name}:0" for node in program.graph_def.node if node.op == "Placeholder"]
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        tf.import_graph_def(program.graph_def, name="")
        feeds = dict(zip(inputs, np.split(x.array(), 4), strict=True))
        got = session.run([f"output_{index}:0" for index in range(12)], feeds)
    np.testing.assert_allclose(np.hstack(got[:4]), x.array().T @ x.array(), 1e-4, 1e-4)
    np.testing.assert_array_equal(got[4:8], [x.array()] * 4)
    np.testing.assert_array_equal(np.hstack(got[8:]), -x.array())
