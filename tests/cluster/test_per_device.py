"""`per_device` between two processes of two devices each. This file is also what they run."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cluster.checks import assert_holds
from tests.cluster.launch import launch
from tests.oracle import XY, layout
from tests.per_device import CASES, with_gradients


@pytest.mark.slow
def test_every_case_between_processes(tmp_path):
    for code, log in launch(["-m", "tests.cluster.test_per_device"], {"worker": 2}, tmp_path, 240):
        assert code == 0, log
        assert log.count("agrees") == 2 * len(CASES) + 2


def main():
    dr.configure_cpu_devices(2)
    dr.initialize()
    for mesh in (dr.Mesh(XY), dr.Mesh({"y": 2, "x": 2})):  # Each axis crosses processes once.
        for name, case in CASES.items():
            step = dr.function(with_gradients(case.on(mesh)))
            got = step(*(each.sharded(mesh) for each in case.inputs))
            want = with_gradients(case.plain_on(mesh))(*(each.plain() for each in case.inputs))
            for pair in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
                assert_holds(*pair)
            print(name, "agrees")

    def draw():
        return dr.collectives.all_gather(tf.random.uniform([4]), ("x", "y"))

    tf.random.set_seed(0)
    assert len(set(dr.per_device(draw, (), layout("-", mesh))().numpy())) == 16
    print("random numbers: agrees")

    def total(x):
        tf.debugging.assert_positive(x)
        return dr.collectives.all_reduce(x, ("y", "x"))

    checked = dr.per_device(total, layout("(yx)", mesh), layout("-", mesh))
    with pytest.raises(tf.errors.OpError, match="x > 0"):  # Only the last device fails.
        checked(tf.constant([1.0, 1.0, 1.0, -1.0]))
    assert_holds(checked(tf.ones([4])), [4.0])
    print("an error on one device: agrees")


if __name__ == "__main__":
    main()
