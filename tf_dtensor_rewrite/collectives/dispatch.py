"""Sends ids to the devices that own their rows, so that rows can travel by all-to-all.

A device sorts its ids, drops the repeats, and writes each into the next free slot of the message
for its owner. All messages have the same number of slots, the capacity, since collectives need
static shapes. Take 8 rows on 2 devices, and a capacity of 2:

    ids                  5  0  5  7  6
    round 0, to rows 0-3     [0, empty]
             to rows 4-7     [5, 6]
    round 1, to rows 4-7     [7, empty]
    tickets              2  0  2  6  3      4 slots for each earlier round, plus the slot

Each owner answers with the rows in the same slots, and an id's ticket says where its row is. A
gradient takes the same slots in the other direction, with those of repeated ids added up.

The capacity is such that uniformly random ids need one round in 99 calls of 100. Any further rounds
run in a loop, as often as the device with the fullest message needs, so the answer is exact
whatever the ids.

Adagrad needs the sum of the squares of an id's gradients too. The owner can square a single one
itself. Only a repeated id takes a second slot for that, so there are never more slots than ids.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.block import block_index
from tf_dtensor_rewrite.graph import Builder, Graph, Value
from tf_dtensor_rewrite.graph.trips import RARE
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh
from tf_dtensor_rewrite.layouts.layout import block_size

_OVERFLOW_CHANCE = 0.01

_SINGLE, _SUM, _SQUARES = _CONTENTS = range(3)
"""What a slot can hold where squares travel too. Its row r is then asked for as 3 * r + this."""

_ASSUMPTION = "Ids are taken to be uniformly random. Skewed ones take further rounds of all-to-all."


@dataclasses.dataclass(frozen=True)
class Owners:
    """Who holds the rows of a table, and which of them a device can reach.

    Attributes:
        axes: Those that shard the rows.
        group_axes: Those among them along which ids travel. The rows that lie elsewhere along the
            others are left to the devices there, which have the same ids.
    """

    mesh: Mesh
    rows: int
    axes: Axes
    group_axes: Axes
    id_dtype: tf.DType = tf.int32

    @property
    def count(self) -> int:
        """The devices in a group."""
        return self.mesh.count(self.group_axes)

    @property
    def block(self) -> int:
        """The rows on each device."""
        return block_size(self.rows, self.mesh.count(self.axes))

    @property
    def reach(self) -> int:
        """The rows in a group."""
        return self.count * self.block

    def most_slots(self, ids: int, with_squares: bool) -> int:
        """The slots that the ids for one owner can take at worst."""
        return min(ids, self.block * (2 if with_squares else 1))

    def capacity(self, ids: int, with_squares: bool = False) -> int:
        """The slots in each message, if every device has this many ids."""
        is_wanted = -math.expm1(ids * math.log1p(-1 / max(self.rows, 2)))
        is_single = ids / self.rows * (1 - is_wanted)
        each = 2 * is_wanted - is_single if with_squares else is_wanted
        slots = _poisson_bound(self.block * each, _OVERFLOW_CHANCE / self.count**2)
        return min(slots, self.most_slots(ids, with_squares))

    def keys(self, b: Builder, ids: Value) -> Value:
        """Each id's place in its group's blocks, side by side, or -1 if it is in none of them."""
        is_mine = b.LogicalAnd(b.GreaterEqual(ids, 0), b.Less(ids, self.rows))
        keys = b.cast(b.SelectV2(is_mine, ids, 0), self.id_dtype)
        if others := tuple(axis for axis in self.axes if axis not in self.group_axes):
            owner = b.FloorDiv(keys, self.block)
            group = b.GatherV2(self._places_along(others), owner, 0)
            is_mine = b.LogicalAnd(
                is_mine, b.Equal(group, b.cast(block_index(b, others), keys.dtype))
            )
            start = b.GatherV2(self._places_along(self.group_axes) * self.block, owner, 0)
            keys = b.AddV2(start, b.FloorMod(keys, self.block))
        return b.SelectV2(is_mine, keys, -1)

    def _places_along(self, axes: Axes) -> np.ndarray:
        """For each block of the table, the place of its devices along some axes."""
        places = np.zeros(self.mesh.count(self.axes), self.id_dtype.as_numpy_dtype)
        places[self.mesh.index(self.axes)] = self.mesh.index(axes)
        return places


@functools.lru_cache(maxsize=1024)
def _poisson_bound(mean: float, chance: float) -> int:
    """The least number that a Poisson count exceeds with at most this chance."""
    mean = max(mean, 1e-9)

    def tail(bound: int) -> float:
        """Its terms fall at least as fast as those of a geometric series."""
        first = math.exp((bound + 1) * math.log(mean) - mean - math.lgamma(bound + 2))
        return first / (1 - mean / (bound + 2))

    return next(bound for bound in itertools.count(math.ceil(mean)) if tail(bound) <= chance)


class Round(NamedTuple):
    """One exchange of messages, as one device sees it.

    Attributes:
        slots: For each of its own ids, the slot in this round, or -1.
        asked: For each slot of the messages that it received, a row of its block, or -1.
    """

    b: Builder
    owners: Owners
    slots: Value
    asked: Value

    def fetch(self, rows: Value) -> Value:
        """Answers with the rows that were `asked`. Returns a row for each id, arbitrary at -1."""
        b = self.b
        return b.GatherV2(_swap(b, self.owners, rows), b.Maximum(self.slots, 0), 0)

    def deliver(self, rows: Value) -> Value:
        """Sends a row for each id. Returns the sums that arrive for the rows that were `asked`."""
        sums = self.b.UnsortedSegmentSum(rows, self.slots, self.asked.size)
        return _swap(self.b, self.owners, sums)

    def sums(self, delivered: Value) -> tuple[Value, Value]:
        """Of slots that hold squares too, the row of each sum or else -1, and the sums."""
        return self._rows_without(_SQUARES), delivered

    def squares(self, delivered: Value) -> tuple[Value, Value]:
        """The same for the sums of squares."""
        b, column = self.b, [self.asked.size, *[1] * (delivered.rank - 1)]
        is_single = b.reshape(b.Equal(b.FloorMod(self.asked, len(_CONTENTS)), _SINGLE), column)
        return self._rows_without(_SUM), b.SelectV2(is_single, b.Square(delivered), delivered)

    def _rows_without(self, content: int) -> Value:
        b, count = self.b, len(_CONTENTS)
        is_other = b.NotEqual(b.FloorMod(self.asked, count), content)
        return b.SelectV2(is_other, b.FloorDiv(self.asked, count), -1)


Step = Callable[..., Value | None]
"""`step(round, result, *operands)` builds one round, given the result so far or else None."""


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """The messages for one device's ids.

    Attributes:
        axes: All along which the devices differ in their ids or their rows.
        rows: For each id, its row in its owner's block.
        tickets: For each id, its round and its slot, or -1 if the group does not have its row.
        rounds: How many the fullest message of any device needs, or None if one always does.
    """

    owners: Owners
    axes: Axes
    capacity: int
    rows: Value
    tickets: Value
    rounds: Value | None

    @staticmethod
    def of(
        b: Builder, owners: Owners, ids: Value, axes: Axes, with_squares: bool = False
    ) -> "Dispatch":
        """Gives out the slots for a vector of ids.

        Args:
            with_squares: Whether what is delivered is a row for each id, and then their squares.
        """
        capacity, keys = owners.capacity(ids.size, with_squares), owners.keys(b, ids)
        # This is the only sort that every device has. It puts the last owner first, and -1 last.
        ordered, order = b.TopKV2(keys, ids.size)
        is_mine, edge = b.GreaterEqual(ordered, 0), b.const([-1], keys.dtype)
        owner = b.FloorDiv(b.Maximum(ordered, 0), owners.block)
        is_first = b.NotEqual(ordered, b.concat([edge, b.Slice(ordered, [0], [ids.size - 1])], 0))
        taken = b.cast(b.LogicalAnd(is_mine, is_first), keys.dtype)
        if with_squares:
            is_last = b.NotEqual(ordered, b.concat([b.Slice(ordered, [1], [-1]), edge], 0))
            is_repeated = b.LogicalAnd(is_mine, b.LogicalNot(b.LogicalAnd(is_first, is_last)))
            extra = b.cast(is_repeated, keys.dtype)
            taken = b.Mul(taken, b.AddV2(extra, 1))

        loads = _summed_at(b, owner, taken, owners.count)
        starts = b.Cumsum(loads, 0, exclusive=True, reverse=True)
        last_place = b.Sub(b.Cumsum(taken, 0), b.AddV2(b.GatherV2(starts, owner, 0), 1))

        def tickets_for(place: Value, has_one: Value) -> Value:
            message = b.AddV2(b.Mul(b.FloorDiv(place, capacity), owners.count), owner)
            tickets = b.AddV2(b.Mul(message, capacity), b.FloorMod(place, capacity))
            return _summed_at(b, order, b.SelectV2(has_one, tickets, -1), ids.size)

        rows = b.FloorMod(keys, owners.block)
        if with_squares:
            second, rows = tickets_for(last_place, is_repeated), b.Mul(rows, len(_CONTENTS))
            tickets = b.concat([tickets_for(b.Sub(last_place, extra), is_mine), second], 0)
            for_sums = b.SelectV2(b.Less(second, 0), b.AddV2(rows, _SINGLE), b.AddV2(rows, _SUM))
            rows = b.concat([for_sums, b.AddV2(rows, _SQUARES)], 0)
        else:
            tickets = tickets_for(last_place, is_mine)

        rounds = None
        if capacity < owners.most_slots(ids.size, with_squares):
            fullest = abstract.all_reduce(b, b.Max(loads, 0), axes, "Max")
            rounds = b.FloorDiv(b.AddV2(fullest, capacity - 1), capacity)
        return Dispatch(owners, axes, capacity, rows, tickets, rounds)

    def run(self, b: Builder, step: Step, *operands: Value) -> Value | None:
        """Builds the first round, and a loop for the others. Returns the last one's result."""
        first = self._round(b, b.const(0, self.tickets.dtype), self.rows, self.tickets)
        result = step(first, None, *operands)
        if self.rounds is None:
            return result
        carried = [result] if result else []
        counters = [b.const(1, self.rounds.dtype), self.rounds]
        blocks = [self.rows, self.tickets, *operands, *carried]

        def state() -> list[Value]:
            return [
                *(self._port(v, ()) for v in counters),
                *(self._port(v, self.axes) for v in blocks),
            ]

        cond, body = Graph(state(), name="ids_remain"), Graph(state(), name="further_round")
        inner = self._builder(b, cond)
        cond.results = [inner.Less(*cond.params[:2])]
        cond.results[0].layout = cond.params[0].layout
        inner, (number, _, rows, tickets, *given) = self._builder(b, body), body.params
        so_far = given.pop() if result else None
        updated = step(self._round(inner, number, rows, tickets), so_far, *given)
        body.results = [inner.AddV2(number, 1), *body.params[1:]]
        if updated:
            body.results[-1] = updated
        for value, param in zip(body.results, body.params):
            value.layout = param.layout
        abstract.explain(body.nodes, "more ids go to one device than a message holds")
        loop = b.add("While", counters + blocks, {RARE: _ASSUMPTION}, state(), (cond, body))
        return b.Identity(loop.outputs[-1]) if result else None

    def _round(self, b: Builder, number: Value, rows: Value, tickets: Value) -> Round:
        size = self.owners.count * self.capacity
        slots = tickets
        if self.rounds is not None:
            is_now = b.Equal(b.FloorDiv(tickets, size), number)
            slots = b.SelectV2(is_now, b.FloorMod(tickets, size), -1)
        # The ids without a slot are written in front of the first, and cut off.
        empty = b.Fill([size + 1], b.const(-1, rows.dtype))
        asking = b.TensorScatterUpdate(empty, b.ExpandDims(b.AddV2(slots, 1), 1), rows)
        asking = b.Slice(asking, [1], [size])
        return Round(b, self.owners, slots, _swap(b, self.owners, asking))

    def _port(self, value: Value, differs_along: Axes) -> Value:
        """A parameter of the loop, whose layout says which devices hold different values."""
        port = value.like()
        own = Layout.of(self.owners.mesh, ((),) * value.rank, differs_along)
        port.layout = value.layout if value.is_resource else own
        return port

    @staticmethod
    def _builder(outer: Builder, region: Graph) -> Builder:
        inner = Builder(region.nodes, outer.mesh)
        inner.origin = outer.origin
        return inner


