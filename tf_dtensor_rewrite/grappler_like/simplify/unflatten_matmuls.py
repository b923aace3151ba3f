"""Multiplies tensors as they were before they were flattened into matrices.

    y = Reshape(MatMul(Reshape(x: [8, 16, 4], [128, 4]), w), [8, 16, 5])
    ->  y = Einsum("abk,kn->abn", x, w)

This is what `tf.tensordot` and its gradients trace to. A block of the second dimension of x is not
one run of the 128 rows, so without this pass a sharded sequence would have to be gathered.
"""

import math
import string
from typing import NamedTuple

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.layouts import Shape


class _Operand(NamedTuple):
    """The sizes that were merged into the free and into the contracted side of a matrix."""

    source: Value
    free: Shape
    contracted: Shape


def unflatten_matmuls(graph: Graph) -> Graph:
    # Where a matrix is used as such, flattening the product may cost more than the operand did.
    needed_flat = {v for n in graph.walk() if n.op not in ("Reshape", "Shape") for v in n.inputs}
    products: dict[Value, Value] = {}

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op == "Reshape" and (product := products.get(node.inputs[0])):
            if product.is_static and product.shape == node.output.shape:
                return [product]
            node.inputs[0] = product
        elif node.op == "MatMul" and (product := _product(b, node, node.output in needed_flat)):
            flat = b.reshape(product, node.output.sizes)
            products[flat] = product
            return [flat]
        return None

    return rewrite_nodes(graph, visit)


def _product(b: Builder, node: Node, needed_flat: bool) -> Value | None:
    """The product with its merged dimensions apart, if it has any."""
    shapes = [value.shape for value in (*node.inputs, node.output)]
    if node.output.dtype.is_integer or any(not s or 0 in s or s == (None, None) for s in shapes):
        return None
    flips = node.attrs["transpose_a"], not node.attrs["transpose_b"]
    operands = list(map(_unflattened, node.inputs, flips))
    if needed_flat:
        operands = [each._replace(free=(_merged(each.free),)) for each in operands]
    if operands[0].contracted != operands[1].contracted:
        operands = [each._replace(contracted=(_merged(each.contracted),)) for each in operands]
    left, right = operands
    if len(left.free + right.free + left.contracted) == 3:
        return None

    fresh = iter(string.ascii_letters)
    m, n, k = ("".join(next(fresh) for _ in s) for s in (left.free, right.free, left.contracted))
    terms = [k + free if flip else free + k for free, flip in zip((m, n), flips)]
    values = [
        b.reshape(source, contracted + free if flip else free + contracted)
        for (source, free, contracted), flip in zip(operands, flips)
    ]
    return b.Einsum(values, equation=f"{','.join(terms)}->{m}{n}")


def _unflattened(matrix: Value, contracted_first: bool) -> _Operand:
    source, cut = matrix, 1
    if matrix.node and matrix.node.op == "Reshape":
        before = matrix.node.inputs[0]
        for dim in range(1, before.rank) if before.sizes.count(None) <= 1 else ():
            if (_merged(before.sizes[:dim]), _merged(before.sizes[dim:])) == matrix.shape:
                source, cut = before, dim
    sides = source.sizes[:cut], source.sizes[cut:]
    return _Operand(source, *(sides[::-1] if contracted_first else sides))


def _merged(sizes: Shape) -> int | None:
    return None if None in sizes else math.prod(sizes)
