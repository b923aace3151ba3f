import collections

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_dtensor_rewrite as dr
from examples import two_stages
from tests.graph_defs import of_type, text
from tests.oracle import T, assert_holds, compare, grad, layout


def on(axes, first):
    count = int(np.prod(list(axes.values())))
    return dr.Mesh(axes, [f"CPU:{first + index}" for index in range(count)])


A, B, C = on({"x": 4}, 0), on({"y": 4}, 4), on({"y": 3}, 2)
ON_A, ON_B = layout("x-", A), layout("-y", B)
X = T((8, 12), "x-")


@st.composite
def layouts(draw, rank):
    axes = {"x": draw(st.integers(1, 3)), "y": draw(st.integers(1, 2))}
    devices = draw(st.permutations(range(8)))[: axes["x"] * axes["y"]]
    dims = [[] for _ in range(rank + 1)]
    for axis in draw(st.permutations("xy")):
        dims[draw(st.integers(0, rank))].append(axis)
    return dr.Layout(dims[:rank], dr.Mesh(axes, [f"CPU:{index}" for index in devices]))


@st.composite
def copies(draw):
    shape = tuple(draw(st.lists(st.sampled_from([5, 7, 4, 1, 0]), max_size=3)))
    return shape, draw(layouts(len(shape))), draw(layouts(len(shape)))


def sends(program):
    return of_type(program.graph_def, "Send")


@given(copies(), st.sampled_from(["float32", "bfloat16", "int32", "bool", "string", "complex64"]))
def test_any_layout_is_copied_to_any_other(config, copy, dtype):
    shape, source, target = copy
    array = T(shape, dtype=dtype).array()
    x = dr.shard(array, source)
    move = dr.function(lambda v: dr.copy_to_mesh(v, target), config=config)
    moved = move(x)
    assert moved.layout == target
    assert_holds(moved, tf.constant(array), tol=0)


@settings(max_examples=15)
@given(copies())
def test_a_gradient_flows_back_to_the_source_layout(config, copy):
    shape, source, target = copy
    array = T(shape).array()
    gradient = grad(lambda v: tf.sin(dr.copy_to_mesh(v, target)))
    (got,) = dr.function(gradient, config=config)(dr.shard(array, source))
    assert got.layout == source
    assert_holds(got, np.sin(2 * array))


def test_a_gradient_of_a_gradient_flows_too(config):
    compare(grad(grad(lambda x: tf.sin(dr.copy_to_mesh(x, ON_B)))), X, mesh=A, config=config)


def test_a_receiver_gets_only_its_blocks_straight_from_their_holders(config):
    program = compare(lambda x: dr.copy_to_mesh(x, layout("y-", B)), X, mesh=A, config=config)
    routes = [(text(n, "send_device"), text(n, "recv_device")) for n in sends(program)]
    assert sorted(routes) == list(zip(A.devices, B.devices))
    assert program.bytes_per_device == 2 * 12 * 4


def test_replicas_share_the_sending(config):
    program = compare(lambda x: dr.copy_to_mesh(x, ON_B), T((8, 12)), mesh=A, config=config)
    assert collections.Counter(n.device for n in sends(program)) == dict.fromkeys(A.devices, 1)


def test_a_device_in_both_meshes_keeps_what_it_has(config):
    inside = layout("-y", on({"y": 2}, 1))
    program = compare(lambda x: dr.copy_to_mesh(x, inside), T((8, 12)), mesh=A, config=config)
    assert (sends(program), program.bytes_per_device) == ([], 0)


def test_keys_are_unique_and_the_same_every_time(config):
    def keys():
        twice = dr.function(lambda x: [dr.copy_to_mesh(v, ON_B) for v in (x, -x)], config=config)
        return [text(node, "tensor_name") for node in sends(twice.lower(X.sharded(A)))]

    first = keys()
    assert len(set(first)) == len(first) == 32
    assert keys() == first


@pytest.mark.parametrize("constant", [lambda: tf.constant(X.array()), lambda: tf.ones([80, 120])])
def test_a_constant_is_cloned_even_from_behind_an_annotation(constant, config):
    copy = dr.function(lambda: dr.copy_to_mesh(dr.relayout(constant(), ON_A), ON_B), config=config)
    assert (sends(copy.lower()), copy.lower().collectives, copy().layout) == ([], [], ON_B)
    assert_holds(copy(), constant())


def test_an_unused_copy_is_removed():
    program = compare(lambda x: [dr.copy_to_mesh(tf.exp(x), ON_B), -x][1], X, mesh=A)
    assert not sends(program) + of_type(program.graph_def, "Exp")


