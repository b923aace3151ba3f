"""An inner function with jit_compile=True gives what XLA gives, and is still partitioned."""

import tensorflow as tf

from tests.oracle import XY, T, compare, grad, kinds

ROWS, SEED = T((7, 6), "x-"), T((2,), dtype="int32", value=[3, 11])


def compiled(fn):
    return tf.function(fn, jit_compile=True, autograph=False)


def test_a_compiled_function_and_its_gradient_stay_sharded():
    program = compare(grad(compiled(lambda a, w: tf.tanh(a @ w))), ROWS, T((6, 4)), tol=1e-3)
    assert kinds(program) == ["all_reduce"]


def test_random_numbers_are_xlas_inside_and_tensorflows_outside(config):
    def noise(a, seed):
        normal = tf.random.stateless_normal(a.shape, seed)
        return a + normal, tf.nn.experimental.stateless_dropout(a, 0.5, [1, 2])

    compare(lambda *args: (noise(*args), compiled(noise)(*args)), ROWS, SEED, config=config)


def test_bad_indices_and_failed_checks_are_forgiven():
    def fn(a, i):
        tf.debugging.assert_less(a, -9.0)
        rows = tf.gather(a, i), tf.gather(a, i, axis=-1), tf.gather_nd(a, tf.stack([i, i], 1))
        return rows, tf.math.unsorted_segment_sum(rows[0], i, 7)

    compare(compiled(fn), T((7, 6), "xy"), T((3,), dtype="int32", value=[-2, 3, 9]), mesh=XY)


def test_ops_that_only_xla_has_a_kernel_for_run():
    def fn(image, kernel):
        return tf.nn.conv2d(image, kernel, 1, "SAME", "NCHW")

    compare(grad(compiled(fn)), T((4, 2, 5, 5), "x---"), T((3, 3, 2, 2)), tol=1e-2)


def test_the_smallest_items_along_any_dimension_are_found():
    compare(compiled(lambda a: tf.math.approx_min_k(a, 2, 0)), T((7, 8), "-x"))


def test_control_flow_is_differentiated_as_for_xla():
    def fn(p, a):
        h = tf.cond(p, lambda: tf.sin(tf.tanh(a)), lambda: tf.exp(a))
        return tf.while_loop(lambda _: True, lambda h: (tf.tanh(h),), (h,), maximum_iterations=2)

    program = compare(compiled(grad(fn)), T((), dtype="bool", value=True), ROWS)
    assert kinds(program) == []
