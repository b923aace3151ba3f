"""Models whose layers lie on several meshes, and their comparison with plain TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, assert_holds

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")


def meshes(count, size=2):
    names = dr.Mesh({"x": count * size}).devices
    parts = [names[start : start + size] for start in range(0, len(names), size)]
    return [dr.Mesh({"x": size}, part, name=f"stage {i}") for i, part in enumerate(parts)]


def rows(mesh, rank=2):
    return dr.Layout(["x", *[None] * (rank - 1)], mesh)


def chain(path):
    """A layer on each mesh of the path, and the mean square of the last one's result."""

    def loss(x, *weights):
        for mesh, weight in zip(path, weights, strict=True):
            x = tf.tanh(dr.copy_to_mesh(x, rows(mesh)) @ weight)
        return tf.reduce_mean(tf.square(x))

    return loss


def training(loss_of, weights):
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x, *weights)
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.5 * tf.convert_to_tensor(gradient))
        return loss

    return step


def check_training(loss_of, path, config, batch=16, specs=(None, None), assert_holds=assert_holds):
    """Trains a square weight on each mesh of the path for two steps. Returns the plan."""
    rng = np.random.default_rng(0)
    values = rng.normal(0, 0.5, (len(path), 6, 6)).astype("float32")
    plain = list(map(tf.Variable, values))
    placed = [dr.Variable(value, dr.Layout(specs, mesh)) for value, mesh in zip(values, path)]
    sharded = dr.function(tf.function(training(loss_of, placed), autograph=False), config=config)
    unsharded = tf.function(training(loss_of, plain), autograph=False)
    for x in rng.normal(size=(2, batch, 6)).astype("float32"):
        assert_holds(sharded(dr.shard(x, rows(path[0]))), unsharded(x))
    for got, want in zip(placed, plain):
        assert_holds(got, want)
    return sharded.lower(dr.shard(x, rows(path[0])))


def check_failure(path, failing, config, assert_holds=assert_holds):
    """One micro-batch has a bad index on one stage. No weight changes, and the next call works."""
    w = T((6, 6)).array() / 4
    weights = [dr.Variable(w, dr.Layout(["x", None], mesh)) for mesh in path]

    def loss(ids, *weights):
        total = tf.ones([16, 6])
        for stage, (mesh, weight) in enumerate(zip(path, weights)):
            own = dr.copy_to_mesh(ids if stage == failing else ids % 6, rows(mesh, 1))
            total = dr.copy_to_mesh(total, rows(mesh)) @ weight + tf.gather(weight, own)
        return tf.reduce_mean(tf.tanh(total))

    step, ids = dr.function(training(loss, weights), config=config), np.arange(16) % 6
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(dr.shard(ids + 9 * (np.arange(16) == 10), rows(path[0], 1)))
    for weight in weights:
        assert_holds(weight, w, 0)
    assert_holds(step(dr.shard(ids, rows(path[0], 1))), tf.function(loss)(ids, *[w] * len(path)))


def plan(path, config, batch=64, width=256):
    """The plan for training a chain, of which nothing is allocated on abstract meshes."""
    weights = [dr.Variable(tf.zeros([width, width]), dr.Layout([None, None], m)) for m in path]
    step = dr.function(tf.function(training(chain(path), weights), autograph=False), config=config)
    return step.lower(dr.TensorSpec([batch, width], tf.float32, rows(path[0])))
