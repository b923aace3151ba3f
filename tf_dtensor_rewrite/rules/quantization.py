"""Quantisation, real and fake. A range is one number for the tensor, or one for each channel."""

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule

_RANGE = {1: 0, 2: 1}  # An empty range raises.

register_rule("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars", "...->...")
register_rule("FakeQuantWithMinMaxArgsGradient", "...,...->...")
register_rule("FakeQuantWithMinMaxVarsGradient", "...,...->...,,")
register_rule("FakeQuantWithMinMaxVarsPerChannel", Rule("...c,c,c->...c", padding=_RANGE))
register_rule(
    "FakeQuantWithMinMaxVarsPerChannelGradient",
    Rule("...c,...c,c,c->...c,c,c", padding={2: 0, 3: 1}),
)


def _terms(node: Node) -> tuple[str, str]:
    """The factors of the tensor, and those of either end of its range."""
    axis = node.attrs["axis"]
    return letters(node.inputs[0].rank), "*" if axis == -1 else LETTERS[axis]


@rule("QuantizeV2 Dequantize")
def quantize(node: Node) -> Rule:
    dims, end = _terms(node)
    return Rule(f"{dims},{end},{end}->{dims},{end},{end}", reduction=None, padding=_RANGE)


@rule("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def round_trip(node: Node) -> Rule:
    """A range that is not given is that of the whole tensor, and is found first."""
    dims, end = _terms(node)
    if node.attrs["range_given"]:
        return Rule(f"{dims},{end},{end}->{dims}", padding=_RANGE)
    return Rule(f"{dims}->{dims}", awkward=dims, decompose=_with_measured_range)


def _with_measured_range(b: Builder, node: Node, x: Value, *others: Value) -> list[Value]:
    dims = [dim for dim in range(x.rank) if dim != node.attrs["axis"]]
    operands = [x, b.Min(x, dims), b.Max(x, dims), *others[2:]]
    return b.emit(node.op, operands, node.attrs | {"range_given": True})


@rule("QuantizeAndDequantizeV4Grad")
def round_trip_grad(node: Node) -> Rule:
    dims, end = _terms(node)
    return Rule(f"{dims},{dims},{end},{end}->{dims},{end},{end}", reduction=None)
