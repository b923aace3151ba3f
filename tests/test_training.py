"""The example's transformer, trained in each of the usual ways."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from examples import char_transformer as example
from tests.oracle import assert_holds, kinds

SIZE = {"length": 8, "width": 16, "heads": 4, "layers": 1}
FSDP = {name: ["data", None] for name in [*example.MEGATRON, "embed", "position", "unembed"]}
WAYS = {
    "data": ({"data": 4}, {}),
    "tensor": ({"data": 1, "model": 4}, example.MEGATRON),
    "both": ({"data": 2, "model": 2}, example.MEGATRON),
    "fsdp": ({"data": 4}, FSDP),
}


def twenty_batches():
    return itertools.islice(example.batches(8, SIZE["length"]), 20)


@functools.cache
def unsharded():
    model = example.Transformer(example.plain_variable, **SIZE)
    step = tf.function(model.train_step, autograph=False)
    return model, [float(step(*batch)) for batch in twenty_batches()]


def sharded(way, config=None):
    axes, specs = WAYS[way]
    mesh = dr.Mesh(axes)
    model = example.Transformer(example.sharded_variable(mesh, specs), **SIZE)
    return model, dr.function(tf.function(model.train_step, autograph=False), config=config), mesh


@pytest.mark.parametrize("way", WAYS)
def test_twenty_adam_steps_match_the_unsharded_run(way, config):
    model, step, mesh = sharded(way, config)
    rows = dr.Layout(["data", None], mesh)
    placed = [[dr.shard(part, rows) for part in batch] for batch in twenty_batches()]
    reference, losses = unsharded()
    np.testing.assert_allclose([float(step(*batch)) for batch in placed], losses, rtol=1e-4)
    for name, weight in model.weights.items():
        assert_holds(weight, reference.weights[name], tol=1e-3)
    assert not step.lower(*placed[0]).fallbacks


def test_a_megatron_layer_has_two_all_reduces_and_no_gather():
    model, _, mesh = sharded("both")
    x = dr.TensorSpec([8, 8, 16], tf.float32, dr.Layout(["data", None, None], mesh))
    program = dr.function(model.layer).lower(x, 0)
    assert kinds(program) == ["all_reduce", "all_reduce"]
    assert {collective.axes for collective in program.collectives} == {("model",)}
    assert program.bytes_per_device == 2 * 4 * 8 * 16 * 4
    assert all("char_transformer.py:" in c.source for c in program.collectives)


def test_each_device_holds_only_its_blocks_of_the_weights_and_moments():
    model, step, mesh = sharded("tensor")
    step(*(dr.shard(part, dr.Layout([None, None], mesh)) for part in next(twenty_batches())))
    for state in (model.weights, model.means, model.squares):
        shards = state["0/up"].shards
        assert [tuple(shard.shape) for shard in shards] == [(16, 16)] * 4
        assert [shard.device for shard in shards] == list(mesh.devices)
