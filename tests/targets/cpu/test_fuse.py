import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare, grad
from tf_dtensor_rewrite.graph.ops import op_def
from tf_dtensor_rewrite.targets.cpu import fusion_policy
from tf_dtensor_rewrite.targets.cpu.fusion_policy import ELEMENTWISE

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, 2.5, -100, 88.9, 1e30]
LEFT, RIGHT = (np.resize(grid, (1024, 288)) for grid in np.meshgrid(SPECIAL, SPECIAL))
BIG = T((1024, 288), "x-")


@pytest.fixture(autouse=True)
def fuse_readily(monkeypatch):
    """Makes the tensors here large enough."""
    monkeypatch.setattr(fusion_policy, "_MIN_SAVED_BYTES", 1 << 18)


def compiled(program):
    """The op types of each function that XLA compiles."""
    functions = program.graph_def.library.function
    return [[n.op for n in f.node_def] for f in functions if f.attr["_XlaMustCompile"].b]


def test_a_large_chain_is_compiled_once_for_all_devices_and_a_small_one_is_not():
    def chain(x):
        return tf.tanh(x * 2 + 1) * x

    assert len(compiled(compare(chain, BIG))) == 1
    assert not compiled(compare(chain, T((8, 6), "x-")))
    assert not compiled(compare(chain, BIG, config=dr.Config(fuse=False)))


def test_a_large_result_is_not_written_a_second_time_for_its_view():
    def chain(x):
        y = tf.tanh(x * 2 + 1) * x
        return y, tf.reshape(y, [1024, 18, 16])

    (ops,) = compiled(compare(chain, BIG))
    assert "Tanh" in ops and "Reshape" not in ops


def test_a_variable_is_read_and_written_inside_its_update(config):
    def update(w, m, x):
        seen = w * 1.5
        m.assign(0.9 * m + 0.1 * tf.reduce_sum(x, 0))
        w.assign_sub(m / (tf.abs(m) + 1))
        return seen, w * 2

    state = T((1024, 288), "y-", variable=True)
    program = compare(update, state, state, T((2, 1024, 288), "xy-"), mesh=XY, config=config)
    assert any({"ReadVariableOp", "AssignVariableOp"} <= set(ops) for ops in compiled(program))


@pytest.mark.parametrize(("count", "functions"), [(1, 0), (6, 1)])
def test_small_updates_are_compiled_if_there_are_many_alike(count, functions, config):
    def adam(x, *state):
        for w, m, v in zip(state[::3], state[1::3], state[2::3]):
            gradient = tf.reduce_sum(x @ w[:, None] * x, 0)
            m.assign(0.9 * m + 0.1 * gradient)
            v.assign(0.99 * tf.abs(v) + 0.01 * gradient * gradient)
            w.assign_sub(0.1 * m / (tf.sqrt(v) + 1e-7))
        return x

    state = [T((6,), variable=True)] * 3 * count
    assert len(compiled(compare(adam, T((8, 6), "x-"), *state, config=config))) == functions


def test_a_long_chain_of_small_ops_is_not_compiled(monkeypatch):
    monkeypatch.undo()

    def chain(x):
        for _ in range(100):
            x = tf.tanh(x) + 0.5
        return x

    assert not compiled(compare(chain, T((8, 6), "x-")))


def test_products_and_collectives_between_clusters_make_no_cycle(config):
    def layers(x, u, v):
        for _ in range(2):
            x = x + tf.nn.softmax(tf.tanh(x @ u / 16) * 3) @ v
        return x / 16

    inputs = T((512, 256), "x-"), T((256, 512), "-y"), T((512, 256), "y-")
    assert compiled(compare(grad(layers), *inputs, mesh=XY, config=config, tol=1e-3))


@pytest.mark.parametrize("op", sorted(ELEMENTWISE - {"AddN", "BiasAdd", "Cast", "SelectV2"}))
def test_a_fusable_op_keeps_its_meaning_on_special_values(op):
    names = [arg.name for arg in op_def(op).input_arg]
    operands = [tf.constant(grid[0], tf.float32) for grid in (LEFT, RIGHT)][: len(names)]
    if op.startswith("Logical"):
        operands = [operand > 0 for operand in operands]
    if op == "SigmoidGrad":
        operands[0] = tf.sigmoid(operands[0])

    def apply(*args):
        return getattr(tf.raw_ops, op)(**dict(zip(names, args)))

    with_xla = tf.function(apply, jit_compile=True, autograph=False).get_concrete_function(
        *operands
    )
    np.testing.assert_allclose(with_xla(*operands), apply(*operands), rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: tf.maximum(x * 2, y) + 1,
        lambda x, y: tf.reduce_max(x * 2 + y, 1, keepdims=True) * x,
        lambda x, y: (x * 2) / y / y + 1,
        lambda x, y: (x * 2) / (y / (y + 1e25)) + 1,
        lambda x, y: (x * 2) / tf.sqrt(y * 2) + 1,
        lambda x, y: tf.exp(x * 2) * tf.exp(y * 2) + 1,
        lambda x, y: tf.math.log(tf.exp(x)) * 2 + y,
        lambda x, y: tf.raw_ops.SqrtGrad(y=x * 2, dy=y * 2) + 1,
        lambda x, y: tf.raw_ops.ReluGrad(gradients=x * 2, features=y * 2) + 1,
        lambda x, y: x * 2 + tf.random.stateless_uniform(x.shape, [1, 2]) * y,
    ],
)
def test_what_xla_would_change_stays_outside(fn):
    compare(fn, T(LEFT.shape, "x-", value=LEFT), T(LEFT.shape, "x-", value=RIGHT), mesh=X4)
