import collections
import concurrent.futures
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, assert_holds, compare, layout

ROWS = T((8, 6), "x-")
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def mesh():
    return dr.Mesh(X4)


def test_nests_of_every_kind_go_in_and_come_out(mesh):
    x = ROWS.sharded(mesh)

    @dr.function
    def fn(pair, *, scale, named):
        return {"b": Pair(pair.left * scale, None), "a": [named["k"] + pair.right, (7,)]}

    got = fn(Pair(x, np.ones(6, np.float32)), scale=2.0, named={"k": x})
    assert_holds(got["b"].left, 2 * ROWS.array())
    assert_holds(got["a"][0], ROWS.array() + 1)
    assert got["b"].right is None
    assert int(got["a"][1][0]) == 7
    assert got["a"][0].layout == x.layout


def test_ragged_sparse_and_sliced_results_come_back_as_they_are(mesh):
    def fn(x):
        ragged = tf.RaggedTensor.from_row_lengths(x, [5, 3])
        return Pair(ragged, tf.sparse.from_dense(x)), tf.IndexedSlices(x, tf.range(8))

    (ragged, sparse), slices = dr.function(fn)(ROWS.sharded(mesh))
    np.testing.assert_array_equal(ragged[1], ROWS.array()[5:])
    np.testing.assert_array_equal(tf.sparse.to_dense(sparse), ROWS.array())
    assert_holds(slices.values, ROWS.array())


def test_it_traces_again_only_for_new_shapes_layouts_or_python_values(mesh):
    traces = []

    @dr.function
    def fn(x, n):
        traces.append(n)
        return x * n

    for each, n in [(ROWS, 1), (ROWS, 1), (ROWS, 2), (T((4, 6), "x-"), 2), (T((4, 6), "-x"), 2)]:
        result = fn(each.sharded(mesh), n)
        assert_holds(result, each.array() * n)
        assert result.layout == layout(each.spec, mesh)
    assert traces == [1, 2, 2]  # The last differs only in layout, which a trace does not see.


def test_it_wraps_methods_and_concrete_functions_and_makes_variables_in_the_first_call(mesh):
    class Scale(tf.Module):
        def __init__(self, value):
            self.value, self.w, self.count = value, None, None

        @dr.function
        @tf.function
        def __call__(self, x):
            if self.w is None:
                self.w = dr.Variable(lambda: tf.fill([8, 6], self.value), layout("x-", mesh))
                self.count = tf.Variable(0)
            self.count.assign_add(1)
            return x * self.w

    x, twice, thrice = ROWS.sharded(mesh), Scale(2.0), Scale(3.0)
    for module in (twice, thrice, twice):
        assert_holds(module(x), ROWS.array() * module.value)
    assert (twice.count.numpy(), thrice.count.numpy()) == (2, 1)
    concrete = tf.function(tf.tanh).get_concrete_function(tf.TensorSpec([None, 6]))
    assert_holds(dr.function(concrete)(x), np.tanh(ROWS.array()))


def test_an_input_signature_decides_the_dtype_of_an_array(mesh):
    fn = tf.function(lambda x: x + 1, [tf.TensorSpec([None], tf.float32)])
    assert_holds(dr.function(fn, mesh=mesh)(np.zeros(3)), np.ones(3, np.float32))


def test_a_captured_plain_variable_is_written_once_on_its_own_device(mesh, config):
    with tf.device("CPU:9"):
        total = tf.Variable(tf.zeros(6))
    add = dr.function(lambda x: total.assign_add(tf.reduce_sum(x, 0)) * 2, config=config)
    assert_holds(add(ROWS.sharded(mesh)), 2 * ROWS.array().sum(0))
    np.testing.assert_allclose(total, ROWS.array().sum(0), rtol=1e-5)
    assert total.device.endswith("CPU:9")


def test_captured_tensors_keep_their_layout_or_count_as_constants(mesh):
    x, axis = ROWS.sharded(mesh), tf.constant(1)
    fn = dr.function(lambda: (tf.reduce_sum(x * 2, axis), x))
    total, same = fn()
    assert_holds(total, 2 * ROWS.array().sum(1))
    assert_holds(same, ROWS.array())
    assert total.layout.specs == ("x",)


def test_a_partitioned_function_is_inlined_in_another_and_refused_in_a_plain_one(mesh):
    inner = dr.function(lambda x: x * 2)
    compare(lambda x: inner.plain(x) + 1, ROWS)
    assert_holds(dr.function(lambda x: inner(x) + 1)(ROWS.sharded(mesh)), 2 * ROWS.array() + 1)
    with pytest.raises(ValueError, match=r"plain tf\.function"):
        tf.function(lambda x: inner(x))(ROWS.plain())


