"""Makes XLA keep the waits of the schedule, which are control edges.

    w = AllGather(v, ^h)      ->      v2, _ = XlaOptimizationBarrier(v, h); w = AllGather(v2)

XLA ignores a control edge to an op without effects. It would start every gather of a weight at
once, and merge the gathers that the schedule repeats in order to free the weight in between.
"""

import dataclasses

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import effect


def add_barriers(computation: Graph) -> Graph:
    return rewrite_nodes(computation, _hold_back)


def _hold_back(b: Builder, node: Node) -> None:
    awaited = [c.output for c in node.controls if c.outputs and _is_computed(c.output)]
    held = [index for index, value in enumerate(node.inputs) if _is_computed(value)]
    if effect(node) or not awaited or not held:
        return
    operands = [node.inputs[held[0]], *awaited]
    attrs = {"T": tuple(value.dtype for value in operands)}
    outputs = list(map(dataclasses.replace, operands))
    node.inputs[held[0]] = b.add("XlaOptimizationBarrier", operands, attrs, outputs).output


def _is_computed(value: Value) -> bool:
    """A barrier takes no handle, and would hide a constant that XLA needs to see."""
    return not value.is_handle and value.const is None
