"""What the host does around the cores: plain values, checks, and other meshes."""

import re
import sys

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, assert_holds, compare, grad, layout

pytestmark = pytest.mark.tpu

X = T((6, 5), "xy")


def test_plain_arguments_and_captures_are_replicated(tpu, mesh):
    bias, scale = T((5,)).plain(), T((6, 1)).array()
    result = dr.function(lambda x, scale: x * scale + bias)(X.sharded(mesh), scale)
    assert_holds(result, X.array() * scale + bias)


def test_the_host_tells_all_cores_the_time(tpu, mesh):
    start = tf.timestamp()
    result = dr.function(lambda x: x * 0 + tf.cast(tf.timestamp() - start, x.dtype))(
        X.sharded(mesh)
    )
    assert len(np.unique(result.numpy())) == 1 and 0 < result.numpy()[0, 0] < tf.timestamp() - start


def test_a_plain_variable_is_read_and_written_once(tpu, mesh):
    total, calls = tf.Variable(tf.ones(5)), tf.Variable(0)

    @dr.function
    def accumulate(x):
        calls.assign_add(1)
        total.assign_add(tf.reduce_sum(x * total, 0))
        return x + total

    want = np.ones(5, np.float32)
    for _ in range(2):
        want = want + (X.array() * want).sum(0)
        assert_holds(accumulate(X.sharded(mesh)), X.array() + want)
    np.testing.assert_allclose(total, want, rtol=1e-5)
    assert calls.numpy() == 2


def test_variables_may_be_made_in_the_strategys_scope(tpu, mesh, strategy):
    with strategy.scope():
        w, mirrored = dr.Variable(X.array(), layout("xy", mesh)), tf.Variable(2.0)
    assert_holds(dr.function(lambda: w * mirrored)(), 2 * X.array())


def test_a_loop_over_a_plain_variable_calls_the_cores_from_its_body(tpu, mesh):
    total = tf.Variable(0.0)

    @dr.function
    def iterate(x):
        for _ in tf.range(3):
            x = x[::-1] * 2
            total.assign_add(tf.reduce_sum(x))
        return x

    assert_holds(iterate(X.sharded(mesh)), X.array()[::-1] * 8)
    np.testing.assert_allclose(total, 14 * X.array().sum(), rtol=1e-4)
    assert any("all_reduce" in module for module in tpu.modules)


@pytest.mark.parametrize(
    "check",
    [
        lambda x: tf.debugging.check_numerics(tf.math.log(x), "negative"),
        lambda x: tf.debugging.assert_positive(x, "negative"),
    ],
)
def test_a_failed_check_raises_and_stops_the_update(tpu, mesh, check):
    w = dr.Variable(np.zeros((6, 5), np.float32), layout("xy", mesh))

    @dr.function
    def update(x):
        with tf.control_dependencies([check(x)]):
            w.assign_add(x)

    update(dr.shard(abs(X.array()), w.layout))
    with pytest.raises(tf.errors.InvalidArgumentError, match="negative"):
        update(X.sharded(mesh))
    assert_holds(w, abs(X.array()))


def test_a_loop_that_holds_a_check_is_differentiated(tpu, mesh):
    def iterate(x, w):
        def body(i, x):
            return i + 1, tf.debugging.check_numerics(tf.tanh(x @ w), "diverged")

        return tf.while_loop(lambda i, _: i < 3, body, (0, x), maximum_iterations=3)[1]

    compare(grad(iterate), X, T((5, 5), "-y"), mesh=mesh)
    assert any("hlo.dot" in module for module in tpu.modules)


def test_values_and_gradients_cross_between_cpu_and_tpu(tpu, mesh):
    cpu = dr.Mesh({"z": 3})

    def there_and_back(x):
        on_tpu = dr.copy_to_mesh(tf.sin(x), layout("xy", mesh))
        return dr.copy_to_mesh(tf.matmul(on_tpu, on_tpu, True), layout("-z", cpu)) + x[:5]

    compare(there_and_back, T((7, 5), "z-"), mesh=cpu)
    assert len(tpu.modules) == 1
    compare(grad(there_and_back), T((7, 5), "z-"), mesh=cpu)


