"""Rules that let one axis shard both the rows of a table and the ids that name them.

An axis normally shards one factor of an op. For a lookup that means gathering everyone's ids, and
summing a result of the whole batch's size, which grows with the number of devices. An op with a
`RoutingRule` can instead send each id to its owner, by `collectives/dispatch.py`. The planner takes
that way where it moves less.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives.dispatch import Dispatch, Owners, round_bytes
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.graph.ir import item_size
from tf_dtensor_rewrite.layouts import Axes, Mesh
from tf_dtensor_rewrite.layouts.layout import block_size
from tf_dtensor_rewrite.rules.notation import Factors
from tf_dtensor_rewrite.rules.rule import Rule
from tf_dtensor_rewrite.rules.site import Site
from tf_dtensor_rewrite.targets.traits import traits_of

SORTING_BYTES, _SORTING_BYTES_AN_ID = 1 << 14, 64
"""What a dispatch counts in addition to its messages, for the forty small ops that it takes."""

_MEMORY_SPEEDUP = 10
"""How much faster than over a network bytes pass between the CPUs of one process. Sorting is no
faster there, so it counts as that many more bytes."""


@dataclasses.dataclass(frozen=True)
class Route:
    """How one assignment divides a table and its ids.

    Attributes:
        item_axes: Those that shard the ids.
        ids: How many each device has.
        row_bytes: The size of one device's part of a row.
    """

    owners: Owners
    item_axes: Axes
    ids: int
    row_bytes: int

    @property
    def is_routed(self) -> bool:
        return self.owners.count > 1

    @property
    def other_item_axes(self) -> Axes:
        """The axes along which devices have different ids, but the same rows."""
        return tuple(axis for axis in self.item_axes if axis not in self.owners.axes)

    def dispatch_bytes(self) -> float:
        """What the op's own all-to-alls cost."""
        if not self.is_routed:
            return 0
        sorting = SORTING_BYTES + _SORTING_BYTES_AN_ID * self.ids
        sorting *= _MEMORY_SPEEDUP if self.owners.mesh.shares_memory else 1
        return round_bytes(self.owners, self.ids, self.row_bytes) + sorting


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutingRule(Rule):
    """The rule of an op whose `lower` also takes assignments in which two factors share axes.

    Attributes:
        rows: The factor of the table's rows.
        items: Those of the ids.
        columns: Those of one row.
        traffic: The bytes that `lower` itself moves.
    """

    rows: str
    items: str
    columns: str
    dtype: tf.DType
    traffic: Callable[[Route], float] = Route.dispatch_bytes

    def route(self, factors: Factors, mesh: Mesh, axes: Mapping[str, Axes]) -> Route:
        def on_a_device(letters: str) -> int:
            blocks = (block_size(factors.sizes[f], mesh.count(axes.get(f, ()))) for f in letters)
            return math.prod(blocks)

        row_axes = axes.get(self.rows, ())
        item_axes = tuple(axis for factor in self.items for axis in axes.get(factor, ()))
        shared = tuple(axis for axis in row_axes if axis in item_axes)
        rows = factors.sizes[self.rows]
        owners = Owners(mesh, rows, row_axes, shared, id_dtype(mesh, rows))
        row_bytes = on_a_device(self.columns) * item_size(self.dtype)
        return Route(owners, item_axes, on_a_device(self.items), row_bytes)


def id_dtype(mesh: Mesh, rows: int) -> tf.DType:
    """The narrowest dtype for the ids of a table that the devices work on in their own memory."""
    return tf.int64 if rows >= 2**30 or traits_of(mesh).integer_bytes > 4 else tf.int32


def routing(rule: Rule, node: Node, rows: str, items: str, columns: str, **more: Any) -> Rule:
    """The same rule for an op whose `lower` can also route, which needs every size."""
    if not node.has_fixed_sizes:
        return rule
    dtype = node.inputs[0].content or node.inputs[0].dtype
    return RoutingRule(**vars(rule), rows=rows, items=items, columns=columns, dtype=dtype, **more)


def route_at(site: Site) -> Route | None:
    """None unless the op has a RoutingRule."""
    rule = site.rule
    return rule.route(site.factors, site.mesh, site.axes) if isinstance(rule, RoutingRule) else None


def dispatch_at(site: Site, route: Route, ids: Value, with_squares: bool = False) -> Dispatch:
    """The messages for a block of ids, taken as a vector."""
    used = {axis for axes in site.axes.values() for axis in axes}
    axes = tuple(axis for axis in site.mesh.axes if axis in used)
    return Dispatch.of(site.b, route.owners, site.b.reshape(ids, [ids.size]), axes, with_squares)