def test_a_plain_function_takes_a_sharded_tensor_whole(mesh):
    got = tf.function(lambda x: tf.reduce_sum(x, 0))(T((7, 6), "x-").sharded(mesh))
    np.testing.assert_allclose(got, T((7, 6)).array().sum(0), rtol=1e-5)


def test_a_spec_can_be_lowered_but_not_run(mesh):
    fn = dr.function(tf.tanh)
    for spec in (dr.TensorSpec([8], tf.float32, layout("x", mesh)), tf.TensorSpec([8])):
        assert dr.function(tf.tanh, mesh=mesh).lower(spec).bytes_per_device == 0
        with pytest.raises(ValueError, match="lowered, not run"):
            dr.function(tf.tanh, mesh=mesh)(spec)
    with pytest.raises(dr.MeshError, match="no mesh"):
        fn(np.ones(3, np.float32))


def test_a_failure_on_one_device_ends_the_call_and_the_next_one_works(config):
    mesh = dr.Mesh(XY, [f"CPU:{index}" for index in (11, 7, 13, 5)])  # Groups not used before.
    table = T((8, 3), "-y").sharded(mesh)
    fn = dr.function(lambda i: tf.reduce_sum(tf.gather(table, i)), config=config)
    good, bad = (dr.shard(i, layout("x", mesh)) for i in ([0, 1, 2, 3], [0, 1, 2, 99]))
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="99"):
            fn(bad)
        assert_holds(fn(good), table.numpy()[:4].sum())


def test_eight_threads_can_share_a_function(mesh, config):
    calls = dr.Variable(0, dr.Layout([], mesh))

    @dr.function(config=config)
    def fn(x):
        calls.assign_add(1)
        return tf.reduce_sum(x * x, 0)

    def work(seed):
        x = ROWS.sharded(mesh, seed)
        for _ in range(10):
            assert_holds(fn(x), np.square(ROWS.array(seed)).sum(0))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert calls.numpy() == 80


def test_the_cache_keeps_neither_arguments_nor_variables_alive(mesh):
    fn = dr.function(lambda v, x: v.assign_add(x) * 2)
    variable, x = T((8, 6), "x-", variable=True).sharded(mesh), ROWS.sharded(mesh)
    fn(variable, x)
    references = [weakref.ref(variable), weakref.ref(x)]
    del variable, x
    gc.collect()
    assert [reference() is None for reference in references] == [True, True]


def test_a_saved_model_holds_partitioned_functions_as_plain_ones(mesh, tmp_path):
    class Model(tf.Module):
        def __init__(self):
            self.w = T((6, 4), "-x", variable=True).sharded(mesh)
            self.attribute = dr.function(lambda x: self.method(x) + 1)

        @dr.function
        @tf.function(input_signature=[tf.TensorSpec([None, 6])])
        def serve(self, x):
            return dr.relayout(x @ self.w, layout("x-", mesh))

        @dr.function
        def method(self, x):
            return tf.tanh(x @ self.w)

    model, names = Model(), ("serve", "method", "attribute")
    wanted = [getattr(model, name)(ROWS.sharded(mesh)).numpy() for name in names]
    tf.saved_model.save(model, str(tmp_path), signatures=model.serve)
    loaded = tf.saved_model.load(str(tmp_path))
    for name, want in zip(names, wanted):
        np.testing.assert_allclose(getattr(loaded, name)(ROWS.plain()), want, atol=1e-5)
    served = loaded.signatures["serving_default"](ROWS.plain())["output_0"]
    np.testing.assert_allclose(served, wanted[0], atol=1e-5)
    assert_holds(model.method(ROWS.sharded(mesh)), wanted[1])


def test_saving_a_partitioned_concrete_function_is_refused_by_name(mesh, tmp_path):
    module = tf.Module()
    module.serve = dr.function(tf.function(tf.tanh).get_concrete_function(tf.TensorSpec([6])))
    with pytest.raises(dr.UnsupportedError, match="'tanh' wraps a concrete function"):
        tf.saved_model.save(module, str(tmp_path))


@pytest.mark.parametrize("wrap", [tf.function, dr.function])
def test_a_sharded_tensor_may_be_captured_in_a_branch_and_in_a_loop(mesh, wrap):
    x = ROWS.sharded(mesh)

    @wrap
    def fn(count):
        total = tf.zeros([8, 6])
        for i in tf.range(count):
            total += x * 1 if i > 0 else x * 2
        return total

    np.testing.assert_allclose(fn(tf.constant(3)).numpy(), 4 * ROWS.array(), rtol=1e-6)
