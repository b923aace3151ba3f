"""Small models to convert, and ways to look at what they become."""

import subprocess
import sys

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from tf_dtensor_rewrite import tf_private

MEGATRON = ("--mesh=model=4", "--layout=.*up/kernel=,model", "--layout=.*down/kernel=model,")


def normal(*shape, dtype=tf.float32):
    return tf.cast(np.random.default_rng(shape).normal(size=shape), dtype)


class Mlp(tf.Module):
    """The hidden size of 10 does not divide by four devices."""

    def __init__(self, dtype=tf.float32):
        self.up = tf.Variable(normal(6, 10, dtype=dtype), name="up/kernel")
        self.down = tf.Variable(normal(10, 3, dtype=dtype), name="down/kernel")
        self.bias = tf.Variable(normal(3, dtype=dtype), name="down/bias")
        self.__call__ = tf.function(self.forward, [tf.TensorSpec([None, 6], dtype, "x")])

    def forward(self, x):
        hidden = tf.sigmoid(x @ self.up)
        return {"y": hidden @ self.down + self.bias - 1, "hidden": hidden}


def save(model, path, **signatures):
    tf.saved_model.save(model, str(path), signatures or {"serving_default": model.__call__})
    return path


def signature(path, name="serving_default"):
    return tf.saved_model.load(str(path)).signatures[name]


def meta_graph(path):
    return tf_private.SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0]


def serve_in_session(path, name, config_file=None, /, **inputs):
    """Runs a signature through the graph and the saver, as TensorFlow Serving does.

    The session has the config in that file, or else the model's own, or else the default.
    """
    file, config = config_file or path / "mesh_session_config.pbtxt", tf.compat.v1.ConfigProto()
    if file.exists():
        text_format.Parse(file.read_text(), config)
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        meta = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def[name]
        feeds = {meta.inputs[key].name: value for key, value in inputs.items()}
        return session.run({key: info.name for key, info in meta.outputs.items()}, feeds)


def assert_same(got, want, tol=1e-5):
    tf.nest.assert_same_structure(got, want)
    for mine, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(want)):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(np.float64(mine), np.float64(theirs), tol, tol)


def pieces(function):
    """The device number and the shape of each piece that a signature finds in its stores."""
    stores = {tensor.device[-5:] for tensor in function.captured_inputs}
    found = []
    for body in function.graph.as_graph_def().library.function:
        for node in body.node_def:
            if node.op == "VarHandleOp":
                shapes = [node.attr["shape"].shape]
            elif node.op == "OptionalGetValue":
                shapes = [s for s in node.attr["output_shapes"].list.shape if not s.unknown_rank]
            else:
                continue
            assert node.device[-5:] in stores
            found += [(int(node.device[-1]), tuple(tf.TensorShape(shape))) for shape in shapes]
    return sorted(found)


def op_types(graph_def):
    bodies = (graph_def.node, *(function.node_def for function in graph_def.library.function))
    return [node.op for nodes in bodies for node in nodes]


_CLEAN = """
import sys
sys.modules["tf_dtensor_rewrite"] = None
import numpy as np, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * {})
"""


def in_clean_process(code, *args, devices):
    """Runs code where this package cannot be imported."""
    command = [sys.executable, "-c", _CLEAN.format(devices) + code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr[-3000:]
