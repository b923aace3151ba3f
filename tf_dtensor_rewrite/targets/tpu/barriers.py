"""Makes XLA keep the waits of the schedule, which are control edges.

    w = AllGather(v, ^h)      ->      w = AllGather(optimization_barrier(v, h))

XLA ignores a control edge to an op without effects. It would start every gather of a weight at
once, and merge the gathers that the schedule repeats in order to free the weight in between.
"""

from tf_dtensor_rewrite.collectives import xla
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import effect


def add_barriers(computation: Graph) -> Graph:
    return rewrite_nodes(computation, _hold_back)


def _hold_back(b: Builder, node: Node) -> None:
    awaited = [c.output for c in node.controls if c.outputs and _is_computed(c.output)]
    held = [index for index, value in enumerate(node.inputs) if _is_computed(value)]
    if effect(node) or not held:
        return
    for value in awaited:
        node.inputs[held[0]] = xla.barrier(b, node.inputs[held[0]], value)


def _is_computed(value: Value) -> bool:
    """A barrier takes tensors of known shape, and would hide a constant that XLA needs to see."""
    return value.is_static and not value.is_handle and value.const is None
