"""Keeps the operands and results of a loop or a branch on their own devices.

One If or While spans all the devices. TensorFlow turns it into Switch and Merge nodes, and places
those by two rules, either of which could send every block through the first device and back:

1. The nodes for an operand go where its producer is. But a constant, a parameter of a region or
   the result of another loop has no device of its own. So each operand first passes through an
   Identity on its device. The results of a function are placed by the same rule.
2. The Merge nodes for the results of a branch all go to one device. So the branches return no
   blocks. Whichever branch runs sends each block to its own device, where it is received after
   the If:

       y = If(p, then: return a, else: return b)
       ->  If(p, then: Send(a), else: Send(b)); y = Recv()

   A branch that lies on a single device needs none of that, and is simply placed there.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.send_recv import SendRecv
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ir import BRANCHES

_NEVER_MOVED = (tf.resource, tf.string)
"""A variable stays where it was made, and a GPU's strings are on its host."""


def lacks_device(value: Value) -> bool:
    """Whether the value is a constant, which all devices share, or a result of control flow."""
    return value.const is not None or bool(value.node and value.node.regions)


def pin(b: Builder, value: Value, device: str) -> Value:
    """The same value, made by a node on the device, if one is given."""
    if not device or value.dtype in _NEVER_MOVED:
        return value
    return b.on(device).add("Identity", [value], {"T": value.dtype}, [value.like()]).output


def place_results(b: Builder, node: Node, devices: Sequence[str], send_recv: SendRecv) -> None:
    """Has a loop or a branch make each of its outputs on the device that is given for it."""
    inner_nodes = (inner for region in node.regions for inner in region.nodes)
    used = {inner.device for inner in inner_nodes if inner.op != "Const"} | set(devices)
    if len(used) == 1:
        (node.device,) = used
    elif node.op in BRANCHES:
        _bypass_merges(b, node, devices, send_recv)


def _bypass_merges(b: Builder, branch: Node, devices: Sequence[str], send_recv: SendRecv) -> None:
    """Has Recv nodes make the outputs of an If or a Case, each on its device.

    The branch's own outputs for them are left unused, for `prune` to remove.
    """
    for index, (output, device) in enumerate(zip(branch.outputs, devices, strict=True)):
        if not device or output.dtype in _NEVER_MOVED:
            continue
        channel = send_recv.new_channel(device, device)
        for region in branch.regions:
            channel.send(Builder(region.nodes).at(branch), region.results[index])
        branch.outputs[index] = Value(output.dtype, output.shape, node=branch, index=index)
        channel.receive(b, output, after=branch)
