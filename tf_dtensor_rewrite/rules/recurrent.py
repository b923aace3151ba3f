"""cuDNN's LSTM and GRU, which Keras uses on a GPU. The batch divides, and the weights stay whole.

The forward op hands its gradient a reserve space, whose contents only cuDNN knows. Each device has
its own, and no layout describes that. So the rest of the program sees an empty one, and the
gradient's rule fetches the real one from the forward op.
"""

from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site

_FORWARD = "CudnnRNNV3"
_BATCH_AXES = "_batch_axes"


def _terms(node: Node) -> tuple[str, str, str] | None:
    """The factors of a sequence, of the hidden state, and of the cell state that only LSTMs have.

    None if the op drops out between its layers: the mask follows the whole batch.
    """
    if node.attrs["dropout"] or node.inputs[0].rank != 3:
        return None
    term = "_b_" if node.attrs["time_major"] else "b__"
    return term, term, term if node.attrs["rnn_mode"] == "lstm" else "*"


@rule(_FORWARD, any_rank=True)
def forward(node: Node) -> Rule | None:
    if (terms := _terms(node)) is None:
        return None
    tensors = ",".join(terms)
    return Rule(f"{tensors},*,b->{tensors}", reduction=None, lower=_forward_on_blocks)


def _run_forward(site: Site) -> list[Value]:
    """Both ops begin with the same five operands. A sequence in the padding has one step."""
    operands = [*(site.masked(index, 0) for index in range(4)), site.masked(4, 1)]
    attrs = site.node.attrs | {_BATCH_AXES: site.axes["b"]}
    return site.b.emit(_FORWARD, operands, {"is_training": True} | attrs)


def _forward_on_blocks(site: Site) -> list[Value]:
    *results, reserve, host_reserve = _run_forward(site)
    emptied = site.b.Slice(reserve, [0], [0])
    emptied.shape = reserve.shape  # Its layout is that of a value of unknown rank.
    return [*results, emptied, host_reserve]


@rule("CudnnRNNBackpropV3", any_rank=True)
def gradient(node: Node) -> Rule | None:
    """The gradient of the weights is the sum of the devices' own."""
    if (terms := _terms(node)) is None:
        return None
    tensors = ",".join(terms)
    return Rule(f"{tensors},*,b,{tensors},{tensors}->{tensors},*", lower=_gradient_on_blocks)


def _gradient_on_blocks(site: Site) -> list[Value]:
    """Runs the forward op again, unless it is at hand and divided the batch in the same way."""
    emptied = site.inputs[11].node
    ran = emptied.inputs[0].node if emptied and emptied.op == "Slice" else None
    if ran is None or ran.attrs.get(_BATCH_AXES) != site.axes["b"]:
        ran = _run_forward(site)[0].node
    assert ran is not None
    upstream = [site.masked(index, 0) for index in (8, 9, 10)]  # The padding must add nothing.
    operands = [*ran.inputs, *ran.outputs[:3], *upstream, *ran.outputs[3:]]
    return site.apply(dict(enumerate(operands)))
