"""Takes apart the branch in which Keras divides a sparse gradient by a dense tensor.

Adagrad, RMSprop and Adadelta all do that. So that 0 / 0 is NaN even in rows without a gradient,
Keras looks for zeros and NaNs in the divisor, and if it finds one, works on the union of rows:

    rows, ids = If(any_zero, union(...), (x / divisor[i], i));  ScatterSub(v, ids, rows)
    ->  If(any_zero, ScatterSub(v, *union(...)), nothing)
        ScatterSub(v, i, Select(any_zero, 0, x)), divided by the divisor's rows

The usual case thus has static shapes, and the division is left to the owner of each row, which has
the divisor's row too. The other is kept as it is, and marked as rare.
"""

import dataclasses

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.trips import RARE
from tf_dtensor_rewrite.grappler_like.simplify.tables import Tables, maker

_ASSUMPTION = "The optimizer's divisors are taken to have no zero or NaN, which would gather them."


def split_sparse_divisions(graph: Graph, tables: Tables) -> dict[Node, Value]:
    """Rewrites the graph. Returns the scatters whose rows are still to be divided, and by what."""
    uses, divisors = graph.uses(), {}

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op not in ("ResourceScatterAdd", "ResourceScatterSub"):
            return None
        table, ids, rows = node.inputs
        branch = maker(rows, "StatelessIf")
        if not (branch and tables.handle(table) and ids.node is branch):
            return None
        if uses[ids] > 1 or uses[rows] > 1 or not (found := _usual_case(branch, ids, rows)):
            return None
        own_ids, dividend, divisor = found
        if divisor.shape != table.shape or dividend.shape != own_ids.sizes + table.sizes[1:]:
            return None
        _update_if_rare(b, branch, node)
        b.op(
            node.op, table, own_ids, b.SelectV2(branch.inputs[0], b.const(0, rows.dtype), dividend)
        )
        divisors[b.nodes[-1]] = divisor
        return []

    rewrite_nodes(graph, visit, regions=False)
    return divisors


def _usual_case(branch: Node, ids: Value, rows: Value) -> tuple[Value, Value, Value] | None:
    """The ids, the dividend and the divisor, if the branch is the one that Keras makes."""
    usual = branch.regions[1]
    outer = dict(zip(usual.params, branch.region_inputs))
    division, listed = maker(usual.results[rows.index], "RealDiv"), usual.results[ids.index]
    lookup = maker(division.inputs[1], "GatherV2") if division else None
    if not (division and lookup) or lookup.inputs[2].tolist() != 0:
        return None
    widening = maker(listed, "Cast")
    if lookup.inputs[1] is not (widening.inputs[0] if widening else listed):
        return None
    found = [outer.get(value) for value in (lookup.inputs[1], division.inputs[0], lookup.inputs[0])]
    own_ids, dividend, divisor = found
    if not (own_ids and dividend and divisor and own_ids.is_static and own_ids.rank == 1):
        return None
    return (own_ids, dividend, divisor) if _finds_zeros(branch.inputs[0], divisor) else None


def _finds_zeros(predicate: Value, divisor: Value) -> bool:
    """Whether a predicate is `Any(LogicalOr(Equal(divisor, 0), IsNan(divisor)))`."""
    while reduction := maker(predicate, "Any"):
        predicate = reduction.inputs[0]
    if (either := maker(predicate, "LogicalOr")) is None:
        return False
    is_zero, is_nan = maker(either.inputs[0], "Equal"), maker(either.inputs[1], "IsNan")
    if not (is_zero and is_nan):
        return False
    return is_zero.inputs[0] is is_nan.inputs[0] is divisor and is_zero.inputs[1].tolist() == 0


def _update_if_rare(b: Builder, branch: Node, scatter: Node) -> None:
    table, ids, rows = scatter.inputs
    rare = branch.regions[0].copy()
    rare.params.append(table.like())
    operands = [rare.params[-1], rare.results[ids.index], rare.results[rows.index]]
    rare.nodes.append(dataclasses.replace(scatter, inputs=operands))
    rare.results = []
    nothing = Graph([value.like() for value in rare.params], name="no_zero_divisor")
    attrs = {"Tcond": branch.inputs[0].dtype, RARE: _ASSUMPTION}
    b.add("If", [*branch.inputs, table], attrs, [], (rare, nothing))
