"""Pairs the update that adds up a sparse gradient's squares with the one that applies it.

    ScatterAdd(total, ids, Square(g))            UpdateRows(total, ids, g, squares)
    ScatterSub(v, ids, Mul(rate, g))       ->    UpdateRows(v, ids, g, scale=rate)

That is Adagrad. Both then have the same rows, which travel once and are squared or scaled by their
owners.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.grappler_like.simplify.sparse_gradients import Part, parts_of_gradient
from tf_dtensor_rewrite.grappler_like.simplify.tables import maker


class Paired(NamedTuple):
    """An update as the squares of a gradient, or as that gradient times a scalar."""

    parts: list[Part]
    squares: bool
    scale: Value


class SquaredGradients:
    """The scatters of a graph that have such a partner.

    Args:
        divided: Those whose rows `sparse_division` sets to zero in its rare case. That becomes a
            scale of zero, since a gradient that is not finite spoils its row in that case too.
    """

    def __init__(self, scatters: Iterable[Node], divided: Container[Node]) -> None:
        self._scalings = {node: _scalings(node.inputs[2], node in divided) for node in scatters}
        keys = {node: (node.inputs[1], self._gradient(node)) for node in self._scalings}
        squared = {key for node, key in keys.items() if _squares(node)}
        scaled = {key for node, key in keys.items() if not _squares(node)}
        self._paired = {node for node, key in keys.items() if key in squared and key in scaled}
        self._parts: dict[tuple[Value, Value], list[Part]] = {}

    def of(self, b: Builder, scatter: Node) -> Paired | None:
        if scatter not in self._paired:
            return None
        if (key := (scatter.inputs[1], self._gradient(scatter))) not in self._parts:
            self._parts[key] = parts_of_gradient(b, *key)
        scale = b.const(1, key[1].dtype)
        for node in reversed(self._scalings[scatter]):  # The same ops, on a 1.
            (scale,) = b.emit(node.op, [scale if v.rank else v for v in node.inputs], node.attrs)
        return Paired(self._parts[key], _squares(scatter), scale)

    def _gradient(self, scatter: Node) -> Value:
        """What the rows are the squares of, or a multiple of."""
        rows, scalings = scatter.inputs[2], self._scalings[scatter]
        if scalings:
            return next(value for value in scalings[-1].inputs if value.rank)
        return square.inputs[0] if (square := maker(rows, "Square")) else rows


def _squares(scatter: Node) -> bool:
    return maker(scatter.inputs[2], "Square") is not None


def _scalings(rows: Value, may_select: bool) -> list[Node]:
    """The ops that multiply the gradient by scalars to make the rows, from last to first."""
    node = maker(rows, "Mul", "SelectV2") if may_select else maker(rows, "Mul")
    large = [value for value in node.inputs if value.shape != ()] if node else []
    return [node, *_scalings(large[0], False)] if node and len(large) == 1 and large[0].rank else []
