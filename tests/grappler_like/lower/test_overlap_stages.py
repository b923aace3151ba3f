"""Pipelines give the unsharded answer, under every schedule."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, assert_holds
from tests.stages import SCHEDULES, chain, check_failure, check_training, meshes, plan, rows
from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.cost.pipelines.tasks import is_pipeline

pytestmark = pytest.mark.timeout(120)

FOUR = dr.Config(microbatches=4)


def pipelines(program):
    return sum(map(is_pipeline, program.graph.nodes))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_three_stages_with_an_uneven_last_microbatch(schedule, config):
    path, config = meshes(3), dataclasses.replace(config, microbatches=5, schedule=schedule)
    assert pipelines(check_training(chain(path), path, config, batch=18)) == 1


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_model_may_pass_through_the_stages_twice(schedule):
    path, config = meshes(2) * 2, dr.Config(microbatches=5, schedule=schedule)
    assert pipelines(check_training(chain(path), path, config, batch=20)) == 1


@pytest.mark.parametrize("specs", [("x", None), (None, "x")])
def test_weights_may_be_sharded_within_a_stage(specs, config):
    path, config = meshes(2), dataclasses.replace(config, microbatches=3)
    assert pipelines(check_training(chain(path), path, config, batch=48, specs=specs)) == 1


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_skip_connection_a_tied_weight_dropout_and_a_masked_mean(schedule):
    _, second, third = path = meshes(3)

    def loss(x, w1, w2, w3):
        early = tf.tanh(x @ w1)
        hidden = tf.tanh(dr.copy_to_mesh(early, rows(second)) @ w2)
        hidden = tf.nn.experimental.stateless_dropout(hidden, 0.25, [3, 4])
        hidden = dr.copy_to_mesh(hidden, rows(third)) @ w3 + dr.copy_to_mesh(early, rows(third))
        y = hidden @ dr.copy_to_mesh(w1, dr.Layout([None, None], third))
        mask = tf.cast(dr.copy_to_mesh(x, rows(third)) > 0, tf.float32)
        return tf.reduce_sum(tf.square(tf.tanh(y)) * mask) / tf.reduce_sum(mask)

    config = dr.Config(microbatches=4, schedule=schedule)
    assert pipelines(check_training(loss, path, config)) == 1


def test_batch_normalisation_stalls_and_gives_the_same_answer():
    _, second = path = meshes(2)

    def loss(x, w1, w2):
        hidden = dr.copy_to_mesh(x @ w1, rows(second))
        hidden = tf.nn.batch_normalization(hidden, *tf.nn.moments(hidden, [0]), None, None, 1e-3)
        return tf.reduce_mean(tf.tanh(hidden @ w2))

    assert "Mean" in [stall.op for stall in check_training(loss, path, FOUR).microbatches.stalls]


def test_stages_may_share_devices(config):
    path = [dr.Mesh({"x": 2}, ["CPU:0", "CPU:1"]), dr.Mesh({"x": 2}, ["CPU:1", "CPU:2"])]
    check_training(chain(path), path, dataclasses.replace(config, microbatches=4))


def test_a_forward_pass_alone_is_a_pipeline(config):
    first, second = meshes(2)
    x, w = T((14, 6)).array(), T((6, 6)).array()
    weights = [dr.Variable(w, dr.Layout([None, None], mesh)) for mesh in (first, second)]

    @dr.function(config=dataclasses.replace(config, microbatches=4))
    def predict(x):
        return dr.copy_to_mesh(tf.tanh(x @ weights[0]), rows(second)) @ weights[1]

    assert_holds(predict(dr.shard(x, rows(first))), np.tanh(x @ w) @ w)
    assert pipelines(predict.lower(dr.shard(x, rows(first)))) == 1


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_in_one_stage_ends_the_call_and_changes_nothing(failing, config):
    check_failure(meshes(2), failing, dataclasses.replace(config, microbatches=4))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_graph_does_not_grow_with_the_number_of_microbatches(schedule):
    def size(count):
        graph = plan(meshes(3), dr.Config(microbatches=count, schedule=schedule)).graph_def
        return len(graph.node) + sum(len(function.node_def) for function in graph.library.function)

    assert size(32) == size(4)


def test_a_stage_with_a_single_thread_waits_for_its_transfers(monkeypatch, config):
    monkeypatch.setattr(tf_private, "pool_size", lambda: 1)
    path = meshes(3)
    check_training(chain(path), path, dataclasses.replace(config, microbatches=4))


def test_a_memory_limit_recomputes_within_the_stages():
    path = [mesh for mesh in meshes(2) for _ in range(8)]
    config = dr.Config(microbatches=4, schedule="1f1b")
    free = check_training(chain(path), path, config, batch=4096)
    limit = 0.85 * free.peak_bytes_per_device
    program = check_training(
        chain(path), path, dataclasses.replace(config, memory_limit=limit), 4096
    )
    assert program.recomputed
    assert program.peak_bytes_per_device <= limit