def test_a_pending_sum_is_taken_before_it_is_sent(config):
    def gram(x):
        return dr.copy_to_mesh(tf.matmul(x, x, transpose_a=True), layout("y-", C))

    compare(gram, X, mesh=A, config=config)


def test_a_plain_value_serves_two_meshes(config):
    def scaled(x, scale):
        scale = tf.exp(scale)
        return dr.copy_to_mesh(x * scale + 2.0, ON_B) * scale + 2.0

    got = dr.function(scaled, config=config)(X.sharded(A), tf.constant(0.5))
    assert_holds(got, scaled(tf.constant(X.array()), tf.constant(0.5)).numpy())


def test_a_plain_variable_gets_its_gradient_from_two_meshes(config):
    def twice(v):
        return [tf.sin(dr.copy_to_mesh(v, target)) for target in (ON_A, ON_B)]

    def gradient(v):
        with tf.GradientTape() as tape:
            outputs = twice(v)
        return tape.gradient(outputs, v)

    got = dr.function(gradient, config=config)(tf.Variable(X.array()))
    assert_holds(got, 2 * np.cos(X.array()))


def round_trip(x):
    return dr.copy_to_mesh(tf.tanh(dr.copy_to_mesh(x, layout("-y", C))), ON_A)


def looped(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, v: (i + 1, round_trip(v) * v), [0, x])[1]


def branched(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: round_trip(x), lambda: 2 * x)


@pytest.mark.parametrize("fn", [looped, grad(looped)], ids=["forward", "gradient"])
def test_copies_work_inside_a_loop(fn, config):
    assert sends(compare(fn, X, mesh=A, config=config))


@pytest.mark.parametrize("value", [-1.0, 1.0])
@pytest.mark.parametrize("fn", [branched, grad(branched)], ids=["forward", "gradient"])
def test_copies_work_inside_a_branch(fn, value, config):
    assert sends(compare(fn, T((8, 12), "x-", value=value), mesh=A, config=config))


def test_a_loop_carries_values_on_two_meshes(config):
    def accumulate(x):
        def body(i, total):
            return i + 1, total + dr.copy_to_mesh(x * tf.cast(i, x.dtype), ON_B)

        return tf.while_loop(lambda i, _: i < 3, body, [0, tf.zeros(x.shape)])[1]

    compare(accumulate, X, mesh=A, config=config)


def test_an_eager_copy_takes_tensors_and_variables():
    for source in (X.sharded(A), dr.Variable(X.array(), ON_A), X.array()):
        moved = dr.copy_to_mesh(source, layout("y-", C))
        assert moved.layout == layout("y-", C)
        assert_holds(moved, X.array(), tol=0)


@pytest.mark.parametrize(
    "move", [lambda v: dr.copy_to_mesh(v, ON_B), lambda v: dr.relayout(v, layout("-x", A))]
)
@pytest.mark.parametrize("make", [tf.Variable, lambda array: dr.Variable(array, ON_A)])
def test_an_eager_copy_is_differentiable(move, make):
    variable = make(X.array())
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(move(variable)))
    np.testing.assert_allclose(tape.gradient(loss, variable).numpy(), 2 * X.array())


def test_a_crossing_without_a_copy_names_the_op_the_line_and_both_meshes():
    with pytest.raises(
        dr.MeshError, match=r"AddV2.*test_resharding\.py:\d+.*x=4.*y=4.*copy_to_mesh"
    ):
        dr.function(lambda a, b: a + b)(X.sharded(A), dr.shard(X.array(), ON_B))


def test_branches_that_end_on_different_meshes_are_refused():
    def either(a, b):
        return tf.cond(tf.reduce_sum(a) > 0, lambda: a, lambda: b)

    with pytest.raises(dr.MeshError, match="copy_to_mesh"):
        dr.function(either)(X.sharded(A), dr.shard(X.array(), ON_B))


@pytest.mark.parametrize("wrap", [dr.function, lambda fn: fn], ids=["traced", "eager"])
def test_relayout_does_not_change_the_mesh(wrap):
    with pytest.raises(dr.MeshError, match="copy_to_mesh"):
        wrap(lambda x: dr.relayout(x, ON_B))(X.sharded(A))


def test_a_copy_of_unknown_shape_is_refused():
    with pytest.raises(dr.UnsupportedError, match=r"test_resharding\.py:\d+.*unknown shape"):
        dr.function(lambda x: dr.copy_to_mesh(x[x > 0], layout("-", B)))(X.sharded(A))


def test_the_two_stage_example_trains_as_on_one_device():
    sharded, plain = two_stages.train()
    np.testing.assert_allclose(sharded, plain, rtol=1e-4)
    assert sharded[-1] < sharded[0] / 5
