"""Matrix products."""

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.rules.rule import rule


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(node: Node) -> str:
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    left = "km" if node.attrs[flags[0]] else "mk"
    right = "nk" if node.attrs[flags[1]] else "kn"
    return f"...{left},...{right}->...mn"


@rule("Einsum")
def einsum(node: Node) -> str:
    return str(node.attrs["equation"])
