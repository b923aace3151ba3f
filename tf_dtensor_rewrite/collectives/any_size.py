"""Sends bytes between processes when only the run knows how many there are.

An instance of a collective keeps the shape of its first run. So a message is padded to the next of
some fixed capacities, each of which has an instance of its own. What exceeds the largest message
goes in further trips of a loop.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.collectives import carriers, messages
from tf_dtensor_rewrite.collectives.groups import Instances, members
from tf_dtensor_rewrite.graph import Builder, Graph, Value

_STEPS = 8
"""The capacities from one power of two to the next. Padding then adds an eighth at most."""

_CAPACITIES = np.unique(
    np.outer(1 << np.arange(3, messages.MAX_BYTES.bit_length()), _STEPS + np.arange(_STEPS))
)
_CAPACITIES = _CAPACITIES[_CAPACITIES <= messages.MAX_BYTES].astype(np.int64)

Trip = Callable[[Builder, Value, Value, Value], Value]
"""`trip(b, message, size, received)` moves one message, and returns all that has been received."""


def in_messages(b: Builder, data: Value, count: Value, nothing: Value, trip: Trip) -> Value:
    """A loop over the messages for `count` bytes. Returns what was received.

    Args:
        data: The bytes to send, or none if this device only receives.
        count: An int64 of shape [1], as the size of each message is too.
        nothing: What has been received before the first message.
    """
    inputs = [b.const([0], tf.int64), count, data, nothing]

    def state() -> list[Value]:
        sizes = [Value(tf.int64, (1,)), Value(tf.int64, (1,))]
        return [*sizes, Value(tf.uint8, (None,)), Value(tf.uint8, (None,) * nothing.rank)]

    cond, body = Graph(state(), name="bytes_remain"), Graph(state(), name="carry_bytes")
    inner = Builder(cond.nodes).on(b.device)
    cond.results = [inner.Reshape(inner.Less(*cond.params[:2]), [])]
    inner, (done, total, own, received) = Builder(body.nodes).on(b.device), body.params
    size = inner.Minimum(inner.Sub(total, done), messages.MAX_BYTES)
    message = own if data.shape == (0,) else inner.Slice(own, done, size)
    body.results = [inner.AddV2(done, size), total, own, trip(inner, message, size, received)]
    return b.add("While", inputs, tf_private.RUN_ACROSS_DEVICES, state(), (cond, body)).outputs[3]


def operands(
    b: Builder, data: Value, size: Value, instances: Instances, devices: tuple[str, ...]
) -> list[Value | int]:
    """Those of a collective: the data as int64, padded to a capacity for `size`, and the keys."""
    bucket = b.Sum(b.cast(b.Less(_CAPACITIES, size), tf.int32), [0])
    missing = b.Sub(b.GatherV2(_CAPACITIES, bucket, 0), b.Shape(data, out_type=tf.int64))
    padded = b.concat([data, b.Fill(missing, b.const(0, tf.uint8))], 0)
    group_size, group_key, first_key = instances.take(members(devices), len(_CAPACITIES))
    words = b.Bitcast(b.Reshape(padded, [-1, 8]), type=tf.int64)
    return [words, group_size, group_key, b.AddV2(bucket, first_key)]


def from_bytes(b: Builder, data: Value, shape: Value, dtype: tf.DType) -> Value:
    """The tensor of this shape that has these bytes."""
    data = b.Reshape(data, [-1, dtype.size] if dtype.size > 1 else [-1])
    return b.Reshape(carriers.from_bytes(b, data, dtype), shape)  # type: ignore[no-any-return]


def gather(b: Builder, value: Value, instances: Instances, devices: tuple[str, ...]) -> Value:
    """The values of all devices, which have one shape, stacked in the order of their ranks."""
    count, own = len(devices), b.Reshape(carriers.to_bytes(b, value), [-1])

    def trip(b: Builder, message: Value, size: Value, received: Value) -> Value:
        words = b.CollectiveGatherV2(*operands(b, message, size, instances, devices), [])
        rows = b.Reshape(carriers.to_bytes(b, words), [count, -1])
        sizes = b.concat([b.const([count], tf.int64), size], 0)
        return b.concat([received, b.Slice(rows, b.const([0, 0], tf.int64), sizes)], 1)

    nothing = b.const(np.zeros([count, 0]), tf.uint8)
    data = in_messages(b, own, b.Shape(own, out_type=tf.int64), nothing, trip)
    shape = b.concat([b.const([count], tf.int64), b.Shape(value, out_type=tf.int64)], 0)
    stacked = from_bytes(b, data, shape, value.dtype)
    stacked.shape = (count, *value.sizes)
    return stacked
