"""Factorisations and solvers. Batches are divided, and so are a solver's right-hand sides.

A factorisation needs its matrix whole. The exception is the singular values of a tall matrix.
"""

from tf_dtensor_rewrite.collectives.abstract import all_gather
from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.shapes import swap_dims
from tf_dtensor_rewrite.rules.site import Site, run_on_blocks


def _identities(b: Builder, matrices: Value) -> Value:
    """A singular matrix in the padding would raise, and one with NaNs may never converge."""
    return b.MatrixSetDiag(b.ZerosLike(matrices), b.OnesLike(b.MatrixDiagPart(matrices)))


def _on_matrices(mapping: str) -> Rule:
    return Rule(mapping, reduction=None, padding={0: _identities})


register_rule(
    "Cholesky MatrixInverse MatrixLogarithm MatrixSquareRoot", _on_matrices("...__->...__")
)
register_rule("MatrixDeterminant", _on_matrices("...__->..."))
register_rule("LogMatrixDeterminant", _on_matrices("...__->...,..."))
register_rule("Lu", _on_matrices("...__->...__,..._"))
register_rule("Qr", _on_matrices("...__->...__,...__"))
register_rule("MatrixSolve MatrixSolveLs MatrixTriangularSolve", _on_matrices("...__,..._k->..._k"))
register_rule("BandedTriangularSolve", Rule("...__,..._k->..._k", padding={0: 1}))
register_rule("TridiagonalSolve", Rule("...__,..._k->..._k", padding={0: [[0], [1], [0]]}))
register_rule("Cross", "..._,..._->..._")


@rule("Svd SelfAdjointEigV2 Eig")
def spectrum(node: Node) -> Rule:
    """The vectors are results only if they were asked for."""
    has_vectors = node.attrs["compute_uv" if node.op == "Svd" else "compute_v"]
    if has_vectors:
        return _on_matrices("...__->..._,...__,...__" if node.op == "Svd" else "...__->..._,...__")
    rows, columns = node.inputs[0].sizes[-2:]
    if node.op == "Svd" and columns and rows and rows > columns:
        return Rule("...m_->..._", reduction=None, padding={0: 0}, lower=_singular_values)
    return _on_matrices("...__->..._")


def _singular_values(site: Site) -> list[Value]:
    """A block of rows has the singular values of the R of its QR, which has only n rows.

    So the devices exchange those triangles. The vectors could come out with other signs this way.
    """
    if "m" not in site.axes:
        return run_on_blocks(site)
    b, block = site.b, site.masked(0, 0)
    _, triangle = b.Qr(block)
    return site.apply({0: all_gather(b, triangle, site.axes["m"], block.rank - 2)})


@rule("TridiagonalMatMul")
def tridiagonal_product(node: Node) -> Rule:
    """With the rows sharded, each device fetches one row from either neighbour."""
    rows = node.output.sizes[-2]

    def by_rows(b: Builder, node: Node, *operands: Value) -> Value:
        x, dim = operands[3], node.output.rank - 2
        above, on, below = (swap_dims(b, diagonal, dim, dim + 1) for diagonal in operands[:3])
        terms = [b.Mul(on, x)]
        head, tail = range(rows - 1), range(1, rows)
        for diagonal, own, other in ((above, head, tail), (below, tail, head)):
            product = b.Mul(cut(b, diagonal, {dim: own}), cut(b, x, {dim: other}))
            margins = [[0, 0]] * dim + [[own.start, rows - own.stop], [0, 0]]
            terms.append(b.Pad(product, margins))
        return b.AddN(terms)

    mapping = "..._m,..._m,..._m,...mk->...mk"
    return Rule(mapping, whole="" if rows else "m", awkward="m", decompose=by_rows)
