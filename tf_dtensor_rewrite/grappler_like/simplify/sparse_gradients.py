"""Takes a sparse gradient back to the shapes that it had before TensorFlow flattened it.

The gradient of a pooled lookup repeats each bag's row for each of its ids, and flattens that. The
gradients of several lookups in one table are concatenated. An optimizer then works on the result:

    ids  = Concat(Flat(i: [8, 20]), j: [8])
    rows = Mul(Concat(Flat(Tile(dy: [8, 1, 32])), dz: [8, 32]), rate)

These become the parts `(i, Mul(dy, rate))` and `(j, Mul(dz, rate))`, which have 16 rows in place of
168, and lie as the batch does.
"""

import math
from typing import NamedTuple

from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.grappler_like.simplify.tables import maker
from tf_dtensor_rewrite.layouts import Shape

_SCALINGS = frozenset({"Mul", "RealDiv", "Neg"})
_ELEMENTWISE = _SCALINGS | set(
    "AddV2 Cast DivNoNan Maximum Minimum SelectV2 Sqrt Square Sub".split()
)


class Part(NamedTuple):
    """Ids, and the two factors of their updates. Both broadcast against the ids."""

    ids: Value
    rows: Value
    weights: Value | None = None


def parts_of_gradient(b: Builder, ids: Value, rows: Value) -> list[Part]:
    """The same updates in as few rows as can be found. It may leave unused nodes behind."""
    concat = maker(ids, "ConcatV2")
    lists = concat.inputs[:-1] if concat and ids.rank == 1 else [ids]
    sizes, item = [each.size for each in lists], rows.sizes[ids.rank :]
    parts = []
    for index, each in enumerate(lists):
        reshape = maker(each, "Reshape")
        is_flattened = reshape and each.rank == 1 < reshape.inputs[0].rank
        shaped = (
            reshape.inputs[0] if reshape and is_flattened and reshape.inputs[0].is_static else each
        )
        if (part := _Unflattening(b, shaped, item, sizes, index).part(rows)) is None:
            return [Part(ids, rows)]
        parts.append(part)
    return parts


class _Unflattening:
    """Builds the updates for one list of ids anew, in the shape of those ids.

    Args:
        item: The shape of one row.
        sizes: The length of each list that was concatenated.
        index: Which of them this is.
    """

    def __init__(self, b: Builder, ids: Value, item: Shape, sizes: list[int], index: int) -> None:
        self._b, self._ids, self._sizes, self._index = b, ids, sizes, index
        self._item, self._shape = item, ids.sizes + item
        self._by_bag = (*ids.sizes[:-1], 1, *item)

    def part(self, rows: Value) -> Part | None:
        """None if the value cannot be traced back to one of the right shape."""
        node = rows.node
        if node and node.op in ("BroadcastTo", "Tile") and rows.shape == self._shape:
            if (source := node.inputs[0]).shape == self._by_bag:
                return Part(self._ids, source)
        elif node and node.op == "Reshape" and node.inputs[0].shape == self._shape:
            return self.part(node.inputs[0])
        elif node and node.op == "ConcatV2" and node.inputs[-1].tolist() == 0:
            if [value.sizes[0] for value in node.inputs[:-1]] == self._sizes:
                return self.part(node.inputs[self._index])
        elif (
            node
            and node.op in _ELEMENTWISE
            and (part := self._weighted(rows) or self._mapped(rows))
        ):
            return part
        is_whole_list = rows.is_static and rows.size == math.prod(self._shape)
        return Part(self._ids, self._b.view(rows, self._shape)) if is_whole_list else None

    def _weighted(self, rows: Value) -> Part | None:
        """A row for each bag times a weight for each id, as a mask gives."""
        product, ids = maker(rows, "Mul"), self._ids
        if product is None or rows.shape != self._shape or ids.rank < 2:
            return None
        shapes = self._by_bag, ids.sizes + (1,) * len(self._item)
        for bags, weights in (product.inputs, product.inputs[::-1]):
            if (bags.shape, weights.shape) == shapes:
                return Part(ids, bags, weights)
        return None

    def _mapped(self, rows: Value) -> Part | None:
        """An elementwise op on the gradient and scalars, run before the gradient is repeated."""
        node = rows.node
        assert node is not None
        large = {value for value in node.inputs if value.shape != ()}
        if len(large) != 1 or (operand := large.pop()).shape != rows.shape:
            return None
        if (part := self.part(operand)) is None or part.rows is operand:
            return None
        is_linear = node.op in _SCALINGS and node.inputs.count(operand) == 1
        is_linear &= node.op != "RealDiv" or operand is node.inputs[0]
        if part.weights and not is_linear:
            part = Part(part.ids, self._b.Mul(part.rows, part.weights))
        inputs = [part.rows if value is operand else value for value in node.inputs]
        return part._replace(rows=self._b.emit(node.op, inputs, node.attrs)[0])
