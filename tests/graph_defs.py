"""Makes GraphDefs, by tracing or op by op, and runs them in a stock TensorFlow session."""

import collections

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import attrs


def traced(fn, *args):
    """The GraphDef of a function, without shapes, and the names of its outputs."""
    graph = tf.function(fn, autograph=False).get_concrete_function(*args).graph
    return graph.as_graph_def(), [tensor.name for tensor in graph.outputs]


class Handwritten:
    """A GraphDef in the making. Layouts and meshes in attributes are written as their strings."""

    def __init__(self):
        self.graph_def = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})

    def op(self, name, op, *inputs, device="", **attributes):
        encoded = {key: attrs.encode(value) for key, value in attributes.items()}
        self.graph_def.node.add(name=name, op=op, input=inputs, device=device, attr=encoded)
        return name

    def float_op(self, name, op, *inputs, **attributes):
        return self.op(name, op, *inputs, T=tf.float32, **attributes)

    def placeholder(self, name, shape, dtype=tf.float32, **attributes):
        return self.op(name, "Placeholder", dtype=dtype, shape=tf.TensorShape(shape), **attributes)

    def const(self, name, value, **attributes):
        self.op(name, "Const", dtype=tf.as_dtype(np.asarray(value).dtype), **attributes)
        self.graph_def.node[-1].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
        return name


def shapes(*sizes):
    """The value of an attribute such as `_output_shapes`."""
    return tuple(map(tf.TensorShape, sizes))


def run(graph_def, outputs, *, first=(), **feeds):
    """Fetches the outputs, after running the ops named `first`."""
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 16}, operation_timeout_in_ms=60_000)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        session.run(list(first))
        names = [name if ":" in name else f"{name}:0" for name in outputs]
        return session.run(names, {f"{name}:0": value for name, value in feeds.items()})


def all_nodes(graph_def):
    return [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]


def of_type(graph_def, op):
    return [node for node in all_nodes(graph_def) if node.op == op]


def op_counts(graph_def):
    return collections.Counter(node.op for node in all_nodes(graph_def))


def named(graph_def, name):
    return next(node for node in graph_def.node if node.name == name)


def text(node, attr):
    """A string attribute, or the first of a list of them."""
    return (node.attr[attr].s or node.attr[attr].list.s[0]).decode()
