import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, assert_holds, layout

X, W = T((7, 6), "x-"), T((6, 5), "-y", variable=True)


def taped(run, *sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        loss = run()
    return tape.gradient(loss, sources)


def assert_close(got, want):
    for g, w in zip(got, want, strict=True):
        np.testing.assert_allclose(g.numpy(), tf.convert_to_tensor(w), rtol=1e-4, atol=1e-5)


def loop(x, w):
    h = tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, tf.tanh(h * 2)), (0, x @ w))[1]
    return tf.cond(tf.reduce_sum(h) > 0, lambda: h * h, lambda: tf.sin(h))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: tf.reduce_mean(tf.tanh(x @ w)),
        lambda x, w: tf.exp(x @ w),
        lambda x, w: tf.gather(w, [0, 5, 0]) * x[:3, :5],
        loop,
    ],
)
def test_an_outer_tape_gives_the_gradients_of_arguments_and_variables(fn, config):
    mesh = dr.Mesh(XY)
    x, w, plain_x, plain_w = X.sharded(mesh), W.sharded(mesh), X.plain(), W.plain()
    step = dr.function(tf.function(lambda x: fn(x, w), autograph=False), config=config)
    got = taped(lambda: step(x), x, w)
    assert_close(got, taped(lambda: tf.function(fn)(plain_x, plain_w), plain_x, plain_w))
    assert got[0].layout == x.layout


def test_gradients_flow_through_calls_reshards_and_eager_ops():
    mesh = dr.Mesh(XY)
    x, scale, bias = X.plain(), tf.Variable(2.0), tf.constant([1.0] * 6)

    def model(wrap, move):
        first = wrap(lambda a: tf.tanh(a * scale + bias))
        second = wrap(lambda a, b: (tf.reduce_sum(a * b, 0), tf.argmax(a)))
        h = move(first(move(x, "x-")), "-(xy)")
        return tf.reduce_sum(tf.square(second(h, h)[0] * 3))

    got = taped(
        lambda: model(dr.function, lambda a, s: dr.relayout(a, layout(s, mesh))), x, scale, bias
    )
    assert_close(got, taped(lambda: model(lambda f: f, lambda a, s: a), x, scale, bias))


def test_the_forward_pass_runs_once_with_its_effects_and_random_numbers():
    mesh = dr.Mesh(XY)
    x, calls = T((8, 64), "xy", value=1.0).sharded(mesh), tf.Variable(0)

    @dr.function
    def drop(x):
        calls.assign_add(1)
        return tf.nn.dropout(x, 0.5)

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = drop(x)
    assert_holds(tape.gradient(y, x), y.numpy())
    assert calls.numpy() == 1


def test_a_captured_sharded_tensor_has_a_gradient_and_an_unused_argument_has_none():
    mesh = dr.Mesh(XY)
    x, unused = X.sharded(mesh), X.sharded(mesh, 1)
    step = dr.function(lambda _: tf.reduce_sum(tf.square(x)))
    gradient, nothing = taped(lambda: step(unused), x, unused)
    assert_holds(gradient, 2 * X.array())
    assert nothing is None


def test_a_second_derivative_from_outside_is_refused():
    x = X.sharded(dr.Mesh(XY))
    cube = dr.function(lambda x: x**3)
    with pytest.raises(dr.UnsupportedError, match="inner GradientTape"):
        taped(lambda: taped(lambda: cube(x), x)[0], x)


def recomputed(v, x):
    @tf.recompute_grad
    def block(x):
        v.assign_add(tf.reduce_mean(x))
        return x * x

    return block(x)


def with_gradient(gradient):
    def fn(v, x):
        v.assign_add(1.0)
        return tf.custom_gradient(lambda x: (x * v, lambda dy: gradient(v, dy)))(x)

    return fn


def after_update(v, dy):
    with tf.control_dependencies([v.assign_add(1.0)]):
        return tf.identity(dy)


@pytest.mark.parametrize(
    "fn",
    [
        recomputed,
        with_gradient(lambda v, dy: dy * v),
        with_gradient(lambda v, dy: dy * v.assign_add(1.0)),
        with_gradient(lambda v, dy: [v.assign_add(1.0), dy][1]),
        with_gradient(lambda v, dy: tf.function(lambda: [v.assign(7.0), dy * 2][1])()),
        with_gradient(lambda v, dy: dy * tf.numpy_function(lambda: v.numpy(), [], tf.float32)),
        with_gradient(after_update),
    ],
)
def test_effects_happen_in_the_call_in_which_plain_tensorflow_has_them(fn):
    def observe(wrap, v, x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = wrap(lambda x: tf.reduce_sum(fn(v, x)))(x)
        seen = [v.numpy()]
        v.assign(5.0)
        for _ in range(2):
            seen += [tape.gradient(y, x).numpy().sum(), v.numpy()]
        return seen

    mesh = dr.Mesh(XY)
    v = dr.Variable(1.0, layout("", mesh), trainable=False)
    want = observe(tf.function, tf.Variable(1.0, trainable=False), X.plain())
    np.testing.assert_allclose(observe(dr.function, v, X.sharded(mesh)), want, rtol=1e-5)
