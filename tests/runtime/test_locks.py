"""Threads and interrupts lose no update, and never see a variable in the middle of one."""

import concurrent.futures
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, assert_holds, layout

SIZE, STEPS = 1 << 14, 100
pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def v():
    return dr.Variable(np.zeros(SIZE, np.float32), layout("x", dr.Mesh(X4)))


def in_threads(*jobs, steps=STEPS):
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: [job() for _ in range(steps)], jobs))


def assert_one_step(values):
    assert np.ptp(values) == 0


def test_functions_and_eager_updates_lose_none_and_readers_see_whole_steps(v, config):
    ones, other = tf.ones(SIZE), dr.Variable(0.0, layout("", v.layout.mesh))
    first = dr.function(lambda: v.assign_add(ones), config=config)
    second = dr.function(lambda: (v.assign_add(ones), other.assign_add(1.0)), config=config)
    spread = dr.function(lambda: tf.reduce_max(v) - tf.reduce_min(v), config=config)
    in_threads(
        first,
        second,
        lambda: v.assign_add(ones),
        lambda: v.scatter_add(tf.IndexedSlices(ones, tf.range(SIZE))),
        lambda: assert_one_step(v.numpy()),
        lambda: assert_one_step([0, float(spread())]),
    )
    assert_holds(v, np.full(SIZE, 4 * STEPS, np.float32), 0)


def test_a_checkpoint_holds_one_step(v, tmp_path):
    step, checkpoint = dr.function(lambda: v.assign_add(tf.ones(SIZE))), tf.train.Checkpoint(v=v)
    done = threading.Event()

    def save():
        try:
            for _ in range(20):
                path = checkpoint.write(str(tmp_path / "checkpoint"))
                assert_one_step(tf.train.load_variable(path, "v/.ATTRIBUTES/VARIABLE_VALUE"))
        finally:
            done.set()

    def train():
        while not done.is_set():
            step()

    in_threads(train, save, steps=1)


def test_steps_that_call_python_on_the_variable_run_from_many_threads(v):
    ones = tf.ones(SIZE)

    def look_and_add():
        assert_one_step(v.numpy())
        v.assign_add(ones)

    @dr.function
    def step():
        for _ in tf.range(2):
            v.assign_add(ones)
            tf.py_function(look_and_add, [], [])
        v.assign_add(ones)

    in_threads(step, step, step, step, dr.function(lambda: v.assign_add(ones)), steps=25)
    assert_holds(v, np.full(SIZE, 25 * (4 * 5 + 1), np.float32), 0)


@pytest.mark.parametrize("stateful", [True, False])
def test_python_may_wait_for_another_thread_that_uses_the_variable(v, stateful):
    add = dr.function(lambda: v.assign_add(tf.ones(SIZE)))

    def elsewhere():
        in_threads(add, steps=1)
        return v.numpy()[0]

    @dr.function
    def step():
        v.assign_add(tf.ones(SIZE))
        return v.assign_add(v * 0 + tf.numpy_function(elsewhere, [], tf.float32, stateful=stateful))

    assert_holds(step(), np.full(SIZE, 4, np.float32), 0)


def test_the_generator_behind_an_iterator_may_read_the_variable(v):
    def generate():
        while True:
            yield v.numpy() * 0 + 1

    spec = tf.TensorSpec([SIZE], tf.float32)
    iterator = iter(tf.data.Dataset.from_generator(generate, output_signature=spec))
    step = dr.function(lambda: v.assign_add(next(iterator)))
    assert [step().numpy()[0] for _ in range(3)] == [1, 2, 3]


def test_a_failure_in_python_leaves_the_variable_free(v):
    @dr.function
    def step():
        v.assign_add(tf.ones(SIZE))
        tf.py_function(lambda: 1 / 0, [], [])

    for _ in range(4):
        with pytest.raises(tf.errors.OpError, match="division"):
            step()
    in_threads(lambda: v.assign_add(tf.ones(SIZE)), steps=1)
    assert_holds(v, np.full(SIZE, 5, np.float32), 0)


@pytest.mark.parametrize("wrap", [lambda update: update, dr.function])
def test_a_signal_handler_sees_whole_steps_and_an_interrupt_tears_nothing(v, wrap):
    ones, seen = dr.shard(tf.ones(SIZE), v.layout), []
    update = wrap(lambda: v.assign_add(ones))
    update()

    def interrupt(*_):
        seen.append(np.ptp(v.numpy()))
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        while len(seen) < 50:
            count = len(seen)
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
                while len(seen) == count:
                    update()
            except KeyboardInterrupt:
                in_threads(lambda: assert_one_step(v.numpy()), steps=1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert not any(seen)
