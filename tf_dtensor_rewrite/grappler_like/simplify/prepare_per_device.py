"""Checks the body of each `per_device` call, and leaves in it only ops that a device can run alone.

    y = ResourceGather(v, ids)           ->    y = GatherV2(enter(Read(v)), ids)
    While(...) { w = Read(v); ... }      ->    w = Read(v); While(..., w) { ... }
    a = enter(x, [data, -])              ->    a = enter(Relayout(x, [data, -]))

A variable may be sharded, so reading it takes all devices together. That is done outside any op or
loop that differs between them. The annotations tell propagation and the search how the edges lie.
"""

import functools

from tf_dtensor_rewrite.errors import LayoutError, UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.inference import ITEM_FOR_ITEM
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.ops import PER_DEVICE, Effect, effect
from tf_dtensor_rewrite.graph.per_device import MARKER, Marker, has_markers, is_per_device
from tf_dtensor_rewrite.grappler_like.simplify.separate_saved import separate_saved
from tf_dtensor_rewrite.grappler_like.simplify.variation import infer_variation


def prepare_per_device(graph: Graph) -> Graph:
    if not has_markers(graph):
        return graph
    rewrite_nodes(infer_variation(separate_saved(graph)), _gather_from_value)
    rewrite_nodes(infer_variation(graph), _hoist_shared)
    for node in infer_variation(graph).walk():
        if is_per_device(node):
            _check(node)
    if any(value.variation for value in graph.results):
        raise UnsupportedError(
            "A value that differs between devices leaves per_device other than as its result."
        )
    return rewrite_nodes(rewrite_nodes(graph, _enter_reads), _pin_edge)


def _gather_from_value(b: Builder, node: Node) -> list[Value] | None:
    if node.op not in ("ResourceGather", "ResourceGatherNd") or not is_per_device(node):
        return None
    table, indices = b.ReadVariableOp(node.inputs[0], dtype=node.output.dtype), node.inputs[1]
    if node.op == "ResourceGatherNd":
        return [b.GatherNd(table, indices)]
    batch_dims = node.attrs["batch_dims"]
    return [b.GatherV2(table, indices, batch_dims, batch_dims=batch_dims)]


def _hoist_shared(b: Builder, node: Node) -> None:
    if node.regions and is_per_device(node):
        _hoist(b, node)


def _hoist(b: Builder, flow: Node) -> None:
    """Moves reads of variables, and `axis_index`, out of a loop or a branch and those within it."""

    def from_inner_flow(inner: Builder, node: Node) -> None:
        if node.regions:
            _hoist(inner, node)

    for region in flow.regions:
        rewrite_nodes(region, from_inner_flow, regions=False)
        rewrite_nodes(region, functools.partial(_moved_out, b, flow, region), regions=False)


def _moved_out(b: Builder, flow: Node, region: Graph, _: Builder, node: Node) -> list[Value] | None:
    """The new parameter of the region that takes the node's place, if the node is to move."""
    operands, marker = dict(zip(region.params, flow.region_inputs)), Marker.of(node)
    is_read = node.op == "ReadVariableOp" and node.inputs[0] in operands
    if not is_read and not (marker and marker.kind == "axis_index"):
        return None
    inputs = [operands[value] for value in node.inputs]
    _pass_in(flow, b.at(node).add(node.op, inputs, node.attrs, [node.output.like()]).output)
    return [region.params[-1]]


def _pass_in(flow: Node, operand: Value) -> None:
    flow.inputs.append(operand)
    for region in flow.regions:
        region.params.append(operand.like())
    if flow.op in LOOPS:
        flow.regions[1].results.append(flow.regions[1].params[-1])
        flow.outputs.append(output := operand.like())
        output.node, output.index = flow, len(flow.outputs) - 1


def _check(node: Node) -> None:
    if marker := Marker.of(node):
        _check_marker(node, marker)
    elif node.regions:
        for inner in (each for region in node.regions for each in region.walk()):
            if Marker.of(inner):
                raise UnsupportedError(
                    f"{inner.origin} lies in {node.origin}, whose condition may differ between "
                    "devices, so some could wait for others that never come. Make the condition "
                    'the same on all, as all_reduce(condition, axes, "any") does, or use tf.where.'
                )
            if not inner.regions:
                _check_op(inner)
    else:
        _check_op(node)


def _check_op(node: Node) -> None:
    if node.op in ANNOTATIONS:
        raise UnsupportedError(
            f"{node.origin} asks for a layout inside per_device, where tensors are blocks. Move "
            "them with dr.collectives."
        )
    if any(value.is_resource for value in node.inputs) and ITEM_FOR_ITEM not in node.attrs:
        action = "changes" if effect(node) > Effect.READ else "uses"
        raise UnsupportedError(
            f"{node.origin} {action} a variable inside per_device in a way that may differ between "
            "devices. Return the value and assign it outside, or all_reduce it first."
        )


def _check_marker(node: Node, marker: Marker) -> None:
    for operand in node.inputs:
        try:
            marker.result_shape(operand.shape)
        except LayoutError as error:
            raise LayoutError(f"{node.origin}: {error}") from None
        varying = operand.variation.axes if operand.variation else ()
        if marker.kind == "enter" and varying:
            raise UnsupportedError(f"{node.origin} takes a value that differs between devices.")
        stray = [
            axis for axis in varying if axis in marker.replica_axes and axis not in marker.axes
        ]
        if marker.kind == "leave" and marker.is_checked and stray:
            raise LayoutError(
                f"{node.origin} may differ between the devices along {stray}, but its layout "
                f"{list(marker.layout(operand.rank).specs)} says that they hold the same. Shard a "
                "dimension over those axes in out_layouts, or combine the values with all_reduce "
                "or all_gather. If they are equal by construction, pass check_replicas=False."
            )


def _enter_reads(b: Builder, node: Node) -> None:
    """Hides that a value is a variable's, or a lookup in it would be shared among the devices."""
    variation = next((value.variation for value in node.outputs if value.variation), None)
    if variation is None or node.regions or Marker.of(node):
        return
    for index, value in enumerate(node.inputs):
        if value.node and value.node.op == "ReadVariableOp" and value.is_static:
            attrs = {"T": value.dtype, MARKER: Marker("enter", variation.mesh)}
            node.inputs[index] = b.op(PER_DEVICE, [value], **attrs)


def _pin_edge(b: Builder, node: Node) -> list[Value] | None:
    if not (marker := Marker.of(node)):
        return None
    node.mesh = marker.mesh
    if not any(marker.dims):
        return None

    def pinned(value: Value) -> Value:
        attrs = {"T": value.dtype, "layout": marker.layout(value.rank), "_same_mesh": True}
        return b.add("Relayout", [value], attrs, [value.like()]).output

    if marker.kind == "enter":
        node.inputs = [pinned(node.inputs[0])]
        return None
    b.nodes.append(node)
    return [pinned(node.output)]
