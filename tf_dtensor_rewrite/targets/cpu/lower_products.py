"""Writes every product on a CPU as a plain product of matrices, or of batches of them.

    Einsum(x, w, "bsd,de->bse")           ->      Reshape(MatMul(Reshape(x), w))
    MatMul(large, small, transpose_a)     ->      Transpose(MatMul(small, large, transpose_a))

The kernel of Einsum does the same in each call, but cannot choose the order or the library.
Where sizes vary, the product is Eigen's: oneDNN would compile and keep a kernel for each size.
Reshapes that end up one after another become one.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import PRODUCTS
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.rules import rule_for
from tf_dtensor_rewrite.targets.cpu.placement import is_float32_on_cpu

_LARGE_OPERAND = 1 << 16


class _Operand(NamedTuple):
    """A tensor, with a letter for each of its dimensions."""

    value: Value
    term: str


def lower_products(graph: Graph) -> Graph:
    results = set(graph.results)
    views: dict[tuple[_Operand, tuple[str, ...]], Value] = {}

    def matrices(
        b: Builder, x: _Operand, batch: str, rows: str, columns: str
    ) -> tuple[Value, bool]:
        """The operand as matrices, and whether they are transposed."""
        is_transposed = bool(rows and columns) and x.term == batch + columns + rows
        dims = (*batch, columns, rows) if is_transposed else (*batch, rows, columns)
        if (x, dims) not in views:
            term = "".join(dims)
            views[x, dims] = _regrouped(b, _ordered(b, x, term), term, dims, [x])
        return views[x, dims], is_transposed

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if _is_second_reshape(node) and node.output not in results:  # A result needs its layout.
            return [b.view(node.inputs[0], node.output.sizes)]
        if node.op not in PRODUCTS or not (found := _operands(node)):
            return None
        left, right, result = found
        if _has_columns_on_the_left(left, right, result):
            left, right = right, left
        if _is_better_swapped(left, right, result):
            left, right = right, left
        batch = _among(result.term, left.term, right.term)
        rows, columns = (_without(_among(x.term, result.term), batch) for x in (left, right))
        inner = _without(left.term, result.term)
        x, flip_x = matrices(b, left, batch, rows, inner)
        y, flip_y = matrices(b, right, batch, inner, columns)
        if not (x.is_static and y.is_static):
            product = b.BatchMatMulV3(x, y, adj_x=flip_x, adj_y=flip_y, Tout=x.dtype)
        elif batch:
            product = b.BatchMatMulV2(x, y, adj_x=flip_x, adj_y=flip_y)
        else:
            product = b.MatMul(x, y, transpose_a=flip_x, transpose_b=flip_y)
        term = batch + rows + columns
        known = [left, right, _Operand(product, batch)]  # Only a batch may have been broadcast.
        product = _regrouped(b, product, (*batch, rows, columns), term, known)
        output = _ordered(b, _Operand(product, term), result.term)
        output.shape, output.layout = node.output.shape, node.output.layout
        return [output]

    for node in graph.nodes:
        for region in node.regions:
            lower_products(region)
    return rewrite_nodes(graph, visit, regions=False)


def _is_second_reshape(node: Node) -> bool:
    """Whether it reshapes the result of another Reshape."""
    maker = node.inputs[0].node if node.op == "Reshape" else None
    return maker is not None and not node.once and maker.op == "Reshape" and node.has_fixed_sizes


def _operands(node: Node) -> list[_Operand] | None:
    """The two operands and the result, with their letters as in an einsum.

    None if a dimension is broadcast, is repeated, or is summed in one operand only.
    """
    values = [*node.inputs, node.output]
    is_plain = len(values) == 3 and is_float32_on_cpu(node)
    is_open = node.op != "MatMul" and not any(0 in value.sizes for value in values)
    if not (is_plain and (node.has_fixed_sizes or is_open)) or not (found := rule_for(node)):
        return None
    terms = ["".join(term) for term in (*found[1].operands, *found[1].results)]
    is_product = all(
        len(set(term)) == value.rank and all("".join(terms).count(letter) > 1 for letter in term)
        for term, value in zip(terms, values)
    )
    return list(map(_Operand, values, terms)) if is_product else None


def _has_columns_on_the_left(left: _Operand, right: _Operand, result: _Operand) -> bool:
    """As in "bse,bsd->de", whose product would have to be transposed unless the operands swap."""
    free = _without(result.term, _among(left.term, right.term))
    return bool(_among(free[-1:], left.term) and _among(free, right.term))


def _is_better_swapped(left: _Operand, right: _Operand, result: _Operand) -> bool:
    """The kernels are slow to pack a transposed left operand, so it should be the small one."""
    rows = _without(result.term, right.term)
    is_transposed = bool(_among(left.term[-1:], rows))
    others = max(right.value.size, result.value.size)
    return is_transposed and left.value.size >= max(_LARGE_OPERAND, 4 * others)


def _regrouped(
    b: Builder, x: Value, old: Sequence[str], dims: Sequence[str], known: list[_Operand]
) -> Value:
    """Reshapes a tensor whose dimensions stand for groups of letters, such as ("bs", "d").

    The size of each letter is the one that it has in `known`.
    """
    sizes = {f: n for each in known for f, n in zip(each.term, each.value.sizes)}
    factors = [[sizes[letter] for letter in dim] for dim in dims]
    shape: Shape = tuple(None if None in each else math.prod(each) for each in factors)
    if None not in shape:
        return b.view(x, shape)
    if tuple(old) == tuple(dims):
        return x
    if shape.count(None) == 1:
        return b.reshape(x, shape)
    scalars = {
        letter: measured if size is None else b.const(size)
        for value, term in known
        for letter, size, measured in zip(
            term, value.sizes, b.Unpack(b.Shape(value), num=value.rank)
        )
    }
    groups = [[scalars[letter] for letter in dim] or [b.const(1)] for dim in dims]
    return b.Reshape(x, b.Pack([functools.reduce(b.Mul, group) for group in groups]))


def _ordered(b: Builder, x: _Operand, term: str) -> Value:
    return x.value if x.term == term else b.Transpose(x.value, list(map(x.term.index, term)))


def _among(term: str, *others: str) -> str:
    """The letters of a term that all the others have too."""
    return "".join(letter for letter in term if all(letter in other for other in others))


def _without(term: str, other: str) -> str:
    return "".join(letter for letter in term if letter not in other)
