"""The search decides on every op, and the layouts that it returns carry those decisions."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.search import models
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.runtime.arguments import Arguments
from tf_dtensor_rewrite.runtime.tracing import trace
from tf_dtensor_rewrite.search.roles import find_batch

HARDWARE = dr.Hardware()


@pytest.fixture(scope="module")
def searched():
    model = models.recommender(512, 4096, 32)
    return model, dr.auto_plan(model.step, *model.specs, mesh=dr.Mesh({"x": 8}))


def plain(layouts):
    return tf.nest.map_structure(lambda k: dr.Layout(k.specs, k.mesh), layouts)


def test_a_function_follows_the_decisions_that_come_with_its_layouts(searched):
    model, plan = searched
    assert plan.arguments == plain(plan.arguments)
    assert HARDWARE.seconds(model.lower(plain(plan.arguments))) != plan.seconds
    assert HARDWARE.seconds(model.lower(plan.arguments)) == plan.seconds


def test_the_portable_plan_needs_only_its_layouts(searched):
    model, plan = searched
    portable = plan.portable
    assert portable.solver_seconds is None and portable.seconds > plan.seconds
    assert HARDWARE.seconds(model.lower(plain(portable.arguments))) == portable.seconds
    assert plan.to_flags() == portable.to_flags()


def test_state_that_is_passed_back_in_reuses_the_program(searched):
    model, plan = searched
    passes = []
    step = dr.function(model.step, config=dr.Config(after_pass=lambda name, _: passes.append(name)))
    state, *batch = tf.nest.map_structure(dr.shard, model.values(), plan.arguments)
    want, *whole = model.values()
    for _ in range(3):
        state, want = (
            step(state, *batch)[0],
            model.step(tf.nest.map_structure(tf.constant, want), *whole)[0],
        )
    assert passes.count("expand") == 1
    for mine, theirs in zip(tf.nest.flatten(state), tf.nest.flatten(want), strict=True):
        np.testing.assert_allclose(mine.numpy(), theirs, rtol=1e-4, atol=1e-6)


def test_a_shorter_batch_and_another_function_give_the_unsharded_answer(searched):
    model, plan = searched
    state, *batch = model.values()
    values = (state, *(part[:37] for part in batch))
    sharded = tf.nest.map_structure(dr.shard, values, plan.arguments)
    for fn in (lambda *args: model.step(*args)[1], lambda state, *x: model.loss(state[0], *x)):
        np.testing.assert_allclose(dr.function(fn)(*sharded), tf.function(fn)(*values), rtol=1e-4)


def test_a_keras_step_is_the_program_that_was_searched_for():
    ids = keras.Input((), dtype="int32")
    hidden = keras.layers.Dense(128, "tanh")(keras.layers.Embedding(4096, 64)(ids))
    model = keras.Model(ids, keras.layers.Dense(1)(hidden))
    model.compile("adam", "mse")
    dr.keras.distribute(model, dr.Mesh({"x": 8}), "auto")
    program = dr.keras.lower(model, tf.TensorSpec([512], tf.int32), tf.TensorSpec([512, 1]))
    plan = dr.keras.plan(model)
    assert plan.solver_seconds is not None
    assert HARDWARE.seconds(program) == pytest.approx(plan.seconds, rel=1e-6)


def test_the_solvers_estimate_is_the_cost_of_its_program():
    model = models.transformer(4, 256, 512, layers=2, vocabulary=8192)
    plan = dr.auto_plan(model.step, *model.specs, mesh=dr.Mesh.abstract({"x": 2, "y": 2}))
    assert plan.solver_seconds == pytest.approx(plan.seconds, rel=0.02)


@pytest.mark.parametrize("batch", [4, 64])
def test_the_batch_of_an_inference_function_is_not_its_tallest_weight(batch):
    def logits(table, kernel, ids):
        return tf.matmul(tf.tanh(tf.gather(table, ids) @ kernel), table, transpose_b=True)

    specs = tf.TensorSpec([5000, 64]), tf.TensorSpec([64, 64]), tf.TensorSpec([batch, 8], tf.int32)
    graph = pipeline.simplify(trace(logits, Arguments(specs, {})).graph)
    assert find_batch(graph, [0, 1, 2]) == [2]
