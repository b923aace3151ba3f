"""Packs the handles and tensors that a program has captured into one argument for each device.

    f(x, v0, v1, v2)      ->      f(x, packed), which begins: v0, v1, v2 = OptionalGetValue(packed)

TensorFlow inspects every argument in every call, and a variable's handle costs it twice as much as
a small op. The captures are the same in all calls, so they are packed once.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import Builder, Graph, Value


class Captured(NamedTuple):
    """A tensor, its device, and the parameter that it feeds in every call."""

    tensor: tf.Tensor
    device: str
    param: Value


def pack(graph: Graph, captures: Iterable[Captured]) -> list[tf.Tensor]:
    """Replaces the captures' parameters by one new last parameter for each device.

    Returns:
        The tensors that feed the new parameters.
    """
    by_device = collections.defaultdict(list)
    for capture in captures:
        by_device[capture.device].append(capture)
    b, packed = Builder(), []
    for device, own in by_device.items():
        params, tensors = [each.param for each in own], [each.tensor for each in own]
        dtypes = tuple(param.dtype for param in params)
        graph.params.append(Value(tf.variant, None))
        attrs = {"output_types": dtypes, "output_shapes": (tf.TensorShape(None),) * len(params)}
        b.on(device).add("OptionalGetValue", graph.params[-1:], attrs, params)
        with tf.device(device):
            types = ("Toutput_types", [dtype.as_datatype_enum for dtype in dtypes])
            packed += tf_private.run_op("OptionalFromValue", tensors, types, 1)
    # The old parameters have become the outputs of the new nodes.
    graph.params = [param for param in graph.params if param.node is None]
    graph.nodes[:0] = b.nodes
    return packed
