"""Folding finds the shapes that a trace with unknown sizes left open, and drops needless ops."""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.grappler_like.simplify.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import inline_calls
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune


def folded(fn, shape):
    """Traces `fn(x)` with unknown sizes, and folds it for the given ones."""
    spec = tf.TensorSpec([None] * len(shape), name="x")
    traced = tf.function(fn, autograph=False).get_concrete_function(spec).graph
    outputs, inputs = [t.name for t in traced.outputs], {"x": Value(tf.float32, shape)}
    graph = import_graph(traced.as_graph_def(add_shapes=True), outputs, inputs=inputs)
    return prune(fold_constants(inline_calls(graph)))


def ops(graph):
    return [node.op for node in graph.walk() if node.op != "Const"]


def shapes(graph):
    return [value.shape for value in graph.results]


def test_shape_arithmetic_becomes_a_constant():
    graph = folded(lambda x: tf.reshape(x, [tf.shape(x)[0] * 2, -1]), (4, 6))
    assert (ops(graph), shapes(graph)) == (["Reshape"], [(8, 3)])


def test_known_sizes_survive_beside_an_unknown_one():
    graph = folded(lambda x: tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1] // 2, 2]), (None, 6))
    assert shapes(graph) == [(None, 3, 2)]


def test_a_repeated_op_is_computed_once_unless_it_draws():
    graph = folded(lambda x: [tf.tanh(x) + tf.random.normal([]) for _ in range(2)], (4,))
    assert (ops(graph).count("Tanh"), ops(graph).count("RandomStandardNormal")) == (1, 2)


def test_a_branch_on_a_size_is_decided():
    graph = folded(lambda x: tf.cond(tf.size(x) > 3, lambda: tf.sin(x), lambda: tf.cos(x)), (4,))
    assert ops(graph) == ["Sin"]


def test_a_carry_keeps_only_the_sizes_that_the_body_keeps():
    def fn(x):
        step = lambda a, b: (tf.tanh(a), tf.concat([b, a], 0))  # noqa: E731
        return tf.while_loop(lambda a, _: tf.reduce_max(a) > 0.5, step, (x, x))

    assert shapes(folded(fn, (4, 6))) == [(4, 6), (None, 6)]


def test_shapes_pass_through_the_lists_of_a_loop_and_its_gradient():
    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.scan(lambda h, row: h * row, x)
        return y, tape.gradient(y, x)

    graph = folded(fn, (4, 6))
    assert shapes(graph) == [(4, 6), (4, 6)]
    assert "BroadcastGradientArgs" not in ops(graph)


def test_a_gap_in_a_list_of_constants_is_not_taken_for_one_of_them():
    def fn(x):
        array = tf.TensorArray(tf.int32, 2, element_shape=[]).write(0, 7)
        return array.read(tf.cast(x[0], tf.int32))

    assert folded(fn, (1,)).results[0].const is None
