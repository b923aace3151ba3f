import copy
import gc
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, assert_holds, layout
from tf_dtensor_rewrite import tf_private

START = np.arange(15, dtype=np.float32).reshape(5, 3)
ROWS = tf.IndexedSlices(tf.constant([[1.0, 2, 3], [40, 50, 60]]), tf.constant([4, 0]))
MODES = {"eager": lambda fn: fn, "plain": tf.function, "partitioned": dr.function}


@pytest.fixture
def mesh():
    return dr.Mesh(XY)


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


def pair(mesh, spec="xy"):
    return dr.Variable(START, layout(spec, mesh)), tf.Variable(START)


@pytest.mark.parametrize("spec", ["xy", "(xy)-", "-x", "--"])
def test_dense_updates_and_reads_match_a_plain_variable(mesh, mode, spec):
    def update(v):
        before = v.read_value()
        v.assign(v * 2)
        v.assign_add(before).assign_sub(tf.ones([5, 3]), read_value=False)
        return before + v, v[1:3], v.sparse_read([4, 0]), v.gather_nd([[4, 2]])

    sharded, plain = pair(mesh, spec)
    for got, want in zip(mode(update)(sharded), update(plain)):
        np.testing.assert_array_equal(got.numpy(), want)
    assert_holds(sharded, plain, 0)


def test_sparse_updates_match_a_plain_variable(mesh, mode):
    def update(v):
        v.scatter_add(ROWS)
        v.scatter_min(ROWS)
        v.scatter_mul(tf.IndexedSlices(2.0, [3]))
        v.batch_scatter_update(tf.IndexedSlices(tf.fill([5, 1], 0.5), tf.zeros([5, 1], tf.int32)))
        v.scatter_nd_sub([[1, 1], [3, 2]], [7.0, 8.0])
        v[2, 1:].assign([-1.0, -2.0])

    sharded, plain = pair(mesh)
    mode(update)(sharded)
    update(plain)
    assert_holds(sharded, plain, 0)


def test_is_read_and_assigned_in_a_plain_loop(mesh):
    v, _ = pair(mesh)

    @tf.function
    def double(times):
        for _ in tf.range(times):
            v.assign_add(v)

    double(tf.constant(3))
    assert_holds(v, START * 8, 0)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("fn", [tf.square, lambda v: tf.gather(v, [1, 1, 4]) ** 2])
def test_gradients_reach_it_through_a_plain_function(mesh, fn, inside):
    def gradient(v):
        with tf.GradientTape() as tape:
            y = tf.function(lambda: fn(v))()
        return tf.convert_to_tensor(tape.gradient(y, v))

    sharded, plain = pair(mesh)
    got = (tf.function(gradient) if inside else gradient)(sharded)
    np.testing.assert_allclose(got, gradient(plain))


def test_gradients_reach_it_eagerly(mesh):
    v, _ = pair(mesh)
    with tf.GradientTape() as tape:
        y = v * v
    np.testing.assert_array_equal(tape.gradient(y, v), 2 * START)


def test_a_plain_function_tells_its_variable_arguments_apart(mesh):
    total = tf.function(tf.reduce_sum)
    variables = [dr.Variable([n, 0.0], layout("x", mesh)) for n in (1.0, 2.0)]
    variables.insert(1, tf.Variable([5.0, 0.0]))
    assert [float(total(v)) for v in variables] == [1, 5, 2]


def test_takes_sharded_values_from_any_layout_or_mesh(mesh):
    v, _ = pair(mesh)
    v.assign(dr.shard(START * 2, layout("-x", dr.Mesh({"x": 2}, ["CPU:5", "CPU:4"]))))
    v.assign_add(dr.Variable(START, layout("y-", mesh)))
    assert_holds(v, START * 3, 0)


@pytest.mark.parametrize("value", [np.zeros((3, 5), np.float32), 1.0, tf.zeros([5, 3], tf.int32)])
def test_refuses_a_value_of_another_type(mesh, value):
    v, _ = pair(mesh)
    with pytest.raises(ValueError, match=r"shape|dtype"):
        v.assign(value)
    assert_holds(v, START, 0)


def test_pieces_lie_on_their_devices(mesh):
    v = dr.Variable(lambda: tf.ones([4, 6]), layout("x-", mesh))
    assert [shard.device for shard in v.shards] == list(mesh.devices)
    assert [v.read_sharded().blocks[place].device for place in (0, 2)] == list(mesh.devices[::2])
    assert [tuple(shard.shape) for shard in v.shards] == [(2, 6)] * 4


