import tensorflow as tf

from tests.oracle import T, compare, nodes_after
from tests.varying import general_ops_after

STEP = T((), value=3.0, variable=True)


def count(op, fn, *inputs):
    return [node.op for node in nodes_after("share_scalars", fn, *inputs)].count(op)


def test_a_rate_that_is_worked_out_for_each_variable_is_computed_once():
    def update(step, *weights):
        return [w.assign_sub(w * tf.sqrt(1 - 0.9**step)) for w in weights]

    assert count("Pow", update, STEP, *[T((8, 3), "x-", variable=True)] * 5) == 1


def test_other_constants_and_other_values_of_a_variable_are_told_apart():
    def powers(step):
        before = 0.9**step, 0.5**step, 1 / (step * 0.0), 1 / (step * -0.0)
        step.assign_add(1.0)
        return *before, 0.9**step

    assert count("Pow", powers, STEP) == 3


def test_each_iteration_of_a_loop_computes_its_own(config):
    def loop(x, step):
        def body(i, x):
            step.assign_add(1.0)
            return i + 1, x * 0.9**step + 0.9**step

        return tf.while_loop(lambda i, _: i < 3, body, (0, x * 0.9**step))[1]

    compare(loop, T((8, 3), "x-"), STEP, config=config)
    assert count("Pow", loop, T((8, 3), "x-"), STEP) == 2


def test_a_larger_value_is_made_again():
    weight = T((8, 3), "x-", variable=True)
    assert count("Tanh", lambda w: tf.tanh(w) + tf.tanh(w), weight) == 2


def test_sums_over_one_size_that_varies_share_their_mask():
    def sums(x, y):
        return [tf.reduce_sum(f(z), 0) for z in (x, y) for f in (tf.exp, tf.cos, tf.tanh)]

    def inputs(rows):
        return [T((rows[0], 3), "x-"), T((rows[1], 3), "x-")]

    ops = general_ops_after("share_scalars", sums, inputs, [(8, 5), (5, 9), (2, 7), (7, 7)])
    assert (ops.count("SelectV2"), ops.count("Less")) == (6, 2)
