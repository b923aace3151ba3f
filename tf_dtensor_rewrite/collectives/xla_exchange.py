"""Lowers an exchange to rounds of collective permutes, the same ops on every replica.

In a round each replica cuts one window out of its block, passes it to at most one other, and pastes
the one that it gets. The window's shape is fixed; where it is cut and pasted, and how much of it
counts, is looked up by replica id.

Take `x[1:]` on three replicas that hold two items each:

    replica        0        1        2
    holds          a b      c d      e f
    round 1        b .      d .      f .      each moves its own second item
    round 2        b c      d e      f .      1 sends to 0, and 2 sends to 1
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_dtensor_rewrite.collectives import xla
from tf_dtensor_rewrite.collectives.block import cut, filled, resize
from tf_dtensor_rewrite.collectives.routing import Piece, Routing
from tf_dtensor_rewrite.graph import Builder, Node, Value

_LEAST_FILL = 0.75
"""The share of a window that a transfer must fill, which bounds the bytes sent in vain."""


class _Move(NamedTuple):
    """A box of items that one replica gets from one other, by its first index on either side."""

    sender: int
    receiver: int
    source: tuple[int, ...]
    target: tuple[int, ...]
    counts: tuple[int, ...]


@dataclasses.dataclass
class _Round:
    """Moves that happen at once. Either each stays within its replica, or none does."""

    window: tuple[int, ...]
    is_local: bool
    sent: dict[int, _Move] = dataclasses.field(default_factory=dict)
    received: dict[int, _Move] = dataclasses.field(default_factory=dict)

    def admits(self, move: _Move) -> bool:
        """Whether both replicas are free in this round, and the move suits its window."""
        if self.is_local != (move.sender == move.receiver):
            return False
        if move.sender in self.sent or move.receiver in self.received:
            return False
        fills = self.is_local or math.prod(move.counts) >= _LEAST_FILL * math.prod(self.window)
        return fills and all(count <= size for count, size in zip(move.counts, self.window))


def exchange(b: Builder, node: Node) -> Value:
    routing, shape = Routing.of(node), node.output.sizes
    count = routing.layout.mesh.size
    result = filled(b, node.output, {}, 0 if routing.fill is None else routing.fill)
    for pieces in _sharing_rounds(routing):
        piece, block = pieces[0], node.inputs[pieces[0].operand]
        moves = [move for each in pieces for move in _moves(routing, each, block)]
        if backwards := [dim for dim, step in enumerate(_steps(piece.source)) if step < 0]:
            block = b.ReverseV2(block, backwards)
        for round_ in _rounds(moves):
            window = _cut(b, block, round_, [abs(step) for step in _steps(piece.source)], count)
            if not round_.is_local:
                window = xla.permute(b, window, [move[:2] for move in round_.sent.values()])
            result = _paste(b, result, window, round_, _steps(piece.target), count)
    return cut(b, result, {dim: range(size) for dim, size in enumerate(shape)})


def _sharing_rounds(routing: Routing) -> list[list[Piece]]:
    """Groups the pieces that can travel together, as the two of a ring do.

    If later pieces cover earlier ones, each goes by itself and in order.
    """
    if routing.excess > 0:
        return [[piece] for piece in routing.pieces]
    groups = collections.defaultdict(list)
    for piece in routing.pieces:
        kind = (piece.operand, *_steps(piece.source), *_steps(piece.target))
        groups[kind].append(piece)
    return list(groups.values())


def _steps(box: Sequence[range]) -> list[int]:
    return [indices.step if len(indices) > 1 else 1 for indices in box]


def _moves(routing: Routing, piece: Piece, block: Value) -> list[_Move]:
    """A piece's transfers. Where it runs backwards, indices count from the block's end."""
    alone = dataclasses.replace(routing, pieces=(piece,))
    moves = []
    for receiver in range(routing.layout.mesh.size):
        for sender, part in alone.transfers(receiver):
            along = zip(part.source, _steps(piece.source), block.sizes)
            source = tuple(r.start if step > 0 else size - 1 - r.start for r, step, size in along)
            target, counts = tuple(r.start for r in part.target), tuple(map(len, part.target))
            moves.append(_Move(sender, receiver, source, target, counts))
    return moves


def _rounds(moves: Sequence[_Move]) -> list[_Round]:
    """Gives each move, the largest first, to the first round that has room for it."""
    rounds: list[_Round] = []
    for move in sorted(moves, key=lambda move: -math.prod(move.counts)):
        round_ = next((each for each in rounds if each.admits(move)), None)
        if round_ is None:
            round_ = _Round(move.counts, is_local=move.sender == move.receiver)
            rounds.append(round_)
        round_.sent[move.sender] = round_.received[move.receiver] = move
    return rounds


def _cut(b: Builder, block: Value, round_: _Round, steps: Sequence[int], count: int) -> Value:
    """The window that the running replica sends. `count` is the number of replicas."""
    starts = _table({sender: move.source for sender, move in round_.sent.items()}, count)
    spans = _spans(round_, steps)
    window = xla.dynamic_slice(b, _with_room(b, block, starts, spans), starts, spans)
    return cut(b, window, {d: range(0, span, steps[d]) for d, span in enumerate(spans)})


def _paste(
    b: Builder, result: Value, window: Value, round_: _Round, steps: Sequence[int], count: int
) -> Value:
    """Writes the part of the window that the running replica is to get into its result."""
    moves, spans = round_.received, _spans(round_, steps)
    starts = _table({receiver: move.target for receiver, move in moves.items()}, count)
    result = _with_room(b, result, starts, spans)
    conditions = []
    if len(moves) < count:
        conditions.append(b.Equal(xla.lookup(b, [r in moves for r in range(count)]), 1))
    counts = _table({receiver: move.counts for receiver, move in moves.items()}, count)
    for dim, (span, step) in enumerate(zip(spans, steps)):
        if step == 1 and (counts[:, dim] == span).all():
            continue
        places = b.iota(span, dim, len(spans))
        conditions.append(b.Less(places, xla.lookup(b, counts[:, dim] * step)))
        if step > 1:  # Spreads the items out, and leaves what lies between them.
            window = b.GatherV2(window, b.FloorDiv(b.iota(span), step), dim)
            conditions.append(b.Equal(b.FloorMod(places, step), 0))
    if conditions:
        arrived = functools.reduce(b.LogicalAnd, conditions)
        window = b.SelectV2(arrived, window, xla.dynamic_slice(b, result, starts, spans))
    if window.shape == result.shape:
        return window
    return b.XlaDynamicUpdateSlice(result, window, xla.lookup(b, starts))


def _spans(round_: _Round, steps: Sequence[int]) -> list[int]:
    """How far a window reaches along each dimension when its items are spaced out."""
    return [(size - 1) * step + 1 for size, step in zip(round_.window, steps)]


def _table(rows: dict[int, tuple[int, ...]], count: int) -> np.ndarray:
    """A row for each replica. One that takes no part copies another's, which may save a lookup."""
    any_row = next(iter(rows.values()))
    return np.array([rows.get(replica, any_row) for replica in range(count)], np.int32)


def _with_room(b: Builder, value: Value, starts: np.ndarray, spans: Sequence[int]) -> Value:
    """Pads a value so that every window lies inside it: XLA would move one that does not."""
    for dim, end in enumerate((starts.max(0) + np.array(spans, np.int32)).tolist()):
        value = resize(b, value, dim, max(end, value.sizes[dim]))
    return value
