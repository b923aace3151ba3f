"""Replaces ops that TensorFlow's TPU bridge rejects by others that mean the same.

    o = OptionalFromValue(x); y = OptionalGetValue(o)      ->      o = Identity(x); y = Identity(o)

Unless it was traced for XLA, the gradient of a branch keeps its values in optionals, which XLA
lacks, so they become plain tensors. The gradient of a loop keeps its values in tensor lists whose
sizes are not constants, so they are given constant sizes.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import filled
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, lookup_ops, rewrite_nodes
from tf_dtensor_rewrite.graph.ir import BRANCHES, LOOPS
from tf_dtensor_rewrite.graph.trips import trips
from tf_dtensor_rewrite.grappler_like.lower.open_lookups import open_lookup
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Layout

_Substitute = Callable[..., Value | None]
"""Builds an op's result, if it has one, from a builder, the node and its operands."""


def substitute(program: Graph) -> Graph:
    """A copy of the program, without those ops on its TPU meshes."""
    program = rewrite_nodes(_unwrap_optionals(program.copy()), _open_lookup)
    return prune(rewrite_nodes(program, _substitute))


def _open_lookup(b: Builder, node: Node) -> list[Value] | None:
    return open_lookup(b, node) if node.op in lookup_ops.SIGNATURES and _is_on_tpu(node) else None


def _substitute(b: Builder, node: Node) -> list[Value] | None:
    if node.op in LOOPS and _is_on_tpu(node):
        _bound_lists(b, node)
    if node.op == "TensorListSetItem" and _is_on_tpu(node):
        _reserve_statically(b, node)
    if node.op not in _SUBSTITUTES or node.once or not _is_on_tpu(node):
        return None
    if node.op == "EnsureShape" and not node.inputs[0].is_static:
        return None
    if (result := _SUBSTITUTES[node.op](b, node, *node.inputs)) is None:
        return []
    result.layout = node.output.layout
    return [result]


def _is_on_tpu(node: Node) -> bool:
    return node.mesh is not None and node.mesh.device_type == "TPU"


def _bound_lists(b: Builder, loop: Node) -> None:
    """XLA needs the length of a list that gains an item on each trip, as those for gradients do."""
    body, count = loop.regions[1], trips(loop)
    for index, (operand, param, result) in enumerate(zip(loop.inputs, body.params, body.results)):
        empty, push = operand.node, result.node
        if count is None or not (empty and push):
            continue
        is_unbounded = empty.op == "EmptyTensorList" and empty.inputs[1].tolist() == -1
        if is_unbounded and push.op == "TensorListPushBack" and push.inputs[0] is param:
            bounded = dataclasses.replace(operand)
            b.add(empty.op, [empty.inputs[0], b.const(max(count, 1))], empty.attrs, [bounded])
            loop.inputs[index] = bounded


def _reserve_statically(b: Builder, store: Node) -> None:
    """The gradient of reading a list makes a new one, by sizes that XLA needs as constants."""
    empty, _, item = store.inputs
    if empty.node and empty.node.op == "TensorListReserve" and item.is_static:
        sizes, length = empty.node.inputs
        length = length if length.const is None else b.const(length.const)
        store.inputs[0] = dataclasses.replace(empty)
        operands = [b.const(list(item.sizes), sizes.dtype), length]
        b.add(empty.node.op, operands, empty.node.attrs, store.inputs[:1])


def _update_slice(b: Builder, node: Node, old: Value, *operands: Value) -> Value:
    """Writes into a slice with two StridedSliceGrads, which put a tensor in a slice among zeros.

    One places the new values, and the other a mask of ones that tells where they are.
    """
    *bounds, new = operands
    masks = {name: mask for name, mask in node.attrs.items() if name.endswith("_mask")}
    whole = b.cast(b.shape(old), bounds[0].dtype)
    part = b.shape(b.StridedSlice(old, *bounds, **masks))
    new = b.reshape(new, new.sizes[-part.size :] if part.size else ())  # Drops leading ones.
    placed = b.StridedSliceGrad(whole, *bounds, b.BroadcastTo(new, part), **masks)
    marks = b.StridedSliceGrad(whole, *bounds, b.BroadcastTo(b.const(1), part), **masks)
    return b.SelectV2(b.Equal(marks, 1), placed, old)


