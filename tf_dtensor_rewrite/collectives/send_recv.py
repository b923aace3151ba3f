"""Moves values within one process through explicit Send and Recv nodes."""

import itertools
from typing import NamedTuple

from tf_dtensor_rewrite.graph import Builder, Node, Value


class Channel(NamedTuple):
    """The way by which one value gets from a Send to a Recv, in each step and each iteration."""

    sender: str
    receiver: str
    name: str

    def send(self, b: Builder, value: Value) -> Node:
        return b.on(self.sender).add("Send", [value], self._attrs | {"T": value.dtype}, [])

    def receive(self, b: Builder, result: Value, after: Node) -> None:
        """Adds the Recv that makes `result`. In a loop or a branch, `after` says when it runs."""
        attrs = self._attrs | {"tensor_type": result.dtype}
        b.on(self.receiver).add("Recv", [], attrs, [result]).controls = (after,)

    @property
    def _attrs(self) -> dict[str, str | int]:
        return {
            "tensor_name": self.name,
            "send_device": self.sender,
            "send_device_incarnation": 0,
            "recv_device": self.receiver,
        }


class SendRecv:
    """Names the channels of one program, in the order in which they are made."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def new_channel(self, sender: str, receiver: str) -> Channel:
        return Channel(sender, receiver, f"transfer_{next(self._numbers)}")

    def transfer(self, b: Builder, value: Value, sender: str, receiver: str) -> Value:
        """The value on another device."""
        channel, received = self.new_channel(sender, receiver), value.like()
        channel.receive(b, received, after=channel.send(b, value))
        return received
