"""Works out whether a chain can leave out the columns in which a softmax is zero.

p = Softmax(s)                     zero in those columns
o = MatMul(p, v)                   sums over them, and loses nothing if v is finite
dp = MatMul(do, v)                 not zero there, but needed there only as a factor of zeros
ds = Mul(p, Sub(dp, t))            zero, if Sub(dp, t) is finite
dk = MatMul(ds, q, transpose_a)    zero in the rows for those columns, so it can be padded
"""

import dataclasses
from collections.abc import Mapping, Set

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import PRODUCTS
from tf_dtensor_rewrite.grappler_like.in_time.bounds import MOVES
from tf_dtensor_rewrite.grappler_like.in_time.factor import Port, follow_factor, rule_in_time
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import ancestors, descendants

_SCALINGS = PRODUCTS | {"Mul", "TanhGrad"}


@dataclasses.dataclass(frozen=True)
class Columns:
    """The ops that can run on fewer columns.

    Attributes:
        ports: For each such op, its operands and results, with the dimension of the columns.
        nodes: Those ops, and the others that lie between them.
        multipliers: The values by which zeros are multiplied, which must be finite.
    """

    ports: Mapping[Node, list[Port]]
    nodes: list[Node]
    multipliers: list[Value]


def from_products(graph: Graph) -> set[Node]:
    """The products of a graph, and the ops that follow from them."""
    products = [node for node in graph.nodes if node.op in PRODUCTS]
    return {*products, *descendants(graph.nodes, [node.output for node in products])}


def skippable_columns(graph: Graph, softmax: Node) -> Columns | None:
    """None if some result depends on more than the zeros in the columns that would be left out."""
    factor = follow_factor(graph, {softmax.output: softmax.output.rank - 1})
    costly = from_products(graph)
    ports = {n: factor.ports[n] for n in graph.nodes if n in costly and n in factor.ports}
    if softmax not in ports:
        return None
    zeros, multipliers = {softmax.output}, []
    for node, own in ports.items():
        if any(dim is not None and v.sizes[dim] != softmax.output.sizes[-1] for v, dim in own):
            return None
        if node is softmax:
            continue
        if not _treats_columns_apart(node):
            return None
        if _gives_zeros(node, zeros):
            zeros.update(node.outputs)
            multipliers += [v for v in node.inputs if node.op in _SCALINGS and v not in zeros]
        elif own[-1][1] is None:  # It sums over the columns.
            return None
    narrow = {node.output: own[-1][1] for node, own in ports.items() if own[-1][1] is not None}
    # As in `MatMul(x, x, transpose_b)`, an op may need a narrowed value whole, or cut another way.
    if any(narrow.get(v, dim) != dim for own in ports.values() for v, dim in own):
        return None
    nodes = [n for n in ancestors(graph.nodes, [node.output for node in ports]) if n in costly]
    read_whole = [v for node in graph.nodes if node not in ports for v in node.inputs]
    between = [node for node in nodes if node not in ports]
    if (narrow.keys() - zeros).intersection([*read_whole, *graph.results]) or any(
        node.op in abstract.KINDS or not narrow.keys().isdisjoint(node.inputs) for node in between
    ):
        return None
    return Columns(ports, nodes, multipliers)


def _treats_columns_apart(node: Node) -> bool:
    """Whether the op itself does on some columns what it does on all, or sums over them."""
    if node.op in ("Reshape", "Sum"):
        return True
    found = rule_in_time(node)
    assert found is not None
    rule = found[0]
    is_plain = not (rule.lower or rule.awkward or rule.padding) and rule.shape_operand is None
    return (is_plain or node.op == "RealDiv") and len(node.outputs) == 1


def _gives_zeros(node: Node, zeros: Set[Value]) -> bool:
    is_zero = [v in zeros or (v.const is not None and not v.const.any()) for v in node.inputs]
    if node.op in MOVES or node.op == "Sum":
        return is_zero[0]
    if node.op in ("Add", "AddV2", "AddN", "Sub"):
        return all(is_zero)
    if node.op == "SelectV2":
        return all(is_zero[1:])
    if node.op == "RealDiv":
        divisor = node.inputs[1].const
        return is_zero[0] and divisor is not None and bool((abs(divisor) > 0).all())
    if node.op == "TanhGrad":
        return node.inputs[1] in zeros
    return node.op in _SCALINGS and not zeros.isdisjoint(node.inputs)