def _plain(op: str) -> _Substitute:
    return lambda b, node, *operands: b.op(op, *operands)


def _on_variable(compute: _Substitute) -> _Substitute:
    """Reads the variable and computes on its value. An op without a result stores that."""

    def substitute(b: Builder, node: Node, handle: Value, *operands: Value) -> Value | None:
        result = compute(b, node, b.ReadVariableOp(handle, dtype=handle.content), *operands)
        if node.outputs:
            return result
        b.AssignVariableOp(handle, result)
        return None

    return substitute


def _subtract_rows(b: Builder, node: Node, old: Value, rows: Value, amounts: Value) -> Value:
    shape = b.concat([b.shape(rows), b.const(list(old.sizes[1:]))], 0)
    return b.TensorScatterSub(old, b.ExpandDims(rows, -1), b.BroadcastTo(amounts, shape))


_SUBSTITUTES: dict[str, _Substitute] = {
    "DisableCopyOnRead": lambda b, node, handle: None,
    "EnsureShape": lambda b, node, x: b.Identity(x),
    "MatrixDiagPart": lambda b, node, x: b.MatrixDiagPartV3(x, 0, 0),
    "ResourceGatherNd": _on_variable(_plain("GatherNd")),
    "ResourceScatterNdAdd": _on_variable(_plain("TensorScatterAdd")),
    "ResourceScatterNdSub": _on_variable(_plain("TensorScatterSub")),
    "ResourceScatterNdUpdate": _on_variable(_plain("TensorScatterUpdate")),
    "ResourceScatterSub": _on_variable(_subtract_rows),
    "ResourceStridedSliceAssign": _on_variable(_update_slice),
    "Snapshot": _plain("Identity"),
    "TensorStridedSliceUpdate": _update_slice,
}


def _unwrap_optionals(graph: Graph) -> Graph:
    for node in filter(_is_on_tpu, list(graph.nodes)):
        for region in node.regions:
            for param, operand in zip(region.params, node.region_inputs):
                if node.op in BRANCHES:
                    _retype(param, operand)
            _unwrap_optionals(region)
        if node.op in BRANCHES:
            _unwrap_results(node)
        elif _holds_one_tensor(node):
            node.op, node.attrs = "Identity", {"T": node.inputs[0].dtype}
            _retype(node.output, node.inputs[0])
    return graph


def _holds_one_tensor(node: Node) -> bool:
    is_access = node.op in ("OptionalFromValue", "OptionalGetValue", "Identity")
    return is_access and len(node.inputs) == 1 and not node.inputs[0].is_handle


def _unwrap_results(branch: Node) -> None:
    """Where one branch now returns a tensor, those that returned an empty optional give zeros."""
    for index, output in enumerate(branch.outputs):
        results = [region.results[index] for region in branch.regions]
        tensor = next((value for value in results if not value.is_handle), None)
        if output.dtype != tf.variant or tensor is None:
            continue
        if not tensor.is_static:
            raise UnsupportedError(
                f"{branch.origin} cannot run on a TPU: its gradient needs a value of shape "
                f"{tensor.shape}, and XLA needs every size. Give the value a static shape."
            )
        _retype(output, tensor)
        for region, result in zip(branch.regions, results):
            if result.is_handle:
                region.results[index] = filled(Builder(region.nodes).at(branch), tensor, {}, 0)
                region.results[index].layout = output.layout


def _retype(optional: Value, tensor: Value) -> None:
    """Gives a value that was an optional the type of the tensor that it held."""
    if optional.dtype == tf.variant and not tensor.is_handle:
        optional.dtype, optional.shape, optional.content = tensor.dtype, tensor.shape, None
        if layout := optional.layout:  # The same devices as before hold different values.
            optional.layout = Layout.of(
                layout.mesh, ((),) * tensor.rank, layout.axes + layout.pending
            )
