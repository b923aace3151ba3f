"""The collectives of a per-device program, before a back end lowers them, and what they cost.

They are nodes of the ops that TensorFlow registers for DTensor. Each acts within the groups of
devices that differ only along its axes, on blocks that split evenly.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_dtensor_rewrite.collectives.routing import Routing
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ir import item_size
from tf_dtensor_rewrite.graph.ops import EXCHANGE
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh

ALL_REDUCE, REDUCE_SCATTER = "DTensorAllReduce", "DTensorReduceScatter"
ALL_GATHER, ALL_TO_ALL, ALL_SCATTER = "DTensorAllGather", "DTensorAllToAll", "DTensorAllScatter"

KINDS = {
    ALL_REDUCE: "all_reduce",
    REDUCE_SCATTER: "reduce_scatter",
    ALL_GATHER: "all_gather",
    ALL_TO_ALL: "all_to_all",
    EXCHANGE: "exchange",
}
"""The ops that communicate. An all-scatter does not: each device keeps its own part."""

_GROUP_OPS = frozenset({ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, ALL_SCATTER})


class Collective(NamedTuple):
    """What a collective op does within each group of devices.

    Attributes:
        axes: A group is the devices that differ only along these.
        join: The dimension along which the group's parts are put side by side, if any.
        split: The dimension of which each device keeps one part, if any.
        reduction: How the group's values are combined, if they are.
    """

    op: str
    axes: Axes
    join: int | None
    split: int | None
    reduction: str | None

    @staticmethod
    def of(node: Node) -> "Collective | None":
        """None for any other op, and for an exchange, which has a `Routing` instead."""
        attrs = node.attrs
        if node.op not in _GROUP_OPS or "_axes" not in attrs:
            return None
        join, split, reduction = attrs.get("_join"), attrs.get("_split"), attrs.get("reduce_op")
        return Collective(node.op, tuple(attrs["_axes"]), join, split, reduction)

    def result(self, operand: Value, mesh: Mesh) -> Value:
        """A value with the type of what each device gets."""
        return _regrouped(operand, mesh.count(self.axes), self.join, self.split)


def all_reduce(b: Builder, value: Value, axes: Axes, reduction: str = "Add") -> Value:
    """Combines the values of each group, by "Add", "Mul", "Max", "Min", "Any" or "All"."""
    if _mesh(b).count(axes) == 1:
        return value
    inputs = [value, b.const(_groups(_mesh(b), axes))]
    attrs = _reduction_attrs(b, value, axes, reduction)
    return b.add(ALL_REDUCE, inputs, attrs, [value.like()]).output


def reduce_scatter(b: Builder, value: Value, axes: Axes, dim: int) -> Value:
    """Sums the values of each group, and leaves each device its part of a dimension."""
    if (count := _mesh(b).count(axes)) == 1:
        return value
    inputs = [value, b.const(_groups(_mesh(b), axes)), b.const(dim)]
    attrs = _reduction_attrs(b, value, axes, "Add") | {"_split": dim}
    return b.add(REDUCE_SCATTER, inputs, attrs, [_regrouped(value, count, None, dim)]).output


def move_axes(
    b: Builder, value: Value, layout: Layout, axes: Axes, join: int | None, split: int | None
) -> Value:
    """Takes the axes off the end of dimension `join` and puts them at the end of `split`.

    With both that is an all-to-all; with only `join` an all-gather, with only `split` an
    all-scatter.
    """
    if (count := layout.mesh.count(axes)) == 1:
        return value
    attrs: dict[str, Any] = {"T": value.dtype, "_axes": axes}
    after = layout
    if join is not None:
        after, attrs["_join"] = after.with_dim(join, after.dims[join][: -len(axes)]), join
    if split is not None:
        after, attrs["_split"] = after.with_dim(split, after.dims[split] + axes), split
    attrs |= {"input_layout": layout.with_pending(()), "output_layout": after.with_pending(())}
    op = ALL_SCATTER if join is None else ALL_GATHER if split is None else ALL_TO_ALL
    return b.add(op, [value], attrs, [_regrouped(value, count, join, split)]).output


def all_gather(b: Builder, value: Value, axes: Axes, dim: int) -> Value:
    """Puts the values of each group side by side along a dimension."""
    layout = Layout.replicated(_mesh(b), value.rank).with_dim(dim, axes)
    return move_axes(b, value, layout, axes, dim, None)


def received(op: str, count: int, block_bytes: float) -> float:
    """The bytes that each of `count` devices receives, given the size of its operand."""
    others = (count - 1) / count
    share = {ALL_REDUCE: 2 * others, ALL_GATHER: count - 1, ALL_SCATTER: 0}.get(op, others)
    return share * block_bytes


def bytes_received(node: Node) -> np.ndarray:
    """For each device of the node's mesh, the bytes that it receives."""
    assert node.mesh is not None
    if node.op == EXCHANGE:
        return Routing.of(node).received() * item_size(node.output.dtype)
    count = node.mesh.count(node.attrs["_axes"])
    return np.full(node.mesh.size, received(node.op, count, node.inputs[0].nbytes))


def axes_of(node: Node) -> Axes:
    """The axes along which a collective communicates."""
    return Routing.of(node).axes if node.op == EXCHANGE else tuple(node.attrs["_axes"])


def explain(nodes: Sequence[Node], reason: str) -> None:
    """Notes on the collectives among the nodes why they are needed, for the plan."""
    for node in nodes:
        if node.op in KINDS and "_why" not in node.attrs:
            node.attrs = node.attrs | {"_why": reason}


_groups = functools.lru_cache(maxsize=64)(Mesh.groups)


def _mesh(b: Builder) -> Mesh:
    assert b.mesh is not None
    return b.mesh


def _reduction_attrs(b: Builder, value: Value, axes: Axes, reduction: str) -> dict[str, Any]:
    device_type = _mesh(b).device_type
    return {"T": value.dtype, "reduce_op": reduction, "device_type": device_type, "_axes": axes}


def _regrouped(value: Value, count: int, join: int | None, split: int | None) -> Value:
    shape = tuple(
        n and (n * count if dim == join else n // count if dim == split else n)
        for dim, n in enumerate(value.sizes)
    )
    return Value(value.dtype, shape)
