"""CPU:9 stands in for GPU:0, the device on which TensorFlow puts eager ops by default."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, layout
from tf_dtensor_rewrite.layouts.devices import own_host
from tf_dtensor_rewrite.runtime import blocks


@pytest.fixture
def op_devices(monkeypatch):
    """The devices on which values are cut, padded and joined."""
    devices = set()

    def watched(op):
        def run(*args):
            result = op(*args)
            devices.update(tensor.device for tensor in tf.nest.flatten(result))
            return result

        return run

    for name in ("split", "concat", "zeros"):
        monkeypatch.setattr(tf, name, watched(getattr(tf, name)))
    return devices


@pytest.mark.parametrize("make", [np.array, tf.constant])
def test_whole_values_are_cut_and_joined_on_the_host(op_devices, make):
    mesh, value = dr.Mesh(XY, [f"CPU:{i}" for i in range(9, 13)]), T((5, 3)).array()
    whole = make(value)
    with tf.device("CPU:9"):
        np.testing.assert_array_equal(dr.shard(whole, layout("xy", mesh)).numpy(), value)
    assert op_devices == {own_host()}


def test_each_gpu_has_its_own_copy_of_a_replicated_block(monkeypatch):
    monkeypatch.setattr(blocks, "is_gpu", lambda device: True)
    mesh = dr.Mesh(XY)
    sharded = dr.shard(np.arange(4.0), layout("x", mesh))
    assert tuple(block.device for block in sharded.blocks) == mesh.devices


def test_an_uneven_tensor_of_high_rank_is_read_back():
    value = T((3, 1, 2, 1, 1, 2, 1, 1, 3)).array()
    sharded = dr.shard(value, layout("x-------y", dr.Mesh(XY)))
    np.testing.assert_array_equal(sharded.numpy(), value)
