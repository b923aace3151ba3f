"""Writes each `per_device` call as ordinary ops on one device, which is what the call means.

    y = leave(all_reduce(Tanh(enter(x, [data])), data))      on data=2
    ->  a, b = Split(x); y = AddN(Tanh(a), Tanh(b))

A value that differs between devices becomes one copy for each. This is the unsharded function
against which `dr.check` compares, and which a SavedModel holds.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.local import combine
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.per_device import Marker, has_markers, is_per_device
from tf_dtensor_rewrite.grappler_like.simplify.variation import infer_variation
from tf_dtensor_rewrite.layouts import Axes

Copies = Sequence[Value]
"""A value's copy for each device of its mesh, or a single one that serves them all."""


def unroll_per_device(graph: Graph) -> Graph:
    """Takes a simplified graph, and consumes it."""
    if not has_markers(graph):
        return graph
    return infer_variation(_unroll(infer_variation(graph), graph.results))


def _unroll(graph: Graph, ports: Sequence[Value]) -> Graph:
    """Each result is returned in as many copies as its port has."""
    b, copies = Builder(), {param: _spread(param) for param in graph.params}
    for node in graph.nodes:
        b.at(node)
        operands = [copies[value] for value in node.inputs]
        if marker := Marker.of(node):
            made = [_run_marker(b, marker, operands)]
        elif node.regions and not is_per_device(node):
            made = _control_flow(b, node, operands)
        else:
            made = _repeat(b, node, operands)
        copies.update(zip(node.outputs, made))
    params = [copy for param in graph.params for copy in copies[param]]
    results = _flat([copies[value] for value in graph.results], ports)
    return dataclasses.replace(graph, params=params, nodes=b.nodes, results=results)


def _count(value: Value) -> int:
    return value.variation.mesh.size if value.variation else 1


def _spread(value: Value) -> Copies:
    return [dataclasses.replace(value) for _ in range(_count(value))]


def _on(copies: Copies, device: int) -> Value:
    return copies[device % len(copies)]


def _flat(values: Sequence[Copies], ports: Sequence[Value]) -> list[Value]:
    return [
        _on(each, device) for each, port in zip(values, ports) for device in range(_count(port))
    ]


def _repeat(b: Builder, node: Node, operands: Sequence[Copies]) -> list[Copies]:
    """An op runs once for each distinct set of operands."""

    @functools.cache
    def run(*inputs: Value) -> list[Value]:
        outputs = [dataclasses.replace(value) for value in node.outputs]
        regions = tuple(region.copy() for region in node.regions)
        return b.add(node.op, inputs, node.attrs, outputs, regions).outputs

    devices = range(max(map(len, operands), default=1))
    return [*zip(*(run(*(_on(each, device) for each in operands)) for device in devices))]


def _control_flow(b: Builder, node: Node, operands: Sequence[Copies]) -> list[Copies]:
    """All devices take one path, so one loop or branch has the copies of them all."""
    cond = node.regions[0] if node.op in LOOPS else None
    ports = node.regions[0].params if cond else [node.inputs[0], *node.regions[0].params]
    regions = tuple(_unroll(r, r.results if r is cond else node.outputs) for r in node.regions)
    made = list(map(_spread, node.outputs))
    b.add(node.op, _flat(operands, ports), node.attrs, _flat(made, node.outputs), regions)
    return made


def _run_marker(b: Builder, marker: Marker, operands: Sequence[Copies]) -> Copies:
    mesh, axes, devices = marker.mesh, marker.axes, range(marker.mesh.size)
    if marker.kind == "axis_index":
        return [b.const(place, tf.int32) for place in mesh.index(axes)]
    values = [_on(operands[0], device) for device in devices]

    def by_group(axes: Axes, run: Callable[[tuple[Value, ...]], Copies]) -> list[Value]:
        """Replaces the values of each group. Groups that have the same values share the work."""
        made, once = dict[int, Value](), functools.cache(run)
        for group in mesh.groups(axes).tolist():
            results = once(tuple(values[device] for device in group))
            made.update((device, _on(results, place)) for place, device in enumerate(group))
        return [made[device] for device in devices]

    def parts(value: Value, dim: int | None, axes: Axes) -> Copies:
        return b.Split(dim, value, num_split=mesh.count(axes))

    def joined(group: Copies, dim: int | None) -> Value:
        return b.concat(group, dim or 0)

    def total(group: Copies) -> Value:
        return group[0] if len(group) == 1 else combine(b, group, marker.reduction)

    def permuted(group: Copies) -> Copies:
        received = {destination: group[source] for source, destination in marker.pairs}
        return [received.get(place) or b.ZerosLike(own) for place, own in enumerate(group)]

    def swapped(group: Copies) -> Copies:
        sent = [parts(value, marker.split, axes) for value in group]
        return [joined(received, marker.join) for received in zip(*sent)]

    def across_edge(dim: int, axes: Axes, group: Copies) -> Copies:
        return parts(group[0], dim, axes) if marker.kind == "enter" else [joined(group, dim)]

    collectives: dict[str, Callable[[Copies], Copies]] = {
        "all_gather": lambda group: [joined(group, marker.join)],
        "reduce_scatter": lambda group: parts(total(group), marker.split, axes),
        "all_to_all": swapped,
        "permute": permuted,
    }
    values = by_group(axes, collectives.get(marker.kind, lambda group: [total(group)]))
    for dim, sharding in enumerate(marker.dims):
        if sharding:
            values = by_group(sharding, functools.partial(across_edge, dim, sharding))
    return values[:1] if marker.kind == "leave" or len(set(values)) == 1 else values
