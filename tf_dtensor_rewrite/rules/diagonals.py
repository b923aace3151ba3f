"""Ops on the diagonals of matrices. With rows or columns sharded, they compare positions instead.

Several diagonals at once are packed in a way that needs whole matrices; only the batch is sharded.
"""

from collections.abc import Callable

from tf_dtensor_rewrite.collectives.block import cut, zero
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.shapes import swap_dims


def _offsets(b: Builder, shape: Shape) -> Value:
    """For each item of a matrix, which diagonal it is on: its column less its row."""
    return b.Sub(b.iota(shape[-1], 1, 2), b.iota(shape[-2], 0, 2))


def _diagonal(node: Node, operand: int) -> int | None:
    """The one diagonal that an op works on, if it is known and there is only one."""
    if not node.op.endswith(("V2", "V3")):
        return 0
    k = node.inputs[operand].const
    return None if k is None or k.min() != k.max() else int(k.min())


def _matrix_rule(mapping: str, matrix: Value, decompose: Callable[..., Value]) -> Rule:
    is_known = all(matrix.sizes[-2:])
    return Rule(mapping, whole="" if is_known else "ij", awkward="ij", decompose=decompose)


def _with_diagonal(b: Builder, shape: Shape, k: int, diagonal: Value, others: object) -> Value:
    first = max(-k, 0)
    if missing := shape[-2] - diagonal.sizes[-1]:  # One item for each row.
        margins = [[0, 0]] * (diagonal.rank - 1) + [[first, missing - first]]
        diagonal = b.PadV2(diagonal, margins, zero(diagonal.dtype))
    return b.SelectV2(b.Equal(_offsets(b, shape), k), b.ExpandDims(diagonal, -1), others)


@rule("MatrixBandPart")
def band_part(node: Node) -> Rule:
    x, *widths = node.inputs

    def decompose(b: Builder, node: Node, x: Value, *_: Value) -> Value:
        offsets = _offsets(b, x.sizes)
        below, above = (n if v.tolist() < 0 else v.tolist() for v, n in zip(widths, x.sizes[-2:]))
        inside = b.LogicalAnd(b.GreaterEqual(offsets, -below), b.LessEqual(offsets, above))
        return b.SelectV2(inside, x, zero(x.dtype))

    pairs = zip(widths, x.sizes[-2:])
    if any(v.const is None or size is None or v.tolist() > size for v, size in pairs):
        return Rule("...__->...__")  # The kernel checks the widths.
    return _matrix_rule("...ij->...ij", x, decompose)


@rule("Diag MatrixDiag MatrixDiagV2 MatrixDiagV3")
def make_diagonal(node: Node) -> Rule | str | None:
    given, matrix = node.inputs[0], node.output
    if node.op == "Diag" and given.rank != 1:
        return None
    if (k := _diagonal(node, 1)) is None or given.sizes[-1] is None:
        return f"...{'_' * (given.rank - matrix.rank + 2)}->...__"

    def decompose(b: Builder, node: Node, diagonal: Value, *rest: Value) -> Value:
        return _with_diagonal(b, matrix.sizes, k, diagonal, rest[-1] if rest else zero(given.dtype))

    return _matrix_rule("...i->...ij", matrix, decompose)


@rule("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3")
def set_diagonal(node: Node) -> Rule | str:
    matrix, given = node.inputs[:2]
    k = _diagonal(node, 2)
    if k is None or None in matrix.sizes[-2:] or given.sizes[-1] != len(_rows(matrix.sizes, k)):
        return f"...__,...{'_' * (given.rank - matrix.rank + 2)}->...__"

    def decompose(b: Builder, node: Node, x: Value, diagonal: Value, *_: Value) -> Value:
        return _with_diagonal(b, x.sizes, k, diagonal, x)

    return _matrix_rule("...ij,...i->...ij", matrix, decompose)


@rule("DiagPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3")
def diagonal_part(node: Node) -> Rule | str | None:
    matrix = node.inputs[0]
    if node.op == "DiagPart" and matrix.rank != 2:
        return None
    if (diagonal := _diagonal(node, 1)) is None:
        return f"...__->...{'_' * (node.output.rank - matrix.rank + 2)}"

    def decompose(b: Builder, node: Node, x: Value, *_: Value) -> Value:
        k, last = diagonal, x.rank - 1
        if x.layout and not x.layout.dims[-2]:  # Each row's item is found where the row lies.
            x, k = swap_dims(b, x, last - 1, last), -k
        columns = b.Maximum(b.Minimum(b.AddV2(b.iota(x.sizes[-2]), k), x.sizes[-1] - 1), 0)
        columns = b.BroadcastTo(columns, b.Slice(b.shape(x), [0], [last]))
        items = b.GatherV2(x, columns, last, batch_dims=last)
        return cut(b, items, {last - 1: _rows(x.sizes, k)})

    return _matrix_rule("...ij->...i", matrix, decompose)


def _rows(shape: Shape, k: int) -> range:
    """The rows that a diagonal crosses."""
    return range(max(-k, 0), min(shape[-2], shape[-1] - k))
