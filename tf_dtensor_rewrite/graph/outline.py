"""Moves clusters of nodes into functions. Every clustering policy ends here."""

import dataclasses
import heapq
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import ops
from tf_dtensor_rewrite.graph.inference import FOLD_LIMIT
from tf_dtensor_rewrite.graph.ir import Graph, Node, Value


def outline(graph: Graph, clusters: Sequence[Sequence[Node]], *, compiled: bool = False) -> Graph:
    """Replaces each cluster by a call that stands where its last node did, and has its name.

    Clusters that compute the same thing share one function. Each lists its nodes in order, lies on
    one device, and must not be left and entered again by any path.

    Args:
        compiled: Whether XLA compiles the functions. They then get their own copy of each small
            constant, which XLA needs for shapes and axes.
    """
    owner = {node: index for index, cluster in enumerate(clusters) for node in cluster}
    escaping = set(graph.results)
    for node in graph.nodes:
        made_in_clusters = [(v, owner[v.node]) for v in node.inputs if v.node in owner]
        escaping.update(value for value, index in made_in_clusters if index != owner.get(node))
    functions: dict[Hashable, Graph] = {}
    calls = [_call(cluster, escaping, compiled, functions) for cluster in clusters]
    replace_nodes(graph, {node: calls[index] for node, index in owner.items()})
    graph.nodes = in_order(graph.nodes)
    return graph


def replace_nodes(graph: Graph, calls: Mapping[Node, Node]) -> None:
    """Puts each call where the last of its nodes stood, and in the control edges of them all."""

    def replaced(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(calls.get(node, node) for node in nodes))

    graph.nodes = list(reversed(replaced(graph.nodes[::-1])))
    for node in graph.nodes:
        if node.controls:
            node.controls = replaced(node.controls)
    graph.targets = list(replaced(graph.targets))


def _call(
    cluster: Sequence[Node], escaping: set[Value], compiled: bool, functions: dict[Hashable, Graph]
) -> Node:
    """The call that replaces a cluster. It takes over the values that others read."""
    members, last = set(cluster), cluster[-1]
    outside = dict.fromkeys(v for node in cluster for v in node.inputs if v.node not in members)
    consts = [v for v in outside if compiled and _is_small_const(v)]
    inputs = [v for v in outside if not (compiled and _is_small_const(v))]
    outputs = [v for node in cluster for v in node.outputs if v in escaping] or last.outputs
    nodes = [*(v.node for v in consts if v.node), *cluster]
    key = structure(inputs, nodes, outputs)
    if key not in functions:
        functions[key] = _function(inputs, nodes, outputs, members, compiled)
    function = functions[key]
    stateful = any(map(ops.effect, cluster))
    op = "StatefulPartitionedCall" if stateful else "PartitionedCall"
    controls = tuple(c for node in cluster for c in node.controls if c not in members)
    return dataclasses.replace(
        last,
        op=op,
        inputs=inputs,
        attrs=function.attrs,
        outputs=outputs,
        regions=(function,),
        controls=controls,
    )


def _is_small_const(value: Value) -> bool:
    return value.node is not None and value.node.op == "Const" and value.size <= FOLD_LIMIT


def structure(inputs: list[Value], nodes: list[Node], outputs: list[Value]) -> Hashable:
    """A key that is equal for clusters that compute the same thing."""
    number: dict[Any, int] = {value: index for index, value in enumerate(inputs)}
    parts: list[Hashable] = [(value.dtype, value.shape) for value in inputs]
    for node in nodes:
        const = node.output.const if node.op == "Const" else None
        data = None if const is None else (const.shape, const.tobytes())
        operands = tuple([number.get(item) for item in (*node.inputs, *node.controls)])
        parts.append((node.op, tuple(node.attrs.items()), operands, data, node.regions))
        for item in (node, *node.outputs):
            number[item] = len(number)
    return (*parts, tuple(number[value] for value in outputs))


def _function(
    inputs: list[Value], nodes: list[Node], outputs: list[Value], members: set[Node], compiled: bool
) -> Graph:
    """A copy of the nodes as a function. They have no device, so that all devices can share it."""
    new: dict[Any, Any] = {value: value.like() for value in inputs}
    for node in nodes:
        new[node] = dataclasses.replace(
            node,
            inputs=[new[value] for value in node.inputs],
            outputs=[dataclasses.replace(value) for value in node.outputs],
            controls=tuple(new[c] for c in node.controls if c in members and c in new),
            attrs={
                name: value for name, value in node.attrs.items() if name != tf_private.COLOCATION
            },
            device="",
        )
        new.update(zip(node.outputs, new[node].outputs))
    return Graph(
        [new[value] for value in inputs],
        [new[node] for node in nodes],
        [new[value] for value in outputs],
        [new[node] for node in nodes if ops.effect(node)],
        name="cluster",
        attrs={tf_private.MUST_COMPILE: True} if compiled else {},
    )


def in_order(nodes: list[Node], waits: Mapping[Node, Sequence[Node]] | None = None) -> list[Node]:
    """The nodes in their present order, as far as their operands and other waits allow."""
    place = {node: index for index, node in enumerate(nodes)}
    missing = [0] * len(nodes)
    waiting: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        for need in {*node.needs, *(waits or {}).get(node, ())}:
            if not need.op.endswith("NextIteration"):
                missing[index] += 1
                waiting[place[need]].append(index)
    ready = [index for index, count in enumerate(missing) if not count]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for user in waiting[index]:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        raise ValueError(
            "These clusters would make a cycle: a path leaves one and enters it again."
        )
    return order
