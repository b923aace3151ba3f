"""Matrix products."""

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.rules.notation import LETTERS
from tf_dtensor_rewrite.rules.rule import rule


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(node: Node) -> str:
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    left = "km" if node.attrs[flags[0]] else "mk"
    right = "nk" if node.attrs[flags[1]] else "kn"
    return f"...{left},...{right}->...mn"


@rule("Einsum")
def einsum(node: Node) -> str:
    """The equation is the mapping, once every label is a letter."""
    equation = node.attrs["equation"].replace(" ", "")
    labels = [label for label in dict.fromkeys(equation) if label not in ".,->"]
    spare = (letter for letter in LETTERS if letter not in equation)
    return str(equation).translate({ord(c): next(spare) for c in labels if not c.isalpha()})
