"""The builder keeps what it emits within the ranks and the integers that kernels take."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, compare, grad, layout
from tf_dtensor_rewrite.graph import Builder, Value, inference

SHAPE = (2, 1, 2, 3, 2, 1, 2, 1, 5, 2)
X = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
STEPPED = (slice(None),) * 3 + (slice(2, None, -2),) + (slice(None),) * 4 + (slice(1, 5, 2),)
BOUNDS = [0, 0, 0, 2, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0, 0, 0, 5], [1, 1, 1, -2, 1, 1, 1, 1, 2]
MASKS = {"begin_mask": 0b011110111, "end_mask": 0b011111111}
EVEN, ODD = X[:, :, :1, :, :1, :, :, :1, :, :1], X[:1, :, :, :1, :, :, :1, :, :1]


def written(old, new):
    old = old.copy()
    old[STEPPED] = new
    return old


CASES = {
    "Slice": (
        lambda b, x: b.Slice(x, [1] + [0] * 7 + [2, 0], [1] + [-1] * 7 + [2, 2]),
        X[1:, ..., 2:4, :],
    ),
    "StridedSlice": (lambda b, x: b.StridedSlice(x, *BOUNDS, **MASKS), X[STEPPED]),
    "Update": (
        lambda b, x: b.TensorStridedSliceUpdate(x, *BOUNDS, b.const([-1.0, -2.0]), **MASKS),
        written(X, [-1, -2]),
    ),
    "Gradient": (
        lambda b, x: b.StridedSliceGrad(SHAPE, *BOUNDS, b.const(X[STEPPED]), **MASKS),
        written(0 * X, X[STEPPED]),
    ),
    "Pad": (
        lambda b, x: b.PadV2(x, [[1, 0]] + [[0, 0]] * 7 + [[0, 2], [0, 0]], 7),
        np.pad(X, [[1, 0]] + [[0, 0]] * 7 + [[0, 2], [0, 0]], constant_values=7),
    ),
    "Reverse": (lambda b, x: b.ReverseV2(x, [0, -2]), X[::-1, ..., ::-1, :]),
    "Select": (lambda b, x: b.SelectV2(b.const(EVEN % 3 == 0), x, 0), np.where(EVEN % 3, 0, X)),
    "Sub": (lambda b, x: b.Sub(x, b.const(ODD)), X - ODD),
    "BroadcastTo": (lambda b, x: b.BroadcastTo(b.const(ODD), SHAPE), np.broadcast_to(ODD, SHAPE)),
}


@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize("name", CASES)
def test_an_op_of_rank_ten_is_built_from_ones_that_kernels_take(name, batch):
    build, want = CASES[name]
    b, x = Builder(), Value(tf.float32, (2, *SHAPE[1:6], batch, *SHAPE[7:]))
    result = build(b, x)
    known = {x: X}
    for node in b.nodes:  # Constants are computed by the kernels themselves.
        if node.op == "Const":
            known[node.output] = node.output.const
            continue
        operands = [Value(v.dtype, known[v].shape, const=known[v]) for v in node.inputs]
        outputs = inference.infer(node.op, operands, node.attrs)
        assert all(value.const is not None for value in outputs), f"{node.op} was refused"
        known.update((value, output.const) for value, output in zip(node.outputs, outputs))
    np.testing.assert_array_equal(known[result], want)


@pytest.mark.parametrize("out", ["----x----y", "x-------y-", "---y----x-"])
def test_uneven_blocks_of_rank_ten_are_resharded_and_summed(out, config):
    def move(x):
        moved = dr.relayout(x + 1, layout(out, dr.Mesh(XY)))
        return tf.reshape(moved, [-1]), tf.reduce_sum(moved, [3, 8])

    compare(move, T(SHAPE, "---x----y-"), mesh=XY, config=config)


def test_repeated_heads_that_do_not_divide_have_a_gradient(config):
    def attend(keys, queries):
        return tf.repeat(keys, 3, axis=2) * queries

    keys, queries = T((2, 4, 3, 4), "--x-"), T((2, 4, 9, 4), "--x-")
    compare(grad(attend), keys, queries, mesh={"x": 2}, config=config)


def test_a_scatter_takes_indices_of_any_rank():
    def add(table, ids, rows):
        table.scatter_add(tf.IndexedSlices(rows, ids))
        return []

    ids = (2, 1, 1, 2, 1, 1, 1, 2)
    compare(add, T((9, 2), "x-", variable=True), T(ids, dtype="int32"), T((*ids, 2)))


LONG = 2**34 + 3
ON_LONG_VECTORS = {
    "reshape": lambda x: tf.reshape(x[3:], [2**17, 2**17]),
    "flatten": lambda x: tf.reshape(tf.reshape(x[3:], [2**17, 2**17]) + 1, [-1]),
    "pad": lambda x: tf.pad(x, [[1, 2]], constant_values=x[0]),
    "concat": lambda x: tf.concat([x, x[::-2]], 0),
    "roll": lambda x: tf.roll(x, 5, 0),
    "tile": lambda x: tf.tile(x[None], [2, 1]),
    "reduce": lambda x: [tf.reduce_mean(x), tf.argmax(x), tf.cumsum(x), tf.nn.softmax(x)],
    "gather": lambda x: tf.gather(x, tf.constant([0, 2**33], tf.int64)),
    "scatter": lambda x: tf.tensor_scatter_nd_add(x, tf.constant([[2**33]], tf.int64), [1.0]),
    "fill": lambda x: x + tf.ones_like(x) + tf.cast(tf.range(LONG, dtype=tf.int64), x.dtype),
    "random": lambda x: x + tf.random.stateless_uniform(tf.constant([LONG], tf.int64), [1, 2]),
}


@pytest.mark.parametrize("name", ON_LONG_VECTORS)
def test_blocks_of_more_than_two_to_the_31_items_are_lowered(name):
    spec = dr.TensorSpec([LONG], tf.float32, layout("x", dr.Mesh({"x": 4})))
    program = dr.function(ON_LONG_VECTORS[name]).lower(spec)
    assert program.graph_def.node
    assert not program.fallbacks


def test_int32_operands_are_widened_to_match_a_size_that_needs_int64():
    b = Builder()
    total = b.AddV2(Value(tf.int32, ()), 2**31)
    assert total.dtype == tf.int64
    assert [node.op for node in b.nodes] == ["Const", "Cast", "AddV2"]
