"""Branches and loops give the unsharded result, and keep what they carry and save sharded."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, assert_holds, compare, grad, kinds, layout

ROWS, SQUARE = T((7, 6), "x-"), T((6, 6))
STEPS = T((3, 7, 6), "-x-")
YES, NO = T((), dtype="bool", value=True), T((), dtype="bool", value=False)


def repeat(count, step, *carries):
    return tf.while_loop(
        lambda i, *_: i < count, lambda i, *c: (i + 1, *tf.nest.flatten(step(*c))), (0, *carries)
    )[1:]


def rnn(steps, w):
    return tf.scan(lambda h, x: tf.tanh(h @ w + x), steps, tf.zeros(tf.shape(steps)[1:]))


def gated(p, a):
    """Its branches save tensors of different shapes for the gradient."""
    return tf.cond(
        p, lambda: tf.sin(tf.tanh(a)), lambda: tf.transpose(tf.exp(tf.sin(tf.transpose(a))))
    )


def scanned(steps):
    return tf.scan(lambda h, x: tf.tanh(h * x), steps, tf.ones(steps.shape[1:]))


def arrays(steps):
    array = tf.TensorArray(tf.float32, 4, element_shape=steps.shape[1:]).scatter([2, 0, 1], steps)
    grown = tf.TensorArray(tf.float32, 0, dynamic_size=True).write(0, array.read(3))
    return array.gather([1, 0]), grown.write(1, array.read(2)).stack()


def custom(a):
    """tf.recompute_grad makes its work wait for one number of the upstream gradient."""

    @tf.custom_gradient
    def doubled_backwards(x):
        return tf.tanh(x), lambda upstream: 2 * upstream * x

    return tf.recompute_grad(lambda x: tf.sin(doubled_backwards(x)))(a)


SILENT = {
    "while": (lambda a: repeat(3, lambda h: tf.tanh(h) * a, a), ROWS),
    "scan": (scanned, STEPS),
    "map_fn": (lambda steps: tf.map_fn(tf.nn.softmax, steps), STEPS),
    "tensor_array": (arrays, STEPS),
    "then": (gated, YES, ROWS),
    "else": (gated, NO, ROWS),
    "case": (
        lambda i, a: tf.switch_case(i, [lambda: tf.sin(a), lambda: tf.exp(a) * a, lambda: a]),
        T((), dtype="int32", value=1),
        ROWS,
    ),
    "if_in_while": (lambda p, a: repeat(2, lambda h: gated(p, h), a), NO, ROWS),
    "while_in_if": (
        lambda p, a: tf.cond(p, lambda: repeat(2, tf.tanh, a)[0], lambda: gated(p, a)),
        YES,
        ROWS,
    ),
    "while_in_while": (lambda a: repeat(2, lambda h: repeat(2, tf.tanh, h), a), ROWS),
    "no_iteration": (lambda a: repeat(0, tf.tanh, a), ROWS),
    "nested_calls": (lambda a: tf.function(lambda x: tf.function(custom)(x) * x)(a), ROWS),
}


@pytest.mark.parametrize("name", SILENT)
def test_batch_parallel_control_flow_and_its_gradient_move_no_tensor(name):
    fn, *inputs = SILENT[name]
    program = compare(lambda *args: (fn(*args), grad(fn)(*args)), *inputs)
    assert program.bytes_per_device <= (8 if name == "nested_calls" else 0)  # See `custom`.
    assert program.fallbacks == []


def test_a_second_derivative_passes_through_a_branch_and_a_loop():
    compare(grad(grad(lambda p, a: repeat(2, tf.sin, gated(p, a)))), NO, ROWS, tol=1e-3)


def test_a_weight_gradient_is_reduced_once_after_the_loop(config):
    program = compare(grad(rnn), STEPS, SQUARE, config=config, tol=1e-3)
    assert kinds(program) == ["all_reduce"]
    assert program.bytes_per_device == 2 * 3 / 4 * 6 * 6 * 4


def test_an_unchanging_operand_is_gathered_once_before_the_loop(config):
    steps, w = T((3, 64, 8), "-x-"), T((8, 8), "x-")
    program = compare(grad(rnn), steps, w, config=config, out="-x-,x-", tol=1e-3)
    assert kinds(program) == ["all_gather", "reduce_scatter"]
    assert program.bytes_per_device == 2 * 3 / 4 * 8 * 8 * 4


def test_a_variable_that_a_loop_only_reads_is_gathered_once_for_both_directions():
    def fn(steps, v):
        return tf.scan(lambda h, x: tf.tanh(h @ v + x), steps)

    steps, v = T((4, 64, 8), "-x-"), T((8, 8), "x-", variable=True)
    program = compare(grad(fn), steps, v, out="-x-,x-", tol=1e-3)
    assert kinds(program) == ["all_gather", "reduce_scatter"]
    assert program.bytes_per_device == 2 * 3 / 4 * 8 * 8 * 4


def test_a_carry_takes_the_layout_that_the_body_gives_it():
    def step(h):
        return tf.tanh(dr.relayout(h, layout("-x", dr.Mesh(X4))))

    program = compare(lambda a: repeat(5, step, a), T((8, 8), "x-"))
    assert kinds(program) == ["all_to_all"]
    assert program.bytes_per_device == 3 / 4 * 2 * 8 * 4


def test_a_variable_that_a_loop_writes_is_read_afresh():
    def fn(v, a):
        def step(h):
            seen = tf.reshape(v, [7, 6])
            tf.cond(tf.reduce_sum(h * h) > 0, lambda: v.assign_add(tf.ones([6, 7])), lambda: v)
            return h + seen

        return repeat(3, step, a)

    compare(fn, T((6, 7), "x-", variable=True), ROWS)


def test_lists_keep_their_layouts_between_passes_that_run_alone():
    mesh = dr.Mesh(X4)
    fn = tf.function(lambda steps: scanned(dr.relayout(steps, layout("-x-", mesh))))
    graph_def = fn.get_concrete_function(tf.TensorSpec([3, 8, 6])).graph.as_graph_def()
    first = ["inline_calls", "fold_constants", "handle_cross_cluster_dependencies"]
    for passes in ([*first, "propagate_layouts"], ["expand"]):
        graph_def = dr.grappler_like.rewrite(graph_def, passes, outputs=["Identity"])
    ops = {node.op: node for node in graph_def.node}
    assert "DTensorAllGather" not in ops
    (stacked,) = ops["TensorListStack"].attr["_output_shapes"].list.shape
    assert tf.TensorShape(stacked) == [3, 2, 6]


def test_a_model_parallel_recurrence_matches(config):
    compare(grad(rnn), STEPS, T((6, 6), "-y"), mesh=XY, config=config, tol=1e-3)


def test_lists_stay_sharded_when_the_signature_has_no_sizes():
    signature = [tf.TensorSpec([None, None, 6]), tf.TensorSpec([6, 6])]
    program = compare(tf.function(grad(rnn), signature), STEPS, SQUARE, tol=1e-3)
    assert kinds(program) == ["all_reduce"]


def test_a_tensor_array_is_joined_and_split_along_an_unsharded_dimension():
    def fn(a):
        array = tf.TensorArray(tf.float32, 2, infer_shape=False).split(a, [2, 5])
        return array.write(0, array.read(1) * 2).concat()

    compare(lambda a: (fn(a), grad(fn)(a)), T((7, 6), "xy"), mesh=XY)


def test_a_carry_may_change_its_shape():
    def fn(a):
        invariants = (tf.TensorShape([]), tf.TensorShape([None, 6]))
        body = lambda i, h: (i + 1, tf.concat([h, a], 0))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 2, body, (0, a), invariants)[1]

    compare(fn, T((7, 6), "xy"), mesh=XY)


def test_branches_may_differ_in_rank():
    compare(lambda p, a: tf.cond(p, lambda: a, lambda: tf.reduce_sum(a, 0)) + 1, YES, ROWS)


def test_variables_are_read_and_written_in_order_inside_loops_and_branches(config):
    def fn(v, a):
        def step(h):
            tf.cond(tf.reduce_sum(h) > 0, lambda: v.assign_add(h), lambda: v.assign(v * h))
            return -tf.tanh(h + v)

        return repeat(4, step, a), v * 2

    compare(fn, T((7, 6), "-x", variable=True), ROWS, config=config)


def test_a_plain_variable_in_a_loop_is_updated_once_an_iteration(config):
    mesh, total = dr.Mesh(X4), tf.Variable(0.0)

    def step(h):
        return h + total.assign_add(tf.reduce_sum(h))

    a = dr.shard(tf.ones([5]), layout("x", mesh))
    (result,) = dr.function(lambda a: repeat(2, step, a), config=config)(a)
    assert total.numpy() == 35
    assert_holds(result, tf.fill([5], 41.0))


def test_choosing_between_variable_handles_is_refused_by_name():
    u, v = (T((4,), "x", variable=True).sharded(dr.Mesh(X4)) for _ in range(2))

    def fn(p):
        handle = tf.cond(p, lambda: u.handle, lambda: v.handle)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    with pytest.raises(dr.UnsupportedError, match=r"test_control_flow.py.*handles"):
        dr.function(fn)(tf.constant(True))
