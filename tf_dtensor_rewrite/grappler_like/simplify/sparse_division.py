"""Takes apart the branch in which Keras divides a sparse gradient by a dense tensor.

Adagrad, RMSprop and Adafactor all do that. So that 0 / 0 is NaN even in rows without a gradient,
Keras looks for zeros and NaNs in the divisor, and if it finds one, works on the union of rows:

    rows, ids = If(any_zero, union(...), (x / divisor[i], i));  ScatterSub(v, ids, rows)
    ->  If(any_zero, ScatterSub(v, *union(...)), nothing)
        ScatterSub(v, i, Select(any_zero, 0, x)), divided by the divisor's rows

The usual case thus has static shapes, and the division is left to the owner of each row, which has
the divisor's row too. The other is kept as it is, and marked as rare.
"""

from typing import NamedTuple

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import effect
from tf_dtensor_rewrite.graph.trips import RARE
from tf_dtensor_rewrite.grappler_like.simplify.tables import SCATTERS, Tables, gathers_rows, maker

_ASSUMPTION = "The optimizer's divisors are taken to have no zero or NaN, which would gather them."


class _Division(NamedTuple):
    """A branch whose `ids` and `rows` are usually `own_ids` and `dividend / divisor[ids]`."""

    branch: Node
    ids: Value
    rows: Value
    own_ids: Value
    dividend: Value
    divisor: Value


def split_sparse_divisions(graph: Graph, tables: Tables) -> dict[Node, Value]:
    """Rewrites the graph. Returns the scatters whose rows are still to be divided, and by what."""
    divisors: dict[Node, Value] = {}
    chains = {
        node: chain
        for node in graph.nodes
        if node.op in SCATTERS and tables.handle(node.inputs[0]) and (chain := _chain(graph, node))
    }

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node not in chains or not (found := _division(chains[node][0], node)):
            return None
        between, (table, _, rows) = chains[node][1:-1], node.inputs
        _update_if_rare(b, found.branch, [*between, node])
        if rows is found.rows:
            usual = found.dividend
        else:  # Adafactor clips the quotient.
            quotient = b.RealDiv(found.dividend, b.GatherV2(found.divisor, found.own_ids, 0))
            given = {found.rows: quotient, found.ids: b.cast(found.own_ids, found.ids.dtype)}
            for value, result in zip(found.branch.outputs, found.branch.regions[1].results):
                given[value] = given.get(value) or b.const(result.const, result.dtype)
            usual = _copy(b, between, given)[rows]
        nothing = b.at(node).const(0, rows.dtype)
        b.op(node.op, table, found.own_ids, b.SelectV2(found.branch.inputs[0], nothing, usual))
        if rows is found.rows:
            divisors[b.nodes[-1]] = found.divisor
        return []

    if chains:
        rewrite_nodes(graph, visit, regions=False)
    return divisors


def _chain(graph: Graph, scatter: Node) -> list[Node] | None:
    """The branch that makes a scatter's ids and all that it leads to, if that ends there."""
    if (branch := maker(scatter.inputs[1], "StatelessIf")) is None:
        return None
    chain, reached = [branch], set(branch.outputs)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            chain.append(node)
            reached.update(node.outputs)
    is_pure = not any(node.regions or effect(node) for node in chain[1:-1])
    is_private = chain[-1] is scatter and reached.isdisjoint(graph.results)
    return chain if is_pure and is_private and scatter.inputs[2] in reached else None


def _division(branch: Node, scatter: Node) -> _Division | None:
    """None unless the branch is the one that Keras makes."""
    (table, ids, _), usual = scatter.inputs, branch.regions[1]
    rows = next((v for v in branch.outputs if v.dtype.is_floating), ids)
    if any(usual.results[v.index].const is None for v in branch.outputs if v not in (ids, rows)):
        return None  # The only other output is the dense shape.
    outer = dict(zip(usual.params, branch.region_inputs))
    division, listed = maker(usual.results[rows.index], "RealDiv"), usual.results[ids.index]
    lookup = division.inputs[1].node if division else None
    widening = maker(listed, "Cast")
    if not (division and lookup and gathers_rows(lookup)):
        return None
    if lookup.inputs[1] is not (widening.inputs[0] if widening else listed):
        return None
    own_ids, dividend, divisor = map(
        outer.get, (lookup.inputs[1], division.inputs[0], lookup.inputs[0])
    )
    if not (own_ids and dividend and divisor and own_ids.is_static and own_ids.rank == 1):
        return None
    fits = divisor.shape == table.shape and dividend.shape == own_ids.sizes + table.sizes[1:]
    if not (fits and _finds_zeros(branch.inputs[0], divisor)):
        return None
    return _Division(branch, ids, rows, own_ids, dividend, divisor)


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


def _update_if_rare(b: Builder, branch: Node, users: list[Node]) -> None:
    """Adds a branch that runs the union and all its users, or else nothing."""
    made = {value for node in (branch, *users) for value in node.outputs}
    read = dict.fromkeys(value for node in users for value in node.inputs if value not in made)
    rare, operands = branch.regions[0].copy(), [value for value in read if value.const is None]
    inner, given = Builder(rare.nodes), dict(zip(branch.outputs, rare.results))
    given |= {v: v.like() if v.const is None else inner.const(v.const, v.dtype) for v in read}
    rare.params += [given[value] for value in operands]
    rare.results = []
    _copy(inner, users, given)
    nothing = Graph([value.like() for value in rare.params], name="no_zero_divisor")
    attrs = {"Tcond": branch.inputs[0].dtype, RARE: _ASSUMPTION}
    b.add("If", [*branch.inputs, *operands], attrs, [], (rare, nothing))


def _copy(b: Builder, nodes: list[Node], given: dict[Value, Value]) -> dict[Value, Value]:
    """Builds the ops again on other operands, and returns what stands for each value."""
    for node in nodes:
        inputs = [given.get(value, value) for value in node.inputs]
        given.update(zip(node.outputs, b.at(node).emit(node.op, inputs, node.attrs)))
    return given
