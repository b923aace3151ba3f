"""Less common ways to write TensorFlow, each compared with the plain function by `check`."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, grad, layout
from tf_dtensor_rewrite.runtime.check import check

IDIOMS = {}


def idiom(fn):
    IDIOMS[fn.__name__] = fn


def twice(step, h):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, step(h)), (0, h))[1]


@idiom
def jacobians(a, v):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(a)
        y = tf.tanh(a * v)[:2, :2]
    return tape.jacobian(y, a), tape.jacobian(y, v, experimental_use_pfor=False)


@idiom
def forward_mode(a, v):
    with tf.autodiff.ForwardAccumulator(a, a * 2) as accumulator:
        y = tf.nn.softmax(a * v)
    return accumulator.jvp(y)


@idiom
def vectorized_loop(a, v):
    return tf.vectorized_map(lambda row: twice(tf.tanh, row), a), tf.foldr(tf.multiply, a)


@idiom
def ragged_elements(a, v):
    spec = tf.RaggedTensorSpec([None], a.dtype)
    return tf.map_fn(lambda row: row[row > 0], a, fn_output_signature=spec).to_tensor()


@idiom
def list_of_strings(a, v):
    return tf.map_fn(tf.as_string, tf.cast(a, tf.int32), fn_output_signature=tf.string)


@idiom
def list_of_different_shapes(a, v):
    array = tf.TensorArray(a.dtype, 2, infer_shape=False).write(0, a).write(1, a[:3])
    return array.read(0), array.read(1), array.concat(), array.size()


@idiom
def unwritten_elements(a, v):
    array = tf.TensorArray(a.dtype, 3, infer_shape=False).write(1, a)
    return array.stack(), array.read(2)


@idiom
def optional_of_several(a, v):
    optional = tf.experimental.Optional.from_value((a, a[0]))
    return optional.get_value(), optional.has_value()


@idiom
def embedding_gradient_in_a_loop(a, v):
    return grad(lambda v: twice(lambda h: h * tf.gather(v, [3, 0, 3]), a[:3]))(v)


@idiom
def python_gradient(a, v):
    return grad(lambda a: tf.py_function(tf.sin, [a], a.dtype) * a)(a)


@idiom
def assignment_of_unknown_shape(a, v):
    return v.assign(tf.boolean_mask(a, a[:, 0] < 99)) * 2


@idiom
def compiled_update_in_a_loop(a, v):
    update = tf.function(lambda h: v.assign_add(h) * 0.5, jit_compile=True)
    return twice(update, a)


@idiom
def critical_section(a, v):
    with tf.init_scope():
        section = tf.CriticalSection()
    return section.execute(lambda: v.assign_add(a) * 1.0)


@idiom
def variable_in_a_dataset(a, v):
    return tf.data.Dataset.range(3).map(lambda i: v[i]).reduce(a[0], tf.add)


@idiom
def empty_tensors(a, v):
    return twice(tf.tanh, a[:0]), tf.map_fn(tf.tanh, a[:0]), tf.map_fn(tf.tanh, a[:, :0])


@idiom
def python_control_flow(a, v):
    def converted(h):
        saved = tf.TensorArray(h.dtype, 0, dynamic_size=True)
        for i in tf.range(9):
            if i % 2 == 0:
                continue
            if tf.reduce_max(h) < 0.5:
                break
            h, saved = h * 0.5, saved.write(saved.size(), h)
        return h, saved.stack()

    return tf.function(converted)(a)


@idiom
def loop_over_two_meshes(a, v):
    near, far = v.layout, layout("x-", dr.Mesh({"x": 3}, ["CPU:4", "CPU:5", "CPU:6"]))

    def stage(h):
        return dr.copy_to_mesh(tf.tanh(dr.copy_to_mesh(tf.sin(h), far)), near)

    return grad(lambda a: twice(stage, a))(a)


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_gives_the_unsharded_result(name, config):
    a, v = T((7, 6), "xy").sharded(dr.Mesh(XY)), T((7, 6), "yx", variable=True).sharded(dr.Mesh(XY))
    check(dr.function(tf.function(IDIOMS[name], autograph=False), config=config), a, v)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_generator_gives_its_unsharded_numbers(jit_compile, config):
    generator, a = tf.random.Generator.from_seed(1), T((7, 6), "xy").sharded(dr.Mesh(XY))
    noisy = tf.function(lambda h: h + generator.normal(h.shape), jit_compile=jit_compile)
    check(dr.function(lambda a: twice(noisy, a), config=config), a)


@pytest.mark.parametrize("index, rows", [(2, 7), (0, 6)])
def test_a_bad_write_to_a_tensor_array_raises(index, rows, config):
    def fn(a, index, rows):
        return tf.TensorArray(a.dtype, 2, element_shape=a.shape).write(index, a[:rows]).stack()

    a = T((7, 6), "xy").sharded(dr.Mesh(XY))
    with pytest.raises(tf.errors.InvalidArgumentError):
        check(dr.function(fn, config=config), a, np.int32(index), np.int32(rows))
