"""Factorisations and solvers. Batches are divided, and so are a solver's right-hand sides."""

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule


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
register_rule("TridiagonalMatMul", "...__,...__,...__,..._k->..._k")
register_rule("Cross", "..._,..._->..._")


@rule("Svd SelfAdjointEigV2 Eig")
def spectrum(node: Node) -> Rule:
    """The vectors are results only if they were asked for."""
    has_vectors = node.attrs["compute_uv" if node.op == "Svd" else "compute_v"]
    return _on_matrices("...__->..._" + ",...__" * (len(node.outputs) - 1) * has_vectors)