def test_a_cpu_mesh_works_on_either_wheel():
    """This much arithmetic is fused, except on tensorflow-tpu, which cannot compile for a CPU."""
    compare(lambda x: tf.tanh(x * x + x) * x - x, T((512, 256), "x-"), mesh={"x": 2})


def test_an_eager_copy_crosses_between_cpu_and_tpu(tpu, mesh):
    cpu = layout("z-", dr.Mesh({"z": 4}))
    on_tpu = dr.copy_to_mesh(dr.shard(X.array(), cpu), layout("yx", mesh))
    back = dr.copy_to_mesh(on_tpu, cpu)
    assert (on_tpu.layout, back.layout) == (layout("yx", mesh), cpu)
    assert_holds(on_tpu, X.array(), tol=0)
    assert_holds(back, X.array(), tol=0)


def test_two_meshes_of_one_strategy_share_a_computation(tpu, mesh, strategy):
    flat = layout("z-", dr.Mesh({"z": 8}, strategy=strategy))
    compare(lambda x: tf.reduce_sum(dr.copy_to_mesh(x * x, flat), 0), X, mesh=mesh)
    assert len(tpu.modules) == 1 and "collective_permute" in tpu.modules[0]


def test_strings_are_handled_on_a_cpu_mesh(tpu, mesh):
    cpu = layout("--", dr.Mesh({"z": 1}))
    compare(
        lambda x: tf.as_string(dr.copy_to_mesh(x * 2, cpu)), T((6, 5), "xy", "int32"), mesh=mesh
    )


def test_the_host_handles_strings_between_the_cores_computations(tpu, mesh):
    def through_text(x):
        text = tf.as_string(x @ tf.transpose(x)) + "0"
        return tf.strings.to_number(text, tf.int32)[::-1] + 1, tf.strings.reduce_join(text, 0)

    compare(through_text, T((6, 5), "xy", "int32"), mesh=mesh)
    assert "hlo.dot" in tpu.modules[0]


def print_a_loss(x, w):
    y = x @ w
    tf.print("loss", tf.reduce_sum(y), {"y": y}, summarize=-1)
    w.assign_add(tf.ones_like(w))
    tf.print("then " + tf.as_string(w[0, 0]), tf.strings.format("{}", w), sep="|")
    return y


def print_in_a_loop(x, w):
    for i in tf.range(3):
        x = x @ w
        if tf.reduce_sum(x) * 0 + i != 1:
            tf.print(i, x[0], output_stream=sys.stdout)
    return x


def print_only(x, w):
    tf.print("hello")
    return tf.compat.v1.Print(x @ w, [x], "x is ")


@pytest.mark.parametrize("fn", [print_a_loss, print_in_a_loop, print_only])
def test_print_writes_what_it_does_on_one_device(tpu, mesh, capfd, fn):
    x, w = T((6, 5), "xy", "int32", high=4), T((5, 5), "-y", "int32", high=4, variable=True)

    def printed(function, *args):
        capfd.readouterr()
        result = function(*args)
        lines = "".join(capfd.readouterr()).splitlines()
        return result, [line for line in lines if not re.match(r"[IWE]\d{4} |WARNING", line)]

    want, wanted_lines = printed(tf.function(fn), x.plain(), w.plain())
    got, lines = printed(dr.function(fn), x.sharded(mesh), w.sharded(mesh))
    assert lines == wanted_lines != []
    assert_holds(got, want, tol=0)
    assert any("hlo.dot" in module for module in tpu.modules)


def test_a_print_at_its_end_leaves_a_step_one_computation(tpu, mesh, capfd):
    w = dr.Variable(np.ones((5, 4), np.float32), layout("-y", mesh))

    @dr.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(x @ w)
        w.assign_sub(tape.gradient(loss, w))
        tf.print("loss", loss)

    x = dr.shard(np.ones((6, 5), np.float32), layout("x-", mesh))
    step(x), step(x)
    assert re.findall("loss (.*)", capfd.readouterr().err) == ["5", "3.75"]
    assert len(tpu.modules) == 1


def test_a_partitioned_call_is_differentiated_from_outside(tpu, mesh):
    w = dr.Variable(X.array(), layout("xy", mesh))
    with tf.GradientTape() as tape:
        loss = dr.function(lambda: tf.reduce_sum(w * w))()
    np.testing.assert_allclose(tape.gradient(loss, w), 2 * X.array())
