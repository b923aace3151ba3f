"""`per_device` on the simulated TPU, against plain TensorFlow."""

import re

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import layout
from tests.per_device import CASES

pytestmark = pytest.mark.tpu


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(tpu, mesh, name):
    CASES[name].check(mesh)
    assert len(tpu.modules) == 1


def test_a_ring_is_the_permutation_of_xla(tpu, mesh):
    CASES["ring"].check(mesh)
    used = re.findall(r"hlo\.(collective_permute|all_\w+)", tpu.modules[0])
    assert used == ["collective_permute"] * 2  # One is the gradient's.


def test_each_core_draws_its_own_numbers(tpu, mesh):
    draw = dr.per_device(lambda: tf.random.uniform([4]), (), layout("(xy)", mesh))
    assert len(set(draw().numpy())) == 32


def test_each_core_checks_its_own_block(tpu, mesh):
    def body(x):
        tf.debugging.assert_less(x, 15.0, "too large")
        return dr.collectives.all_reduce(x, ("x", "y"))

    checked = dr.per_device(body, layout("(xy)", mesh), layout("-", mesh))
    assert checked(tf.ones([16])).numpy().tolist() == [8, 8]
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        checked(tf.range(16.0))
