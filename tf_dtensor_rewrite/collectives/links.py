"""Moves a value from one process to another.

Send and Recv reach only as far as one process's function does, so a transfer between processes is
a collective of their two hosts. A value of known shape is broadcast. If only the run knows the
shape, that is broadcast first, and the bytes follow in a loop, one message at a time. A value of
unknown rank, or one of strings, is serialised into such bytes.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives import any_size, carriers, messages
from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.collectives.groups import Instance, Instances, members
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.layouts.devices import is_local, own_host


class Broadcast(NamedTuple):
    """This process's end of a broadcast between two hosts."""

    instance: Instance
    like: Value
    is_sending: bool

    def warm_up(self) -> None:
        """Runs it once. Its first run waits for the sender, and cannot be cancelled."""
        keys, shape, dtype = self.instance._asdict(), self.like.shape, self.like.dtype
        with tf.device(own_host()):
            if self.is_sending:
                tf.raw_ops.CollectiveBcastSendV2(input=tf.zeros(shape, dtype), **keys)
            else:
                tf.raw_ops.CollectiveBcastRecvV2(shape=shape, T=dtype, **keys)


@dataclasses.dataclass
class Link:
    """The way from one host to another. Both ends build their halves by the same calls.

    Attributes:
        broadcasts: Where to note each broadcast, for whoever warms them up.
    """

    sender: str
    receiver: str
    instances: Instances
    broadcasts: list[Broadcast]

    @property
    def is_sending(self) -> bool:
        return is_local(self.sender)

    @property
    def hosts(self) -> tuple[str, ...]:
        return members([self.sender, self.receiver])

    def carry(self, b: Builder, value: Value) -> Value:
        """Returns the value at either end. At the receiver's, only its type is read."""
        b.on(own_host())
        if value.shape is None or not carriers.has_carrier(value.dtype):
            return self._carry_serialised(b, value)
        return self._carry_static(b, value) if value.is_static else self._carry_dynamic(b, value)

    def _at_sender(self, b: Builder) -> Builder:
        """A builder whose nodes, at the receiver's end, only work out types."""
        return b if self.is_sending else Builder()

    def _carry_static(self, b: Builder, value: Value) -> Value:
        if not value.size:
            return b.const(np.zeros(value.sizes), value.dtype)
        sending = self._at_sender(b)
        row = sending.reshape(value, [1, value.size])
        packed = carriers.pack(sending, row)
        flat = sending.reshape(packed, [packed.size])
        chunks = messages.chunks(flat.size, flat.dtype)
        received = [self._broadcast(b, cut(sending, flat, {0: chunk})) for chunk in chunks]
        messages.send_in_turn(received)
        if self.is_sending:
            return value
        packed = b.reshape(b.concat(received, 0), packed.sizes)
        return b.reshape(carriers.unpack(b, packed, row), value.sizes)

    def _broadcast(self, b: Builder, message: Value) -> Value:
        instance = self.instances.take(self.hosts)
        self.broadcasts.append(Broadcast(instance, message.like(), self.is_sending))
        keys = list(map(b.const, instance))
        if self.is_sending:
            op, inputs = "CollectiveBcastSendV2", [message, *keys]
        else:
            op, inputs = "CollectiveBcastRecvV2", [*keys, b.const(message.shape)]
        return b.add(op, inputs, {"T": message.dtype}, [message.like()]).output

    def _carry_dynamic(self, b: Builder, value: Value) -> Value:
        shape = self._carry_static(b, self._at_sender(b).Shape(value, out_type=tf.int64))
        count = b.Mul(b.Prod(shape, [0], keep_dims=True), value.dtype.size)
        nothing = b.const([], tf.uint8)
        own = b.Reshape(carriers.to_bytes(b, value), [-1]) if self.is_sending else nothing
        data = any_size.in_messages(b, own, count, nothing, self._carry_message)
        if self.is_sending:
            return value
        return _with_shape(any_size.from_bytes(b, data, shape, value.dtype), value)

    def _carry_message(self, b: Builder, message: Value, size: Value, received: Value) -> Value:
        """The sender's `size` bytes arrive as the sum of those and of the receiver's zeros."""
        operands = any_size.operands(b, message, size, self.instances, self.hosts)
        summed = b.CollectiveReduceV2(*operands, [], merge_op="Add", final_op="Id")
        if self.is_sending:
            return received
        data = b.Reshape(carriers.to_bytes(b, summed), [-1])
        return b.concat([received, b.Slice(data, b.const([0], tf.int64), size)], 0)

    def _carry_serialised(self, b: Builder, value: Value) -> Value:
        text = self._at_sender(b).SerializeTensor(value)
        data = self._carry_dynamic(b, self._at_sender(b).DecodeRaw(text, out_type=tf.uint8))
        if self.is_sending:
            return value
        letters = b.const(np.array([bytes([byte]) for byte in range(256)], object), tf.string)
        text = b.ReduceJoin(b.GatherV2(letters, b.cast(data, tf.int32), 0), [0])
        return _with_shape(b.ParseTensor(text, out_type=value.dtype), value)


def _with_shape(value: Value, like: Value) -> Value:
    """The value, with the static shape that was lost on the way."""
    value.shape = like.shape
    return value
