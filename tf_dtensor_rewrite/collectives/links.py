"""Moves a value from one process to another.

Send and Recv reach only as far as one process's function does. Between processes a transfer is a
collective of their two hosts: a broadcast, or for a shape that only the run knows, a gather.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives import carriers
from tf_dtensor_rewrite.collectives.groups import Instance, Instances, ranked
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.layouts.devices import is_local, own_host

# An instance keeps the shape of its first run, so bytes travel padded to one of these sizes.
_CAPACITIES = 1 << np.arange(4, 40, dtype=np.int64)


@dataclasses.dataclass
class Link:
    """The way from one host to another. Both ends build their halves by the same calls."""

    sender: str
    receiver: str
    instances: Instances
    broadcasts: list[tuple["Link", Instance, Value]]

    @property
    def is_sending(self) -> bool:
        return is_local(self.sender)

    @property
    def hosts(self) -> tuple[str, ...]:
        return ranked([self.sender, self.receiver])

    def carry(self, b: Builder, value: Value) -> Value:
        """Returns the value at either end. At the receiver's, only its type is read."""
        b.on(own_host())
        if value.shape is None or not carriers.has_carrier(value.dtype):
            return self._serialised(b, value)
        return self._static(b, value) if value.is_static else self._dynamic(b, value)

    def greet(self, instance: Instance, like: Value) -> None:
        """Runs a broadcast once. Its first run waits for the sender, and cannot be cancelled."""
        keys = instance._asdict()
        with tf.device(own_host()):
            if self.is_sending:
                tf.raw_ops.CollectiveBcastSendV2(input=tf.zeros(like.shape, like.dtype), **keys)
            else:
                tf.raw_ops.CollectiveBcastRecvV2(shape=like.shape, T=like.dtype, **keys)

    def _at_sender(self, b: Builder) -> Builder:
        """A builder whose nodes, at the receiver's end, only work out types."""
        return b if self.is_sending else Builder()

    def _static(self, b: Builder, value: Value) -> Value:
        if not value.size:
            return b.const(np.zeros(value.sizes), value.dtype)
        row = self._at_sender(b).reshape(value, [1, value.size])
        packed, instance = carriers.pack(self._at_sender(b), row), self.instances.take(self.hosts)
        self.broadcasts.append((self, instance, packed))
        keys, attrs = list(map(b.const, instance)), {"T": packed.dtype}
        if self.is_sending:
            b.add("CollectiveBcastSendV2", [packed, *keys], attrs, [packed.like()])
            return value
        inputs = [*keys, b.const(packed.shape)]
        received = b.add("CollectiveBcastRecvV2", inputs, attrs, [packed.like()]).output
        return b.reshape(carriers.unpack(b, received, row), value.sizes)

    def _dynamic(self, b: Builder, value: Value) -> Value:
        shape = self._static(b, self._at_sender(b).Shape(value, out_type=tf.int64))
        count = b.Mul(b.Prod(shape, [0], keep_dims=True), value.dtype.size)
        bucket = b.Sum(b.cast(b.Less(_CAPACITIES, count), tf.int32), [0])
        capacity = b.GatherV2(_CAPACITIES, bucket, 0)
        data = b.const([], tf.uint8)
        if self.is_sending:
            data = b.Reshape(carriers.to_bytes(b, value), [-1])
        missing = b.Sub(capacity, b.Shape(data, out_type=tf.int64))
        padded = b.concat([data, b.Fill(missing, b.const(0, tf.uint8))], 0)
        words = b.Bitcast(b.Reshape(padded, [1, -1, 4]), type=tf.float32)
        size, group, first = self.instances.take(self.hosts, len(_CAPACITIES))
        both = b.CollectiveGatherV2(words, size, group, b.AddV2(bucket, first), [])
        if self.is_sending:
            return value
        sent = b.GatherV2(both, self.hosts.index(self.sender), 0)
        data = b.Slice(b.Reshape(carriers.to_bytes(b, sent), [-1]), b.const([0], tf.int64), count)
        if value.dtype.size > 1:
            data = b.Reshape(data, [-1, value.dtype.size])
        return _typed(b.Reshape(carriers.from_bytes(b, data, value.dtype), shape), value)

    def _serialised(self, b: Builder, value: Value) -> Value:
        text = self._at_sender(b).SerializeTensor(value)
        data = self._dynamic(b, self._at_sender(b).DecodeRaw(text, out_type=tf.uint8))
        if self.is_sending:
            return value
        letters = b.const(np.array([bytes([byte]) for byte in range(256)], object), tf.string)
        text = b.ReduceJoin(b.GatherV2(letters, b.cast(data, tf.int32), 0), [0])
        return _typed(b.ParseTensor(text, out_type=value.dtype), value)


def _typed(value: Value, like: Value) -> Value:
    """The value, with the static shape that the journey hid."""
    value.shape = like.shape
    return value
