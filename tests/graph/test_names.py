"""The names that a partitioned function's ops have in a real trace of `tf.profiler`."""

import re

import pytest
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, grad, layout

MESH = dr.Mesh(XY)


@tf.function
def block(x, up, down):
    with tf.name_scope("mlp"):
        return tf.matmul(tf.tanh(tf.matmul(x, up, name="up"), name="act"), down, name="down")


def model(*args):
    with tf.name_scope("encoder"):
        return tf.sin(block(*args))


def profiled(call, folder):
    """The names of the ops that ran."""
    call()
    with tf.profiler.experimental.Profile(str(folder)):
        call()
    (file,) = folder.glob("plugins/profile/*/*.xplane.pb")
    planes = XSpace.FromString(file.read_bytes()).planes
    return {event.name.split(":")[0] for plane in planes for event in plane.event_metadata.values()}


def devices(names, path):
    """The devices that have an op with this path, or one that was built in its place."""
    pattern = re.compile(rf"{path}/(?:\w+/)?(CPU_\d)(?:_\d+)?")
    return {match[1] for name in names if (match := pattern.fullmatch(name))}


def test_ops_keep_their_names_and_collectives_name_their_cause(config, tmp_path):
    arguments = [
        T(*each).sharded(MESH) for each in [((8, 4), "x-"), ((4, 6), "-y"), ((6, 4), "y-")]
    ]
    step = dr.function(grad(model), config=config)
    names = profiled(lambda: step(*arguments), tmp_path)
    for op in ("up", "act", "down"):
        assert len(devices(names, f"encoder/mlp/{op}")) == 4
    assert devices(names, "encoder/mlp/down/all_reduce_over_y")
    assert devices(names, r"gradients/mlp/\w+/\w+/bucket/all_reduce_over_x")


def test_a_collective_by_hand_has_the_scope_of_its_call():
    def body(x):
        with tf.name_scope("halo"):
            return dr.collectives.all_gather(x, "x")

    gather = dr.function(dr.per_device(body, layout("x", MESH), layout("-", MESH)))
    names = [node.name for node in gather.lower(T((4,), "x").sharded(MESH)).graph_def.node]
    assert devices(names, "per_device/halo/all_gather/all_gather_over_x")


@pytest.mark.parametrize("axis", ["données", "a.b-c"])
def test_any_axis_gives_a_valid_name(axis):
    x = dr.shard(tf.ones([4]), dr.Layout([axis], dr.Mesh({axis: 2})))
    assert dr.function(tf.reduce_sum)(x).numpy() == 4
