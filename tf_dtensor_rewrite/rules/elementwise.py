"""Ops that treat each element apart, with NumPy's broadcasting."""

import numpy as np

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.rules.notation import LETTERS
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule

UNARY = """
    Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0
    BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Bucketize Ceil
    ComplexAbs Conj Cos Cosh Dawsn Digamma Elu Erf Erfc Erfinv Exp Expint Expm1 Floor FresnelCos
    FresnelSin Imag Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri
    OnesLike PopulationCount Real Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin
    Sinh Softplus Softsign Spence Sqrt Square Tan Tanh ZerosLike"""
BINARY = """
    ApproximateEqual Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex DivNoNan EluGrad Greater
    GreaterEqual InvGrad LeakyReluGrad LeftShift Less LessEqual LogicalAnd LogicalOr Maximum
    Minimum MulNoNan NextAfter ReciprocalGrad Relu6Grad ReluGrad RightShift RsqrtGrad SeluGrad
    SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad SquaredDifference TanhGrad Xdivy Xlog1py Xlogy"""

register_rule(UNARY, "...->...")
register_rule(BINARY, "...,...->...")
register_rule("SelectV2 ClipByValue", "...,...,...->...")
register_rule("Identity Neg", Rule("...->...", linear=(0,)))
register_rule("Add AddV2 Sub", Rule("...,...->...", linear=(0, 1)))
# These sum series, which may take very long to converge on arbitrary padding.
register_rule(
    "Igamma IgammaGradA Igammac Polygamma RandomGammaGrad Zeta",
    Rule("...,...->...", padding={0: 2, 1: 2}),
)
register_rule("Betainc", Rule("...,...,...->...", padding={0: 1, 1: 1, 2: 0}))
register_rule("CheckNumerics CheckNumericsV2", Rule("...->...", padding={0: 0}))


WIDENS_TERM = "_widens_term"
"""Marks the Cast by which a loop widens a short float, to add it to a float32 total."""


@rule("Cast", any_rank=True)
def cast(node: Node) -> Rule:
    return Rule("...->...", linear=(0,) if WIDENS_TERM in node.attrs else ())


@rule("AddN")
def add_n(node: Node) -> Rule:
    count = len(node.inputs)
    return Rule(",".join(["..."] * count) + "->...", linear=tuple(range(count)))


@rule("Equal NotEqual")
def equal(node: Node) -> str | None:
    """Operands that do not broadcast may be allowed, and give one boolean."""
    return "...,...->..." if node.output.rank == max(v.rank for v in node.inputs) else None


@rule("Bitcast")
def bitcast(node: Node) -> str:
    """A change of the item size adds or removes a last dimension."""
    added = node.output.rank - node.inputs[0].rank
    return {-1: "..._->...", 0: "...->...", 1: "...->..._"}[added]


@rule("Mul")
def multiply(node: Node) -> Rule:
    # A pending sum passes only a finite constant. Times infinity, its terms could give inf - inf.
    for scaled, scale in ((0, 1), (1, 0)):
        if _is_finite(node.inputs[scale].const):
            return Rule("...,...->...", linear=(scaled,))
    return Rule("...,...->...")


@rule("Div RealDiv FloorDiv TruncateDiv Mod FloorMod TruncateMod Pow")
def divide(node: Node) -> Rule:
    if node.output.dtype.is_integer:  # A zero divisor or a negative power raises.
        return Rule("...,...->...", padding={0: 1, 1: 1})
    divisor = node.inputs[1].const
    scales = node.op in ("Div", "RealDiv") and _is_finite(divisor) and bool(np.all(divisor))
    return Rule("...,...->...", linear=(0,) if scales else ())


@rule("Select")
def select(node: Node) -> str:
    """Unlike SelectV2's, its condition lines up with the first dimensions."""
    dims = LETTERS[: node.output.rank]
    return f"{dims[: node.inputs[0].rank]},{dims},{dims}->{dims}"


@rule("BiasAdd BiasAddV1")
def bias_add(node: Node) -> str:
    return "nc...,c->nc..." if _channels_first(node) else "...c,c->...c"


@rule("BiasAddGrad")
def bias_add_grad(node: Node) -> Rule:
    return Rule("nc...->c" if _channels_first(node) else "...c->c", linear=(0,))


def _channels_first(node: Node) -> bool:
    return node.attrs.get("data_format") == "NCHW"


def _is_finite(const: np.ndarray | None) -> bool:
    return const is not None and bool(np.isfinite(const).all())
