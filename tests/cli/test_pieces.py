"""Converted models in processes that differ from the one that converted them."""

import numpy as np
import pytest
import tensorflow as tf

from tests.cli.models import normal, signature


class Branching(tf.Module):
    def __init__(self):
        self.a, self.b = (tf.Variable(normal(8, 8) * n, name=v) for n, v in enumerate("ab", 1))

    def __call__(self, x):
        def twice(y):
            return tf.cond(y[0, 0] > 0, lambda: tf.tanh(y @ self.a), lambda: tf.sin(y @ self.b))

        y = tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, twice(y)), (0, x))[1]
        return {"y": twice(y) @ self.b, "z": twice(-y)}


@pytest.mark.parametrize("ring_order", ["", "2,0,3,1"])
def test_branches_and_gathers_are_right_however_devices_are_ranked(tmp_path, convert, ring_order):
    model, x = Branching(), normal(8, 8)
    serve = tf.function(model.__call__, input_signature=[tf.TensorSpec([8, 8], name="x")])
    tf.saved_model.save(model, tmp_path / "in", serve)
    flags = ("--mesh=m=4", "--layout=a=,m", "--layout=b=,m", "--collectives=raw_ops")
    path = convert(tmp_path / "in", *flags)
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 4})
    config.gpu_options.experimental.collective_ring_order = ring_order
    for given in (x, -x):
        want, loaded = serve(given), signature(path)(x=given)
        with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
            meta = tf.compat.v1.saved_model.load(session, ["serve"], str(path))
            ports = meta.signature_def["serving_default"]
            fetches = {key: info.name for key, info in ports.outputs.items()}
            served = session.run(fetches, {ports.inputs["x"].name: np.asarray(given)})
        for key in want:
            np.testing.assert_allclose(loaded[key], want[key], 1e-3, 1e-3)
            np.testing.assert_allclose(served[key], want[key], 1e-3, 1e-3)
