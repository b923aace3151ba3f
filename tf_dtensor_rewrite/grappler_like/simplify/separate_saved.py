"""Gives each branch of an If or a Case its own outputs for what it saves for its gradient.

    s = If(p, then: Optional(a), else: Optional(b))          If(p, s)
    ->  s, t = If(p, then: Optional(a), None, else: None, Optional(b))       If(p, s, t)

TensorFlow lets unrelated tensors share such an output. If only `a` came from `per_device`, `b`
would otherwise seem to differ between devices too. A later branch on the same predicate can only
read what its own counterpart saved, so each of its regions is given just that.
"""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import BRANCHES


def separate_saved(graph: Graph) -> Graph:
    users = graph.users()
    for node in graph.nodes:
        for region in node.regions:
            separate_saved(region)
        for saved in list(node.outputs) if node.op in BRANCHES else ():
            readers = list(dict.fromkeys(users[saved]))
            is_private = saved not in graph.results and all(_pairs_up(node, r) for r in readers)
            if readers and is_private and _is_optional(saved):
                for branch in range(1, len(node.regions)):
                    own = _move_result(node, branch, saved)
                    for reader in readers:
                        _rebind(reader, branch, saved, own)
    return graph


def _pairs_up(first: Node, second: Node) -> bool:
    is_alike = second.op in BRANCHES and len(second.regions) == len(first.regions)
    return is_alike and second.inputs[0] is first.inputs[0]


def _is_optional(output: Value) -> bool:
    assert output.node is not None
    makers = [region.results[output.index].node for region in output.node.regions]
    return all(maker and maker.op in ("OptionalFromValue", "OptionalNone") for maker in makers)


def _move_result(node: Node, branch: int, saved: Value) -> Value:
    """Has one branch return its part of an output in a new output."""
    for region in node.regions:
        region.results.append(Builder(region.nodes).at(node).OptionalNone())
    results = node.regions[branch].results
    results[saved.index], results[-1] = results[-1], results[saved.index]
    node.outputs.append(Value(tf.variant, None, node=node, index=len(node.outputs)))
    return node.outputs[-1]


def _rebind(reader: Node, branch: int, old: Value, new: Value) -> None:
    """Has one branch read a new operand in place of another."""
    for place in [place for place, value in enumerate(reader.region_inputs) if value is old]:
        reader.inputs.append(new)
        for region in reader.regions:
            region.params.append(new.like())
        params = reader.regions[branch].params
        params[place], params[-1] = params[-1], params[place]