def test_seeded_initialisers_draw_what_plain_variables_would(mesh):
    def draw(make):
        tf.random.set_seed(3)
        initialisers = [lambda: tf.random.normal([4]), lambda: tf.zeros([4])] * 2
        return [make(initialiser).numpy() for initialiser in initialisers]

    try:
        want, got = draw(tf.Variable), draw(lambda fn: dr.Variable(fn, layout("x", mesh)))
    finally:
        tf.random.set_seed(None)
    np.testing.assert_allclose(got, want, 1e-6)


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: value()])
def test_can_be_made_in_a_first_call(mesh, wrap):
    w, made = pair(mesh)[0], []

    @dr.function(mesh=mesh)
    def accumulate(x):
        if not made:
            made.append(dr.Variable(wrap(lambda: w * 2), layout("y-", mesh)))
        made[0].assign_add(x)

    for _ in range(2):
        accumulate(START)
    assert_holds(made[0], START * 4, 0)


def test_the_branch_that_makes_it_is_not_part_of_later_calls(mesh):
    made = []

    @dr.function(mesh=mesh)
    def count():
        if not made:
            made.append(dr.Variable(0, layout("", mesh)))
            made[0].assign(0)
        return made[0].assign_add(1)

    assert [int(count()) for _ in range(3)] == [1, 2, 3]


def test_cannot_start_from_an_argument_of_the_trace(mesh):
    with pytest.raises(dr.UnsupportedError, match="depends on an argument"):
        make = tf.function(lambda x: dr.Variable(x, layout("x-", mesh)), autograph=False)
        dr.function(make, mesh=mesh)(START)


def test_on_an_abstract_mesh_is_planned_without_memory():
    mesh = dr.Mesh.abstract({"x": 64})
    w = dr.Variable(lambda: tf.random.normal([1 << 20, 1 << 20]), layout("x-", mesh))
    assert w.shape == (1 << 20, 1 << 20)
    assert [c.kind for c in dr.function(lambda: tf.reduce_sum(w)).lower().collectives] == [
        "all_reduce"
    ]
    assert copy.deepcopy(w).layout == w.layout
    with pytest.raises(dr.MeshError, match="abstract"):
        w.numpy()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_a_copy_is_independent_and_alike(mesh, clone):
    v = dr.Variable(START, layout("xy", mesh), name="w", trainable=False)
    other = clone(v)
    v.assign(START * 0)
    assert (other.layout, other.name, other.trainable) == (v.layout, "w:0", False)
    assert_holds(other, START, 0)


class Dense(tf.Module):
    def __init__(self, mesh):
        super().__init__(name="dense")
        with self.name_scope:
            self.w = dr.Variable(START, layout("xy", mesh), name="w")

    @tf.function(input_signature=[tf.TensorSpec([None, 5])])
    def __call__(self, x):
        return x @ self.w


def test_a_module_tracks_it(mesh):
    module = Dense(mesh)
    assert [v.name for v in module.trainable_variables] == ["dense/w:0"]
    assert isinstance(module.w, tf.Variable)


def test_a_saved_model_holds_it_as_a_plain_variable(mesh, tmp_path):
    module, x = Dense(mesh), tf.ones([2, 5])
    want = module(x)
    tf.saved_model.save(module, str(tmp_path), signatures=module.__call__)
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.signatures["serving_default"](x)["output_0"], want)
    loaded.w.assign(START * 2)
    np.testing.assert_array_equal(loaded(x), want * 2)
    np.testing.assert_array_equal(module(x), want)


def test_a_function_outlives_the_variable_that_it_was_first_given():
    layout = dr.Layout(["x"], dr.Mesh({"x": 4}))
    double = dr.function(tf.function(lambda variable: variable * 2))
    for start in (1.0, 2.0):
        assert double(dr.Variable([start] * 4, layout)).numpy().tolist() == [2 * start] * 4
        gc.collect()


@pytest.mark.parametrize("order", [(tf.function, dr.function), (dr.function, tf.function)])
def test_one_tf_function_may_be_called_plainly_and_partitioned(mesh, order):
    v, _ = pair(mesh)
    double = tf.function(lambda: v * 2)
    for wrap in order:
        np.testing.assert_array_equal(wrap(lambda: double() + 1)().numpy(), START * 2 + 1)
    np.testing.assert_array_equal(double(), START * 2)


def test_tensorflow_still_has_the_private_members_that_are_overridden():
    members = [(base, name) for base, names in tf_private.OVERRIDDEN.items() for name in names]
    assert [member for member in members if not hasattr(*member)] == []
