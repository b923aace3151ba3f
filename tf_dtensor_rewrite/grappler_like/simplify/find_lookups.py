"""Finds the lookups in sharded variables and their sparse updates, and writes them by the bag.

    rows = Gather(v, ids)                                   i = CheckIds(ids)
    y = Sum(rows, 1)                                   ->   y = PoolRows(Read(v), i)
    ScatterSub(v, Flat(ids), Mul(Flat(Tile(dy)), rate))     UpdateRows(v, i, Mul(dy, rate))

The ids are checked once, on the devices that have them. After that no update can fail, so the
updates of many tables need not wait for each other. `graph/lookup_ops.py` defines the ops.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.lookup_ops import PAIRED, POOL_ROWS, UPDATE_ROWS
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.sparse_division import split_sparse_divisions
from tf_dtensor_rewrite.grappler_like.simplify.sparse_gradients import parts_of_gradient
from tf_dtensor_rewrite.grappler_like.simplify.sparse_lookups import pool_sparse_lookups
from tf_dtensor_rewrite.grappler_like.simplify.sparse_squares import SquaredGradients
from tf_dtensor_rewrite.grappler_like.simplify.tables import POOLED_DTYPES, SCATTERS, Tables, maker
from tf_dtensor_rewrite.layouts import Mesh


def find_lookups(graph: Graph) -> Graph:
    _find(
        graph,
        {value: value.layout.mesh for value in graph.params if value.is_resource and value.layout},
    )
    return graph


def _find(graph: Graph, meshes: Mapping[Value, Mesh]) -> None:
    """Rewrites one graph, given the mesh of each sharded variable among its parameters."""
    for node in graph.nodes:
        for region in node.regions:
            pairs = zip(region.params, node.region_inputs)
            _find(region, {param: meshes[value] for param, value in pairs if value in meshes})
    tables = Tables(meshes)
    pool_sparse_lookups(graph, tables)
    if not any(tables.looked_up(node) or _is_update(tables, node) for node in graph.nodes):
        return
    divisors = split_sparse_divisions(graph, tables)
    squared = SquaredGradients((n for n in graph.nodes if _is_update(tables, n)), divisors)
    uses = graph.uses()
    bags = {node: bag for node in graph.nodes if (bag := _bag(node, tables, uses))}
    pooled = dict.fromkeys(lookup for lookup, _ in bags.values())
    tables.read_in_place(graph, [lookup.inputs[0] for lookup in pooled])

    def visit(b: Builder, node: Node) -> Sequence[Value] | None:
        if (table := tables.looked_up(node)) and (node.inputs[1].is_static or node in pooled):
            node.inputs[1] = tables.ids_to_read(b, table, node.inputs[1])
            node.attrs = node.attrs | {"Tindices": node.inputs[1].dtype}
        elif node in bags and (bag := _bag(node, tables, None)):
            return [_pool(b, node, tables, *bag)]
        elif _is_update(tables, node):
            _update(b, node, tables, divisors.get(node), squared)
            return []
        return None

    prune(rewrite_nodes(graph, visit, regions=False))


def _bag(
    node: Node, tables: Tables, uses: Mapping[Value, int] | None
) -> tuple[Node, Value | None] | None:
    """The lookup that a node sums over the last dimension of its ids, and the weights if any."""
    if node.op not in ("Sum", "Mean") or node.inputs[1].const is None:
        return None
    rows = node.inputs[0]
    product = maker(rows, "Mul")
    for term, weights in (product.inputs, product.inputs[::-1]) if product else [(rows, None)]:
        if not (term.node and tables.looked_up(term.node) and term.dtype in POOLED_DTYPES):
            continue
        ids = term.node.inputs[1]
        is_alone = uses is None or uses[term] == uses[rows] == 1
        axes = np.ravel(node.inputs[1].const) % max(rows.rank, 1)
        is_over_bags = ids.rank > 1 and axes.tolist() == [ids.rank - 1] and _has_sizes(node, ids)
        by_id = ids.dims + (1,) * (term.rank - ids.rank)
        if is_alone and is_over_bags and (weights is None or weights.dims == by_id):
            return term.node, weights
    return None


def _has_sizes(node: Node, ids: Value) -> bool:
    """Sizes may vary from call to call, except for the length by which a mean divides."""
    return None not in ids.dims and ids.size > 0 and (node.op == "Sum" or bool(ids.sizes[-1]))


def _pool(b: Builder, node: Node, tables: Tables, lookup: Node, weights: Value | None) -> Value:
    table, ids = lookup.inputs[:2]
    b.origin = lookup.origin
    dims = ids.symbolic and ids.dims[:-1] + table.sizes[1:]
    result = Value(table.dtype, ids.sizes[:-1] + table.sizes[1:], symbolic=dims)
    bags = tables.pool(b, POOL_ROWS, [table, ids, weights], result)
    b.origin = node.origin
    if node.op == "Mean":
        bags = b.RealDiv(bags, ids.sizes[-1])
        bags.symbolic = dims
    if node.attrs["keep_dims"]:
        bags = b.ExpandDims(bags, ids.rank - 1)
        bags.symbolic = node.output.symbolic
    return bags


def _is_update(tables: Tables, node: Node) -> bool:
    if node.op not in SCATTERS or not tables.handle(node.inputs[0]):
        return False
    table, ids, rows = node.inputs
    has_shapes = ids.rank > 0 and rows.shape == ids.sizes + table.sizes[1:] and ids.is_static
    return has_shapes and rows.dtype.is_floating


def _update(
    b: Builder, node: Node, tables: Tables, divisor: Value | None, squared: SquaredGradients
) -> None:
    table, one = node.inputs[0], b.const(1, node.inputs[2].dtype)
    paired = squared.of(b, node)
    parts = paired.parts if paired else parts_of_gradient(b, *node.inputs[1:])
    checked = [tables.checked(b, table, part.ids) for part in parts]
    attrs = {"T": one.dtype, "subtracts": node.op.endswith("Sub"), "squares": False}
    attrs |= {"squares": paired.squares, PAIRED: True} if paired else {}
    for ids, part in zip(checked, parts):
        factors = [part.weights or one, divisor or one, paired.scale if paired else one]
        b.add(UPDATE_ROWS, [table, ids, part.rows, *factors], attrs | {"Tindices": ids.dtype}, [])
