"""The ops of `graph/lookup_ops.py`: bags of rows, and sparse updates of a table.

With the rows sharded, a bag is pooled by each owner of its rows, and the sum of those is pending.
Its gradient comes back as one row for the bag. That moves a row a bag to and from every device, so
on more devices than a bag has ids it is less to route each id, as `routes.py` lets the planner do.
"""

import dataclasses
import functools

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.block import Block, mask_padding
from tf_dtensor_rewrite.collectives.dispatch import Round, flattened
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.lookup_ops import (
    CHECK_IDS,
    PAIRED,
    POOL_ROWS,
    POOL_SEGMENTS,
    UPDATE_ROWS,
    UPDATE_SEGMENTS,
)
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules.indexing import checked, fetch_rows, local_indices
from tf_dtensor_rewrite.rules.notation import LETTERS
from tf_dtensor_rewrite.rules.routes import Route, RoutingRule, dispatch_at, route_at, routing
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site
from tf_dtensor_rewrite.targets.traits import traits_of


def _on_blocks(site: Site, changes: dict[int, Value], **attrs: bool) -> list[Value]:
    """As `Site.apply`, for an op of which TensorFlow cannot infer the shapes."""
    node = site.node
    inputs = [changes.get(index, value) for index, value in enumerate(site.inputs)]
    outputs = [Value(v.dtype, site.local_shape(index)) for index, v in enumerate(node.outputs)]
    return site.b.add(node.op, inputs, node.attrs | attrs, outputs).outputs


register_rule(
    CHECK_IDS, Rule("...->...", lower=lambda site: _on_blocks(site, {0: site.masked(0, 0)}))
)


def _letters(node: Node) -> tuple[str, str]:
    """The factors of the ids, and those of one row. The rows themselves are `R`."""
    table, ids = node.inputs[:2]
    return LETTERS[: ids.rank], LETTERS[ids.rank : ids.rank + table.rank - 1]


def _broadcast_term(value: Value, letters: str, sizes: tuple[int | None, ...]) -> str:
    """The term of an operand that has size 1 along the factors that it does not vary with."""
    pairs = zip(letters, value.sizes, sizes)
    return "".join("_" if size == 1 != full else letter for letter, size, full in pairs) or "*"


def _local_ids(site: Site, ids: Value) -> Value:
    """Ids counted from the start of this device's block. The op skips those outside it."""
    if "R" not in site.axes:
        return ids
    _, layout, shape = site.blocks[0]
    if 0 in layout.uneven_dims(shape):  # An id past the last row must not find the padding.
        ids = site.b.SelectV2(site.b.Less(ids, shape[0]), ids, -1)
    return site.b.Sub(ids, site.offset("R", ids.dtype))


def _pool_own_rows(site: Site) -> list[Value]:
    ids = _local_ids(site, site.masked(1, -1))
    return _on_blocks(site, {1: ids}, skips=site.node.attrs["skips"] or ids is not site.inputs[1])


@rule(POOL_ROWS)
def pool_rows(node: Node) -> Rule:
    (table, ids, weights), (items, columns) = node.inputs, _letters(node)
    weighted = _broadcast_term(weights, items + columns, ids.sizes + table.sizes[1:])

    def lower(site: Site) -> list[Value] | Value:
        if not ((route := route_at(site)) and route.is_routed):
            return _pool_own_rows(site)
        b, last = site.b, ids.rank - 1
        rows = fetch_rows(site, route, site.masked(1, 0))
        if weights.rank:
            rows = b.Mul(rows, site.inputs[2])
        _, layout, shape = site.blocks[1]
        block = Block(
            rows,
            Layout.of(site.mesh, layout.dims + ((),) * len(columns)),
            shape + rows.sizes[ids.rank :],
        )
        return b.Sum(mask_padding(b, block, 0, [last]), last)

    plain = Rule(f"R{columns},{items},{weighted}->{items[:-1]}{columns}", lower=lower)
    return routing(plain, node, "R", items, columns)


@rule(POOL_SEGMENTS)
def pool_segments(node: Node) -> Rule:
    columns = _letters(node)[1]
    return Rule(f"R{columns}->S{columns}", lower=_pool_own_segments)


def _pool_own_segments(site: Site) -> list[Value]:
    if "S" not in site.axes:
        return _pool_own_rows(site)
    b, (_, ids, _, segments, count) = site.b, site.inputs
    if traits_of(site.mesh).raises_on_bad_index:  # Only a negative segment is dropped in silence.
        segments = b.Minimum(segments, checked(b, b.Maximum(segments, 0), site.factors.sizes["S"]))
    local, is_own = local_indices(site, segments, "S", check=False)
    own = {1: _local_ids(site, b.SelectV2(is_own, ids, -1)), 3: b.SelectV2(is_own, local, -1)}
    own[4] = b.Sub(count, site.factors.sizes["S"] - site.local_shape()[0])
    return _on_blocks(site, own, skips=True)


@rule(UPDATE_SEGMENTS)
def update_segments(node: Node) -> Rule:
    columns = _letters(node)[1]

    def lower(site: Site) -> list[Value]:
        return _on_blocks(site, {1: _local_ids(site, site.inputs[1])})

    return Rule(f"R{columns},_,_{columns}->", lower=lower)


