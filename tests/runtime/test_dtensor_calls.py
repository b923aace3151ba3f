"""Functions written for the installed DTensor, under dr.function."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.dtensor.python import gen_dtensor_ops
from tensorflow.experimental import dtensor

import tf_dtensor_rewrite as dr
from tests.oracle import assert_holds, grad, kinds

A = dtensor.create_mesh({"x": 2, "y": 2}, "a", devices=[f"CPU:{i}" for i in range(4)])
B = dtensor.create_mesh({"z": 3}, "b", devices=[f"CPU:{i}" for i in range(4, 7)])
ROWS, COLUMNS = dtensor.Layout(["x", "unsharded"], A), dtensor.Layout(["unsharded", "x"], A)
ON_B = dtensor.Layout(["unsharded", "z"], B)
X = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    "theirs", [ROWS, ON_B, dtensor.Layout(["y", "x"], A), dtensor.Layout([], A)]
)
def test_strings_round_trip_with_dtensor(theirs):
    ours = dr.Layout.from_string(theirs.to_string())
    assert ours == dr.Layout(theirs.sharding_specs, theirs.mesh)
    assert (ours.to_string(), ours.mesh.to_string()) == (
        theirs.to_string(),
        theirs.mesh.to_string(),
    )
    assert dtensor.Layout.from_string(ours.to_string()) == theirs
    assert dtensor.Mesh.from_string(ours.mesh.to_string()) == theirs.mesh


def test_blocks_lie_where_dtensor_puts_them():
    mesh = dtensor.create_mesh({"x": 2, "y": 2}, devices=["CPU:3", "CPU:1", "CPU:2", "CPU:0"])
    theirs = dtensor.Layout(["y", "x"], mesh)
    pieces = dtensor.unpack(dtensor.relayout(tf.constant(X), theirs))
    ours = dr.shard(X, theirs).shards
    assert {p.device: p.numpy().tolist() for p in pieces} == {
        s.device: s.numpy().tolist() for s in ours
    }


@pytest.mark.parametrize(
    ("move", "target"), [(dtensor.relayout, COLUMNS), (dtensor.copy_to_mesh, ON_B)]
)
def test_relayout_and_copy_to_mesh_work_with_their_gradients(move, target, config):
    def doubled(x):
        return 2 * move(x, target)

    x = dr.shard(X, ROWS)
    y = dr.function(tf.function(doubled), config=config)(x)
    (gradient,) = dr.function(grad(doubled), config=config)(x)
    assert (y.layout, gradient.layout) == (dr.Layout.convert(target), x.layout)
    assert_holds(y, 2 * X)
    assert_holds(gradient, 8 * X)


def test_relayout_like_takes_the_layout_of_another_value(config):
    align = dr.function(lambda x, like: dtensor.relayout_like(x, -like), config=config)
    x, like = dr.shard(X, ROWS), dr.shard(X, COLUMNS)
    assert align(x, like).layout == like.layout
    assert kinds(align.lower(x, like)) == ["all_to_all"]
    assert_holds(align(x, like), X)


def test_copy_to_mesh_nodes_work_with_their_gradients(config):
    def copied(x):
        there = gen_dtensor_ops.copy_to_mesh(input=x, mesh=B.to_string())
        return there, gen_dtensor_ops.copy_to_mesh_grad(input=-there, forward_input=x)

    there, back = dr.function(copied, config=config)(x := dr.shard(X, ROWS))
    assert (there.layout.mesh, back.layout) == (dr.Mesh.convert(B), x.layout)
    assert_holds(there, X)
    assert_holds(back, -X)
