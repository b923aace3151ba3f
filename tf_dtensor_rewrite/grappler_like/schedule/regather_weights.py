"""Gathers a sharded weight when it is needed, and again later, so that it can be freed in between.

    w = AllGather(Read(v)); y = MatMul(x, w); ...; dx = MatMul(dy, w)
    ->  y = MatMul(x, AllGather(Read(v) once x is ready)); ...
        dx = MatMul(dy, AllGather(Read(v) once dy is ready))

Without the tie to an activation, the executor would run every gather at the start of the call.
"""

import dataclasses
from collections.abc import Set

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import Effect, effect

_MIN_BYTES = 16 << 10
"""A smaller weight is not worth another collective."""

_KEPT = 3
"""A gathered weight is reused while it is among this many used last, as in the top layers."""

_MIN_WEIGHTS = 5
"""With fewer, most would be kept anyway."""


def regather_weights(graph: Graph) -> Graph:
    for node in graph.nodes:
        for region in node.regions:
            regather_weights(region)
    fixed = _fixed(graph)
    gathers = _gathers(graph, fixed)
    if len(set(gathers.values())) < _MIN_WEIGHTS:
        return graph

    b = Builder()
    recent: dict[Node, dict[Value, Value]] = {}  # Copies of each gather's values, oldest first.
    for node in graph.nodes:
        anchor = _activation(node, fixed)
        for index, value in enumerate(node.inputs if node not in gathers else ()):
            if value.node and (gather := gathers.get(value.node)):
                copies = recent[gather] = recent.pop(gather, {})
                node.inputs[index] = _copy(b, value, gathers, copies, anchor)
                if len(recent) > _KEPT:
                    del recent[next(iter(recent))]
        b.nodes.append(node)
    graph.nodes = b.nodes  # The first gathers are left for `prune`.
    return graph


def _fixed(graph: Graph) -> set[Value]:
    """The values that follow from variables and constants alone."""
    fixed = {param for param in graph.params if param.is_resource}
    for node in graph.nodes:
        is_pure = not node.regions and effect(node) <= Effect.READ
        if is_pure and fixed.issuperset(node.inputs):
            fixed.update(node.outputs)
    return fixed


def _gathers(graph: Graph, fixed: Set[Value]) -> dict[Node, Node]:
    """Maps to each gather of a weight itself, and the casts, trims and the like that follow it."""
    gathers: dict[Node, Node] = {}
    for node in graph.nodes:
        if len(node.outputs) != 1 or node.output.nbytes < _MIN_BYTES:
            continue
        sources = {gathers[v.node] for v in node.inputs if v.node in gathers}
        if len(sources) == 1 and node.output in fixed:
            gathers[node] = sources.pop()
        elif node.op == abstract.ALL_GATHER and (node.output in fixed or not node.inputs[0].node):
            gathers[node] = node
    return gathers


def _activation(user: Node, fixed: Set[Value]) -> Value | None:
    """An operand that is ready only shortly before its user runs."""
    for value in user.inputs:
        made = value.node
        if made and made.op != abstract.ALL_GATHER and value not in fixed and not value.is_handle:
            return value
    return None


def _copy(
    b: Builder,
    value: Value,
    gathers: dict[Node, Node],
    copies: dict[Value, Value],
    anchor: Value | None,
) -> Value:
    """A value of a gather, made anew unless it is among the copies."""
    node = value.node
    if node not in gathers:
        return value
    if value not in copies:
        inputs = [_copy(b, operand, gathers, copies, anchor) for operand in node.inputs]
        b.at(node)
        if anchor and gathers[node] is node:
            inputs[0] = _tied(b, inputs[0], anchor)
        copies[value] = b.add(node.op, inputs, node.attrs, [dataclasses.replace(value)]).output
    return copies[value]


def _tied(b: Builder, block: Value, anchor: Value) -> Value:
    """The block, once the anchor is ready. XLA would see through an IdentityN."""
    op = "XlaOptimizationBarrier" if b.mesh and b.mesh.device_type == "TPU" else "IdentityN"
    outputs = [dataclasses.replace(value, const=None) for value in (block, anchor)]
    return b.add(op, [block, anchor], {"T": (block.dtype, anchor.dtype)}, outputs).outputs[0]
