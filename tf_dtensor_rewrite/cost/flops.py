"""Estimates the floating-point operations of an op from its shapes and its sharding rule."""

import functools
import math
import re
from collections.abc import Callable

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Graph, Node, Value, ops
from tf_dtensor_rewrite.graph.trips import runs
from tf_dtensor_rewrite.rules import rule_for
from tf_dtensor_rewrite.rules.row_loops import ROW_FUNCTION

_CONVOLUTION = re.compile(r"(Depthwise)?Conv(?:\d[Dd])?(?:Native)?(?:Backprop(Input|Filter))?(V2)?")
_FOURIER = re.compile(r"I?R?FFT(?:(\d)D)?")

# The leading terms for one real matrix, whose longer side is m and whose shorter side is n, with k
# right-hand sides. Iterative methods are counted at their usual number of steps.
_ON_MATRICES: dict[str, Callable[[int, int, int], float]] = {
    "Cholesky": lambda m, n, k: n**3 / 3,
    "Lu": lambda m, n, k: 2 * n**3 / 3,
    "MatrixDeterminant": lambda m, n, k: 2 * n**3 / 3,
    "LogMatrixDeterminant": lambda m, n, k: 2 * n**3 / 3,
    "MatrixInverse": lambda m, n, k: 2 * n**3,
    "MatrixSolve": lambda m, n, k: 2 * n**3 / 3 + 2 * n**2 * k,
    "MatrixSolveLs": lambda m, n, k: m * n**2 + n**3 / 3 + 2 * (m + n) * n * k,
    "MatrixTriangularSolve": lambda m, n, k: n**2 * k,
    "BandedTriangularSolve": lambda m, n, k: 2 * m * n * k,  # It has n bands.
    "TridiagonalSolve": lambda m, n, k: 8 * m * k,
    "TridiagonalMatMul": lambda m, n, k: 5 * m * k,
    "MatrixSquareRoot": lambda m, n, k: 28 * n**3,
    "MatrixLogarithm": lambda m, n, k: 28 * n**3,
    "Qr": lambda m, n, k: 4 * m * n**2 - 4 * n**3 / 3,
    "Svd": lambda m, n, k: 14 * m * n**2 + 8 * n**3,
    "SelfAdjointEigV2": lambda m, n, k: 9 * n**3,
    "Eig": lambda m, n, k: 25 * n**3,
}
_WITHOUT_VECTORS: dict[str, Callable[[int, int, int], float]] = {
    "Svd": lambda m, n, k: 4 * m * n**2 - 4 * n**3 / 3,
    "SelfAdjointEigV2": lambda m, n, k: 4 * n**3 / 3,
    "Eig": lambda m, n, k: 10 * n**3,
}


def flops(node: Node) -> int:
    """Two for each multiply-add of a product, and for other arithmetic one an element."""
    if node.op == ops.MAP_ROWS:
        one_row = sum(flops(op) * times for op, times in runs(node.attrs[ROW_FUNCTION].body))
        return node.inputs[1].sizes[0] * one_row
    operands = [value for value in node.inputs if _is_real(value)]
    if not operands or node.regions or node.op in abstract.KINDS:
        return 0
    if convolution := _CONVOLUTION.fullmatch(node.op):
        return 2 * _convolution_terms(node, bool(convolution[1]), convolution[2])
    if node.op in _ON_MATRICES:
        return _matrix_flops(node)
    if transform := _FOURIER.fullmatch(node.op):
        return _fourier_flops(node, int(transform[1] or 1))
    if node.op in ("CudnnRNNV3", "CudnnRNNBackpropV3"):  # Every step uses every weight once.
        steps = math.prod([size or 1 for size in node.inputs[0].sizes[:2]])
        return (4 if "Backprop" in node.op else 2) * steps * node.inputs[3].size
    if node.op == "SparseTensorDenseMatMul":
        return 2 * node.inputs[1].size * (node.output.sizes[-1] or 1)
    if len(operands) > 1 and node.outputs and (terms := _product_terms(node)):
        return 2 * terms
    if not _does_arithmetic(node.op):
        return 0
    return max([value.size for value in (*operands, *node.outputs)])


def is_product(node: Node) -> bool:
    """Whether an op does more than one operation for each item that it reads or makes."""
    return flops(node) > max((value.size for value in (*node.inputs, *node.outputs)), default=0)


def reaching_products(graph: Graph) -> set[Value]:
    """The values that go into a product, a region or a result. The others only feed effects."""
    found = set(graph.results)
    for node in reversed(graph.nodes):
        if node.regions or is_product(node) or not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _is_real(value: Value) -> bool:
    return bool(value.dtype.is_floating or value.dtype.is_complex)


@functools.cache
def _does_arithmetic(op: str) -> bool:
    """An op that only moves data takes any dtype; one that computes lists those that it knows."""
    return any(a.name == "T" and a.HasField("allowed_values") for a in ops.op_def(op).attr)


def _matrix_flops(node: Node) -> int:
    """A complex multiply-add takes four times the operations of a real one."""
    matrix, sides = node.inputs[0], node.output.sizes[-1:]
    short, long = sorted([size or 1 for size in (1, 1, *matrix.sizes)[-2:]])
    has_vectors = node.attrs.get("compute_uv", node.attrs.get("compute_v", True))
    formula = (_ON_MATRICES if has_vectors else _WITHOUT_VECTORS)[node.op]
    each = formula(long, short, math.prod([size or 1 for size in sides]))
    batch = (node.output if "Solve" in node.op else matrix).sizes[:-2]  # A solver's may broadcast.
    return round(each * math.prod([n or 1 for n in batch]) * (4 if matrix.dtype.is_complex else 1))


def _fourier_flops(node: Node, rank: int) -> int:
    """The customary 5 n log2(n) for each transform of n points, and half that for a real one."""
    signal = node.output if node.op.startswith("I") else node.inputs[0]
    points = math.prod([size or 1 for size in signal.sizes[-rank:]])
    return round((5 if signal.dtype.is_complex else 2.5) * signal.size * math.log2(points))


def _product_terms(node: Node) -> int:
    """The multiply-adds of an op that sums over a factor that two operands share, else 0."""
    found = rule_for(node)
    if found is None or not (reduced := found[1].reduced[0]):
        return 0
    terms = [term for term, v in zip(found[1].operands, node.inputs) if _is_real(v)]
    if not any(sum(factor in term for term in terms) > 1 for factor in reduced):
        return 0
    return node.output.size * math.prod([found[1].sizes.get(factor, 1) for factor in reduced])


def _convolution_terms(node: Node, depthwise: bool, gradient: str | None) -> int:
    """Each element of the forward result meets one output channel's part of the filter."""
    kernel = node.output if gradient == "Filter" else node.inputs[1]
    result = node.inputs[2] if gradient else node.output
    return result.size * math.prod([n or 1 for n in kernel.sizes[: -2 if depthwise else -1]])
