"""Updates a variable or a tensor in its own buffer, where nothing else needs the old value.

Assign(w, Sub(Read(w), d))      ->      AssignSub(w, d)
TensorScatterAdd(x, i, d)       ->      ScatterNdNonAliasingAdd(x, i, d)
TensorScatterUpdate(x, i, row)  ->      ScatterNdNonAliasingAdd(x, i, row), on the bits

The kernels of both scatters always copy `x`, which a loop that stacks chunks would do on each trip.
"""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import STACKS_ROW, Effect, effect
from tf_dtensor_rewrite.targets.cpu.placement import is_float32_on_cpu

_IN_PLACE = {"AddV2": "AssignAddVariableOp", "Sub": "AssignSubVariableOp"}


def update_in_place(graph: Graph) -> Graph:
    return _update_sums(rewrite_nodes(graph, _stack_row))


def _stack_row(b: Builder, node: Node) -> list[Value] | None:
    """The row is still zero, so adding integers copies it exactly. Floats could be flushed."""
    if STACKS_ROW not in node.attrs or not is_float32_on_cpu(node):
        return None
    stack, index, row = node.inputs
    stack, row = (b.Bitcast(value, type=tf.int32) for value in (stack, row))
    updated = b.Bitcast(b.ScatterNdNonAliasingAdd(stack, index, row), type=tf.float32)
    updated.layout = node.output.layout
    return [updated]


def _update_sums(graph: Graph) -> Graph:
    uses = graph.uses()
    current: dict[Value, Value] = {}  # What each variable holds, if it has been read.
    for node in graph.nodes:
        for region in node.regions:
            _update_sums(region)
        if node.op == "TensorScatterAdd" and is_float32_on_cpu(node):
            node.op = "ScatterNdNonAliasingAdd"
        if node.op == "AssignVariableOp":
            handle, value = node.inputs
            step = value.node
            if step and step.op in _IN_PLACE and uses[value] == 1 and value.dtype.is_floating:
                old, change = step.inputs
                if old is current.get(handle) and value.is_static and change.shape == old.shape:
                    node.op, node.inputs = _IN_PLACE[step.op], [handle, change]
                    node.attrs = {"dtype": value.dtype}
        if node.op == "ReadVariableOp":
            current[node.inputs[0]] = node.output
        elif (strength := effect(node)) == Effect.WORLD:
            current.clear()
        elif strength == Effect.WRITE:
            for value in node.inputs:
                current.pop(value, None)
    return graph
