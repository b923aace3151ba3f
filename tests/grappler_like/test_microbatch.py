"""Gradient accumulation: micro-batches on one mesh give the answer of the whole batch."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, assert_holds, compare, grad
from tf_dtensor_rewrite.graph.ir import LOOPS

FOUR = dr.Config(microbatches=4)


def training(loss_of):
    """A step of gradient descent on all the variables among its arguments."""

    def step(*args):
        weights = [arg for arg in args if isinstance(arg, tf.Variable)]
        with tf.GradientTape() as tape:
            loss = loss_of(*args)
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        return loss

    return step


def errors(x, w1, w2):
    return tf.reduce_sum(tf.square(tf.tanh(x @ w1) @ w2), 1)


def mlp(rows=32, spec="--", dtype="float32"):
    weights = [T(shape, spec, dtype, variable=True) for shape in ((8, 12), (12, 4))]
    return T((rows, 8), "x-", dtype), *weights


def loops(program):
    return [node for node in program.graph.nodes if node.op in LOOPS]


def runs(program, kind):
    return sorted(each.runs for each in program.collectives if each.kind == kind)


@pytest.mark.parametrize("rows", [32, 30, 7, 3])
def test_a_mean_is_that_of_the_whole_batch(rows, config):
    config = dataclasses.replace(config, microbatches=4)
    step = training(lambda *args: tf.reduce_mean(errors(*args)))
    assert len(loops(compare(step, *mlp(rows), config=config))) == 1


def test_a_batch_of_one_row_is_not_split():
    assert not loops(compare(errors, *mlp(1), config=FOUR))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_data_parallel_gradients_are_reduced_once(dtype):
    step = training(lambda *args: tf.reduce_mean(errors(*args)) / 64)
    tol = 1e-4 if dtype == "float32" else 2e-2
    program = compare(step, *mlp(256, dtype=dtype), config=FOUR, tol=tol)
    assert set(runs(program, "all_reduce")) == {1}


def test_fsdp_gathers_and_scatters_in_the_loop_and_accumulates_blocks():
    step = training(lambda *args: tf.reduce_mean(errors(*args)))
    program = compare(step, *mlp(1024, "x-"), config=FOUR)
    assert set(runs(program, "all_gather")) == set(runs(program, "reduce_scatter")) == {4}
    (loop,) = loops(program)
    assert {value.shape for value in loop.outputs}.isdisjoint([(8, 12), (12, 4)])


@pytest.mark.parametrize("rows", [32, 30])
def test_a_masked_mean_takes_one_loop(rows):
    def loss(x, w1, w2, labels):
        mask = tf.cast(labels > 2, tf.float32)
        return tf.reduce_sum(errors(x, w1, w2) * mask) / tf.reduce_sum(mask)

    program = compare(training(loss), *mlp(rows), T((rows,), "x", "int32"), config=FOUR)
    assert len(loops(program)) == 1


@pytest.mark.parametrize("rows", [16, 10])
def test_dropout_and_a_lookup_on_merged_rows(rows):
    def loss(ids, table, w):
        hidden = tf.nn.experimental.stateless_dropout(tf.gather(table, ids), 0.3, [1, 2])
        logits = tf.reshape(hidden, [-1, 8]) @ w
        labels = tf.reshape(ids, [-1])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    inputs = T((rows, 6), "x-", "int32"), *[T((8, 8), s, variable=True) for s in ("--", "-y")]
    assert len(loops(compare(training(loss), *inputs, mesh=XY, config=FOUR))) == 1


def test_unseeded_dropout_is_drawn_for_each_microbatch_and_kept_for_its_gradient():
    @dr.function(config=FOUR)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.dropout(x @ tf.eye(64), 0.5)
        return y, tape.gradient(y, x)

    x = T((16, 64), "x-", value=1.0).sharded(dr.Mesh({"x": 2}))
    y, gradient = (value.numpy() for value in step(x))
    assert (y == gradient).all()
    assert len({row.tobytes() for row in (*y, *step(x)[0].numpy())}) == 32
    (loop,) = loops(step.lower(x))
    assert any("RandomUniform" in node.op for node in loop.regions[1].nodes)


def test_a_tape_around_the_call_gets_the_gradient_of_the_whole_batch():
    inputs, mesh = mlp(), dr.Mesh({"x": 4})

    def gradients(fn, args):
        with tf.GradientTape() as tape:
            loss = fn(*args)
        return tape.gradient(loss, args[1:])

    def mean(*args):
        return tf.reduce_mean(errors(*args))

    got = gradients(dr.function(mean, config=FOUR), [each.sharded(mesh) for each in inputs])
    for pair in zip(got, gradients(mean, [each.plain() for each in inputs])):
        np.testing.assert_allclose(*pair, 1e-4, 1e-4)


def test_a_loop_over_a_distributed_dataset_has_parts_without_a_batch():
    mesh, (x, w1, w2) = dr.Mesh({"x": 4}), mlp()
    dataset = tf.data.Dataset.from_tensor_slices(x.array()).batch(16)

    def total(batches, w1, w2):
        found = tf.constant(0.0)
        for batch in batches:
            found += tf.reduce_mean(errors(batch, w1, w2))
        return found / 2

    batches = dr.distribute_dataset(dataset, dr.Layout(["x", None], mesh))
    got = dr.function(total, config=FOUR)(batches, w1.sharded(mesh), w2.sharded(mesh))
    assert_holds(got, total(dataset, w1.plain(), w2.plain()))


def test_results_keep_their_rows_and_other_reductions_combine():
    def step(x, w1, w2):
        y = tf.tanh(x @ w1) @ w2
        return y, tf.transpose(y), tf.reduce_max(y), tf.reduce_all(y > -9), tf.argmax(y, 1)

    assert len(loops(compare(step, *mlp(30), config=FOUR))) == 1


@pytest.mark.parametrize(
    "across",
    [
        lambda h: tf.nn.batch_normalization(h, *tf.nn.moments(h, [0]), None, None, 1e-3),
        lambda h: tf.nn.softmax(h, 0),
        lambda h: tf.cumsum(h) / 8,
        lambda h: tf.roll(h, 1, 0),
        lambda h: tf.tanh(h @ tf.transpose(h) / 8) @ h / 8,
        lambda h: tf.while_loop(lambda h: True, lambda h: [tf.sin(h)], [h], maximum_iterations=2)[
            0
        ],
    ],
)
def test_an_op_that_needs_the_whole_batch_gets_it(across):
    step = training(lambda x, w1, w2: tf.reduce_mean(tf.square(across(tf.tanh(x @ w1)) @ w2)))
    assert len(loops(compare(step, *mlp(), config=FOUR))) > 1


def test_rows_that_are_the_same_in_every_microbatch_are_joined_and_summed():
    def step(x, w1, w2):
        same = tf.broadcast_to(w1[:, 0], x.shape)
        products = same @ w1
        return same, products, tf.reduce_sum(products), errors(x + same, w1, w2)

    assert len(loops(compare(step, *mlp(), config=FOUR))) == 1


def test_effects_happen_once_and_in_order():
    def step(x, w1, w2, count):
        count.assign_add(1.0)
        total = tf.reduce_mean(errors(x * count / 4, w1, w2))
        w2.assign(w2 / total)
        count.assign_add(total)
        return errors(x, w1, w2)

    compare(step, *mlp(), T((), variable=True), config=FOUR)


def test_the_batch_is_found_among_weights_that_are_arguments():
    def step(w1, w2, x):
        with tf.GradientTape() as tape:
            tape.watch([w1, w2])
            hidden = x + tf.tanh(x @ w1)
            loss = tf.reduce_mean(tf.tanh(hidden + tf.tanh(hidden @ w2)))
        return tape.gradient(loss, [w1, w2])

    assert len(loops(compare(step, T((8, 8)), T((8, 8)), T((16, 8), "x-"), config=FOUR))) == 1


def test_layouts_that_a_search_chose_are_split_too():
    mesh, step = dr.Mesh({"x": 4}), grad(lambda *args: errors(*args) / 8)
    arrays = [each.array() for each in mlp(64)]
    layouts = dr.auto_layouts(step, *arrays, mesh=mesh, config=FOUR)
    placed = list(map(dr.shard, arrays, layouts))
    assert dr.function(step, config=FOUR).lower(*placed).microbatches.count == 4
    for pair in zip(dr.function(step, config=FOUR)(*placed), step(*map(tf.constant, arrays))):
        assert_holds(*pair)


def test_a_step_without_a_batch_is_refused():
    with pytest.raises(dr.UnsupportedError, match="no batch was found"):
        compare(lambda w, scale: w @ w * scale, T((4, 4), variable=True), T(()), config=FOUR)