def _summed_at(b: Builder, places: Value, numbers: Value, size: int) -> Value:
    """A segment sum, for which a GPU has no kernel if the numbers are int64."""
    return b.ScatterNd(b.ExpandDims(places, 1), numbers, [size])


def _swap(b: Builder, owners: Owners, messages: Value) -> Value:
    """Sends the i-th message to the i-th device. Returns those received, in the same shape."""
    matrix = b.reshape(messages, [owners.count, messages.size // owners.count])
    layout = Layout.of(owners.mesh, [(), owners.group_axes])
    moved = abstract.move_axes(b, matrix, layout, owners.group_axes, join=1, split=0)
    return b.reshape(moved, messages.sizes)


def round_bytes(owners: Owners, ids: int, row_bytes: int) -> int:
    """What a device receives in one round: an id and a row for each slot sent to it."""
    return (owners.count - 1) * owners.capacity(ids) * (owners.id_dtype.size + row_bytes)


def flattened(b: Builder, value: Value, leading: Sequence[int]) -> Value:
    """A row for each of the ids of this shape, from a value that broadcasts against them."""
    item = value.sizes[len(leading) :]
    if value.sizes[: len(leading)] != tuple(leading):
        value = b.BroadcastTo(value, [*leading, *item])
    return b.reshape(value, [math.prod(leading), *item])