@rule(UPDATE_ROWS)
def update_rows(node: Node) -> Rule:
    """Whichever axes shard the ids, the op itself brings each update to the devices of its row."""
    (table, ids, rows, weights, divisor, _), (items, columns) = node.inputs, _letters(node)
    given = [
        _broadcast_term(v, items + columns, ids.sizes + table.sizes[1:]) for v in (rows, weights)
    ]
    terms = [f"R{columns}", items, *given, f"R{columns}" if divisor.rank else "*"]
    plain = Rule(f"{','.join(terms)}->", whole="" if node.has_fixed_sizes else items, lower=_update)
    bag = ids.size * table.size // max(table.sizes[0] * rows.size, 1)
    traffic = functools.partial(_update_bytes, bag=max(bag, 1))
    return routing(plain, node, "R", items, columns, traffic=traffic)


def _update_bytes(route: Route, bag: int) -> float:
    return min(_dense_bytes(route), _sparse_bytes(route, bag))


def _dense_bytes(route: Route) -> float:
    """To add the updates up into all the rows that a device can reach, and to reduce those."""
    owners, replicas = route.owners, route.owners.mesh.count(route.other_item_axes)
    scattered = abstract.received(abstract.REDUCE_SCATTER, owners.count, owners.reach)
    reduced = abstract.received(abstract.ALL_REDUCE, replicas, owners.block)
    return (scattered + reduced) * route.row_bytes


def _sparse_bytes(route: Route, bag: int) -> float:
    """To gather the updates of a block's replicas, a row for each bag, and then to route them."""
    replicas = route.owners.mesh.count(route.other_item_axes)
    own = route.ids * (route.owners.id_dtype.size + route.row_bytes / bag)
    joined = dataclasses.replace(route, ids=route.ids * replicas)
    return abstract.received(abstract.ALL_GATHER, replicas, own) + joined.dispatch_bytes()


def _update(site: Site) -> list[Value]:
    route, (rows, weights) = route_at(site), site.inputs[2:4]
    ids = site.masked(1, -1)
    if route is None or site.mesh.count(route.item_axes) == 1:
        return _on_blocks(site, {1: _local_ids(site, ids)})
    assert isinstance(site.rule, RoutingRule)
    if site.rule.traffic(route) == _dense_bytes(route):
        return _update_densely(site, route, ids)
    ids, rows, weights = (
        _from_replicas(site, route, index, value)
        for index, value in enumerate([ids, rows, weights], 1)
    )
    if not route.is_routed:
        return _on_blocks(site, {1: _local_ids(site, ids), 2: rows, 3: weights})
    _update_at_owners(site, route, ids, _for_each_id(site.b, ids, rows, weights))
    return []


def _update_at_owners(site: Site, route: Route, ids: Value, updates: Value) -> None:
    """Both of two paired updates send the same messages, which `share_lookups` then sends once."""
    b, (table, *_, divisor, scale) = site.b, site.inputs
    is_paired, squares = PAIRED in site.node.attrs, site.node.attrs["squares"]

    def apply(turn: Round, _: None, table: Value, sent: Value, *factors: Value) -> None:
        b, asked, rows = turn.b, turn.asked, turn.deliver(sent)
        if is_paired:
            asked, rows = turn.squares(rows) if squares else turn.sums(rows)
        attrs = site.node.attrs | {"Tindices": asked.dtype, "squares": False}
        b.add(UPDATE_ROWS, [table, asked, rows, b.const(1, rows.dtype), *factors], attrs, [])

    sent = b.concat([updates, b.Square(updates)], 0) if is_paired else updates
    dispatch_at(site, route, ids, with_squares=is_paired).run(b, apply, table, sent, divisor, scale)


def _from_replicas(site: Site, route: Route, operand: int, value: Value) -> Value:
    """An operand's block beside those of the devices that hold the same rows of the table."""
    for dim, axes in enumerate(site.blocks[operand].layout.dims):
        others = tuple(axis for axis in axes if axis in route.other_item_axes)
        value = abstract.all_gather(site.b, value, others, dim)
    return value


def _for_each_id(b: Builder, ids: Value, rows: Value, weights: Value) -> Value:
    return flattened(b, b.Mul(rows, weights) if weights.rank else rows, ids.sizes)


def _update_densely(site: Site, route: Route, ids: Value) -> list[Value]:
    """For a batch with more rows than the table."""
    b, owners, (table, _, rows, weights, divisor, scale) = site.b, route.owners, site.inputs
    keys = owners.keys(b, b.reshape(ids, [ids.size]))
    updates = _for_each_id(b, ids, rows, weights)
    updates = b.Square(updates) if site.node.attrs["squares"] else updates
    total = b.UnsortedSegmentSum(updates, keys, owners.reach)
    total = abstract.reduce_scatter(b, total, owners.group_axes, 0)
    total = abstract.all_reduce(b, total, route.other_item_axes)
    if scale.tolist() != 1:
        total = b.Mul(total, scale)
    if divisor.rank:
        total = b.DivNoNan(total, divisor)
    b.op(
        "AssignSubVariableOp" if site.node.attrs["subtracts"] else "AssignAddVariableOp",
        table,
        total,
    )
    return []
