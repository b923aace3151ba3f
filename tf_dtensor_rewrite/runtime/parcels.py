"""Hands a program what it has captured as one parcel a device, packed once for all calls.

    f(x, v0, v1, v2)      ->      f(x, parcel), which begins: v0, v1, v2 = OptionalGetValue(parcel)

TensorFlow inspects every argument in every call, and a variable's handle at twice the cost of a
small op.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Value, tf_private


class Item(NamedTuple):
    """A tensor, its device, and the parameter that it feeds in every call."""

    tensor: tf.Tensor
    device: str
    param: Value


def pack(graph: Graph, items: Iterable[Item]) -> list[tf.Tensor]:
    """Takes the items' parameters off the graph, and returns what feeds the new last ones."""
    by_device = collections.defaultdict(list)
    for item in items:
        by_device[item.device].append(item)
    b, parcels = Builder(), []
    for device, own in by_device.items():
        params, tensors = [item.param for item in own], [item.tensor for item in own]
        dtypes = tuple(param.dtype for param in params)
        graph.params.append(Value(tf.variant, None))
        attrs = {"output_types": dtypes, "output_shapes": (tf.TensorShape(None),) * len(params)}
        b.on(device).add("OptionalGetValue", graph.params[-1:], attrs, params)
        with tf.device(device):
            types = ("Toutput_types", [dtype.as_datatype_enum for dtype in dtypes])
            parcels += tf_private.run_op("OptionalFromValue", tensors, types, 1)
    graph.params = [param for param in graph.params if param.node is None]
    graph.nodes[:0] = b.nodes
    return parcels
