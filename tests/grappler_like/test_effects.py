"""Effects happen once and in order, and errors are those of the unsharded function."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, assert_holds, compare, kinds, layout

ROWS = T((7, 6), "x-")
VARIABLE = T((7, 6), "-x", variable=True)


def counting(count=5):
    return dr.shard(np.arange(count, dtype="float32"), layout("x", dr.Mesh(X4)))


def test_reads_and_writes_of_a_variable_passed_twice_keep_their_order(config):
    def inner(u, v, a):
        before = u.read_value()
        v.assign(a)
        between = u * 1.0
        u.assign_add(before)
        return before, between, v * 1.0

    compare(lambda v, a: tf.function(inner)(v, v, a), VARIABLE, ROWS, config=config)


def test_a_loop_waits_for_its_conditions_effects_and_for_its_last_reads():
    mesh, v = dr.Mesh(X4), tf.Variable(0.0)

    def cond(i, _):
        v.assign_add(1.0)
        return i < 200

    def body(i, total):
        v.assign(v * 0.5)
        return i + 1, total + v

    def fn():
        v.assign(0.0)
        return tf.while_loop(cond, body, (0, 0.0))[1]

    function = dr.function(fn, mesh=mesh)
    assert_holds(function(), fn())
    for region in function.lower().graph_def.library.function:
        awaited = {name for node in region.node_def for name in node.input if name[0] == "^"}
        awaited |= {f"^{name}" for name in region.control_ret.values()}
        assert {f"^{n.name}" for n in region.node_def if "Variable" in n.op} <= awaited


def test_an_op_without_a_rule_updates_a_sharded_variable(config):
    def fn(counter, a):
        first = tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=99, T=tf.int32)
        ready = tf.raw_ops.VarIsInitializedOp(resource=counter.handle)
        return first, ready, counter + 0, a

    compare(fn, T((), dtype="int32", value=3, variable=True), ROWS, config=config)


def test_python_sees_a_variable_as_the_program_has_left_it(config):
    v, seen = dr.Variable(np.zeros(5, "float32"), counting().layout), []

    def fn(a):
        v.assign(a)
        tf.py_function(lambda: seen.append(v.numpy().sum()), [], [])
        v.assign_add(a)

    dr.function(fn, config=config)(counting())
    assert seen == [10]


def test_prints_happen_once_and_in_order(config, tmp_path):
    def fn(a):
        for i in tf.range(2):
            tf.print("step", i, a, output_stream=f"file://{tmp_path}/log")
            a += 1
        tf.print("sum", tf.reduce_sum(a), output_stream=f"file://{tmp_path}/log")

    function = dr.function(fn, config=config)
    function(counting(3))
    assert (tmp_path / "log").read_text() == "step 0 [0 1 2]\nstep 1 [1 2 3]\nsum 9\n"
    assert function.lower(counting(3)).fallbacks == []


@pytest.mark.parametrize("call", [tf.py_function, tf.numpy_function])
def test_python_is_called_once_with_the_whole_tensor(config, call):
    calls = []

    def doubled(a):
        calls.append(tuple(a.shape))
        return a * 2

    result = dr.function(lambda a: call(doubled, [a], tf.float32) + a, config=config)(counting())
    assert calls == [(5,)]
    assert_holds(result, 3 * np.arange(5, dtype="float32"))


def test_a_stateless_python_function_is_called_once_too(config):
    calls = []

    def fn(a):
        return tf.numpy_function(lambda x: calls.append(1) or x, [a], tf.float32, stateful=False)

    dr.function(fn, config=config)(counting())
    assert calls == [1]


def test_a_summary_is_written_once(config, tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))

    def fn(a):
        with writer.as_default():
            tf.summary.write("total", tf.reduce_sum(a), step=1)

    dr.function(fn, config=config)(counting())
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    assert [tf.make_ndarray(v.tensor) for event in events for v in event.summary.value] == [10]


def test_lookup_tables_are_read_and_written(config):
    keys = tf.lookup.KeyValueTensorInitializer(tf.range(4), tf.range(4) * 10)
    static = tf.lookup.StaticHashTable(keys, -1)
    mutable = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, -1)

    def fn(ids):
        mutable.insert(ids, static.lookup(ids))
        return mutable.lookup(ids + 1) + ids

    compare(fn, T((7,), "x", "int32"), config=config)


def test_an_iterator_advances_once_a_call(config):
    iterator = iter(tf.data.Dataset.range(9, output_type=tf.float32))
    fn = dr.function(
        lambda a: a + next(iterator) + iterator.get_next_as_optional().get_value(), config=config
    )
    assert [fn(counting()).numpy()[0] for _ in range(3)] == [1, 5, 9]


def test_a_dataset_is_made_and_consumed_inside_a_function(config):
    def fn(a):
        rows = tf.data.Dataset.from_tensor_slices(a).map(lambda row: row * a[0]).batch(2)
        total = rows.reduce(0.0, lambda total, batch: total + tf.reduce_sum(batch))
        for batch in rows:
            a += tf.reduce_sum(batch, 0)
        return total, a

    compare(tf.function(fn), ROWS, config=config, tol=1e-3)


def checked(a, i):
    tf.debugging.assert_less(i, 9, message="too far")
    return a


def in_loop(fn):
    def looped(a, i):
        step = lambda n, h: (n + 1, h / tf.reduce_sum(tf.abs(h)) + fn(h, i * n))  # noqa: E731
        return tf.while_loop(lambda n, _: n < 3, step, (0, a))[1]

    return looped


FAILURES = {
    "assert": checked,
    "gather": lambda a, i: tf.gather(a, [i]),
    "index": lambda a, i: a[i],
    "check_numerics": lambda a, i: tf.debugging.check_numerics(a / tf.cast(9 - i, a.dtype), "bad"),
    "integer_division": lambda a, i: tf.cast(a, tf.int32) // (9 - i),
    "reshape": lambda a, i: tf.reshape(a, [i + 6, -1]),
    "assert_in_loop": in_loop(checked),
    "gather_in_loop": in_loop(lambda a, i: tf.gather(a, i)),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_raises_as_unsharded_and_the_next_call_works(name, config):
    def fn(a, i):
        return tf.reduce_sum(FAILURES[name](a + tf.reduce_mean(a), i))

    a, sharded = T((7, 6), "xy"), dr.function(fn, config=config)
    for _ in range(2):
        with pytest.raises(
            tf.errors.InvalidArgumentError, match="too far" if "assert" in name else None
        ):
            sharded(a.sharded(dr.Mesh(XY)), tf.constant(9))
        assert_holds(sharded(a.sharded(dr.Mesh(XY)), tf.constant(1)), fn(a.plain(), tf.constant(1)))


def test_a_failed_check_stops_the_update_after_it(config):
    v = dr.Variable(np.zeros(5, "float32"), counting().layout)

    def fn(a):
        with tf.control_dependencies([tf.debugging.assert_less(a, 4.0)]):
            v.assign(a)

    with pytest.raises(tf.errors.InvalidArgumentError):
        dr.function(fn, config=config)(counting())
    assert_holds(v, np.zeros(5, "float32"))


def test_checks_that_pass_gather_nothing_and_are_no_fallbacks():
    def fn(a, ids):
        tf.debugging.assert_less(a, 100.0)
        tf.debugging.assert_non_negative(ids)
        return a

    program = compare(fn, T((64, 6), "x-"), T((64,), "x", "int32"))
    assert program.fallbacks == []
    assert {node.op for node in program.graph.nodes} & {"DTensorAllGather"} == set()
    assert "all_reduce" in kinds(program)
