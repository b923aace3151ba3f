"""Functions that read a distributed dataset themselves, beside the same tf.function unsharded."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, layout

EXAMPLES = {"x": T((22, 6)).array(), "y": T((22,)).array()}
DATA = tf.data.Dataset.from_tensor_slices(EXAMPLES).batch(8)  # Batches of 8, 8 and 6.


class Model:
    def __init__(self, mesh=None, config=None):
        initial = T((6, 3)).array()
        self.w = dr.Variable(initial, layout("-y", mesh)) if mesh else tf.Variable(initial)
        self.steps = tf.Variable(0)
        layouts = mesh and {"x": layout("x-", mesh), "y": layout("x", mesh)}
        self.data = dr.distribute_dataset(DATA, layouts) if mesh else DATA
        self.function = (lambda fn: dr.function(fn, config=config)) if mesh else tf.function

    def train(self, batch):
        with tf.GradientTape() as tape:
            error = tf.reduce_sum(tf.tanh(batch["x"] @ self.w), 1) - batch["y"]
            loss = tf.reduce_sum(error**2) / tf.cast(tf.shape(error)[0], tf.float32)
        self.w.assign_sub(0.1 * tape.gradient(loss, self.w))
        self.steps.assign_add(1)
        return loss


def one_step_a_call(m):
    step = m.function(lambda iterator: m.train(next(iterator)))
    return [step(iterator) for iterator in (iter(m.data), iter(m.data)) for _ in range(3)]


def closed_over(m):
    iterator = iter(m.data)
    step = m.function(lambda: (m.train(batch := iterator.get_next()), batch["y"]))
    return [step(), next(iterator), step()]


def several_steps_a_call(m):
    @m.function
    def steps(iterator, count):
        total = 0.0
        for _ in tf.range(count):
            total += m.train(next(iterator))
        return total

    iterator = iter(m.data)
    return [
        steps(iterator, tf.constant(1)),
        steps(iterator, tf.constant(2)),
        steps(iter(m.data), 3),
    ]


def optionals(m):
    @m.function
    def steps(iterator):
        loss = -1.0
        for _ in tf.range(2):
            batch = iterator.get_next_as_optional()
            if not batch.has_value():
                break
            loss = m.train(batch.get_value())
        return loss

    iterator = iter(m.data)
    return [steps(iterator) for _ in range(3)]


def epochs_inside(m):
    def epochs(data):
        total = 0.0
        for _ in tf.range(2):
            for batch in data:
                total += m.train(batch)
        return total

    return [m.function(epochs)(m.data), m.function(lambda: epochs(m.data))()]


def losses_in_an_array(m):
    @m.function
    def steps(iterator):
        losses, sums = tf.TensorArray(tf.float32, 3), tf.TensorArray(tf.float32, 0, True)
        for i in tf.range(3):
            batch = next(iterator)
            losses, sums = losses.write(i, m.train(batch)), sums.write(i, batch["x"][:4] @ m.w)
        return losses.stack(), sums.stack()

    return steps(iter(m.data))


def two_batches_under_one_tape(m):
    inner = tf.function(lambda iterator: next(iterator)["x"])

    @m.function
    def step(iterator):
        with tf.GradientTape() as tape:
            first = tf.reduce_mean(tf.tanh(inner(iterator) @ m.w), 0)
            loss = tf.reduce_mean((inner(iterator) @ m.w - first) ** 2)
        m.w.assign_sub(tape.gradient(loss, m.w))
        return loss

    return step(iter(m.data))


def reads_in_branches_beside_a_plain_iterator(m):
    @m.function
    def step(iterator, plain, choice):
        skip, train = lambda: tf.reduce_sum(next(iterator)["y"]), lambda: m.train(next(iterator))
        return tf.switch_case(choice, [skip, lambda: 7.0, train]) * tf.cast(next(plain), tf.float32)

    iterator, plain = iter(m.data), iter(tf.data.Dataset.range(1, 9))
    return [step(iterator, plain, tf.constant(choice)) for choice in (2, 1, 0, 9)]


USES = [
    reads_in_branches_beside_a_plain_iterator,
    one_step_a_call,
    closed_over,
    several_steps_a_call,
    optionals,
    epochs_inside,
    losses_in_an_array,
    two_batches_under_one_tape,
]


@pytest.mark.parametrize("use", USES)
def test_gives_what_tf_function_gives(use):
    got, want = (tf.nest.flatten([use(m), m.w, m.steps]) for m in (Model(dr.Mesh(XY)), Model()))
    for pair in zip(got, want, strict=True):
        np.testing.assert_allclose(*(value.numpy() for value in pair), 1e-4, 1e-5)


@pytest.mark.parametrize("use", [one_step_a_call, several_steps_a_call, optionals, epochs_inside])
def test_every_batch_stays_sharded_and_each_shape_is_partitioned_once(use):
    products = []

    def note(name, graph):
        if name == "expand":
            products.extend([n.inputs[0].shape for n in graph.walk() if n.op == "MatMul"][:1])

    use(Model(dr.Mesh(XY), dr.Config(after_pass=note)))
    functions = 1 if use in (one_step_a_call, optionals) else 2
    assert products == [(4, 6), (3, 6)] * functions


def test_a_function_that_reduces_retracing_takes_an_iterator():
    """The `train_function` of tf_keras is one."""
    sharded, plain = Model(dr.Mesh(XY)), Model()
    step = dr.function(tf.function(lambda it: sharded.train(next(it)), reduce_retracing=True))
    iterator = iter(sharded.data)
    for batch in DATA:
        np.testing.assert_allclose(step(iterator).numpy(), plain.train(batch), 1e-4)


def test_a_read_past_the_end_raises_after_the_steps_before_it():
    sharded, plain = Model(dr.Mesh(XY)), Model()

    @dr.function
    def steps(iterator):
        for _ in tf.range(5):
            sharded.train(next(iterator))

    with pytest.raises(tf.errors.OutOfRangeError):
        steps(iter(sharded.data))
    for batch in DATA:
        plain.train(batch)
    assert sharded.steps.numpy() == 3
    np.testing.assert_allclose(sharded.w.numpy(), plain.w.numpy(), 1e-4, 1e-5)


def test_the_plan_is_that_of_a_full_batch_and_takes_none_from_the_iterator():
    m = Model(dr.Mesh(XY))
    iterator = iter(m.data)
    plan = dr.function(lambda iterator: m.train(next(iterator))).lower(iterator)
    on_a_batch = dr.function(m.train).lower(next(iterator))
    items_read = 8 * 6 + 8
    assert 0 <= plan.flops_per_device - on_a_batch.flops_per_device <= items_read
    assert len(list(iterator)) == 2


def test_one_function_takes_plain_and_distributed_iterators():
    total = dr.function(lambda iterator: tf.reduce_sum(next(iterator)["y"]), mesh=dr.Mesh(XY))
    for data in (DATA, Model(dr.Mesh(XY)).data):
        np.testing.assert_allclose(total(iter(data)), EXAMPLES["y"][:8].sum(), 1e-5)


def test_refuses_what_it_cannot_run():
    m = Model(dr.Mesh(XY))
    with tf.GradientTape(), pytest.raises(dr.UnsupportedError, match="GradientTape"):
        dr.function(lambda iterator: next(iterator)["x"] @ m.w)(iter(m.data))

    def numbered(data):
        for _, batch in enumerate(data):
            m.train(batch)

    with pytest.raises(dr.UnsupportedError, match="has no enumerate"):
        dr.function(numbered)(m.data)
