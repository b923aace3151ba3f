"""Moves values between the devices of one process through explicit Send and Recv nodes."""

import itertools

from tf_dtensor_rewrite.graph import Builder, Value


class SendRecv:
    """Makes the transfers of one program, each under a name of its own."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def transfer(self, b: Builder, value: Value, sender: str, receiver: str) -> Value:
        attrs = {
            "tensor_name": f"transfer_{next(self._numbers)}",
            "send_device": sender,
            "send_device_incarnation": 0,
            "recv_device": receiver,
        }
        send = b.on(sender).add("Send", [value], attrs | {"T": value.dtype}, [])
        recv = b.on(receiver).add("Recv", [], attrs | {"tensor_type": value.dtype}, [value.like()])
        recv.controls = (send,)  # In a loop or a branch, this also tells the Recv when to run.
        return recv.output
