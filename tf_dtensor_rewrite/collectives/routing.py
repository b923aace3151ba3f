"""The static plan of an exchange: which index ranges each device gets, and from whom.

A routing says, in global indices, which pieces of its operands make up a result. Intersecting the
pieces with the blocks gives each device just what it lacks.

Take `y = x[2:8]` on two devices, where x has 8 items in blocks of 4 and y has 6 in blocks of 3. The
routing has one piece, from 2:8 of x to 0:6 of y. The first device's block is y[0:3], or x[2:5]: it
takes 2:4 from its own block, and one item from the second device. That one's is x[5:8], its own.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.layouts import Axes, Layout, Shape
from tf_dtensor_rewrite.layouts.sizes import static_shape

Box = tuple[Any, ...]
"""A range of indices for each dimension; None takes all of one whose size is unknown.

If such a dimension is sharded, each device gets what lies in its own block of it.
"""


class Piece(NamedTuple):
    """`result[target] = operands[operand][source]`. In a routing, target ranges run forwards."""

    operand: int
    source: Box
    target: Box


class Transfer(NamedTuple):
    """The part of a piece that one device gets from one other, in their local indices."""

    sender: int
    piece: Piece


def everything(shape: Shape) -> Box:
    """The box of a whole tensor."""
    return tuple(None if size is None else range(size) for size in static_shape(shape))


@dataclasses.dataclass(frozen=True)
class Routing:
    """How a result is put together, with `fill` wherever no piece goes.

    Either the pieces do not overlap, or the first is all of the result and the others cover it.
    """

    sources: tuple[tuple[Layout, Shape], ...]
    layout: Layout
    shape: Shape
    pieces: tuple[Piece, ...]
    fill: Any = None

    @staticmethod
    def whole(source: Layout, target: Layout, shape: Shape) -> Routing:
        """Moves a tensor from one layout to another."""
        box = everything(shape)
        return Routing(((source, shape),), target, shape, (Piece(0, box, box),))

    @property
    def axes(self) -> Axes:
        """The axes that shard an operand."""
        return tuple(dict.fromkeys(axis for layout, _ in self.sources for axis in layout.axes))

    @property
    def is_static(self) -> bool:
        """Whether it is one plan for every call: no dimension of unknown size changes its axes."""
        return all(
            (layout.dims[dim], layout.mesh) == (self.layout.dims[dim], self.layout.mesh)
            for layout, shape in self.sources
            for dim, sizes in enumerate(zip(shape, self.shape))
            if None in sizes and (layout.dims[dim] or self.layout.dims[dim])
        )

    @property
    def crosses_meshes(self) -> bool:
        return any(layout.mesh != self.layout.mesh for layout, _ in self.sources)

    @property
    def excess(self) -> int:
        """How many more items the pieces have than the result: less than 0 if some are filled."""
        items = sum(math.prod(len(r) for r in p.target if r is not None) for p in self.pieces)
        return items - math.prod(size for size in self.shape if size is not None)

    def received(self) -> np.ndarray:
        """For each device of the result's mesh, how many items come from other devices."""
        return _received(self)

    def transfers(self, receiver: int) -> Iterator[Transfer]:
        """What a device of the result's mesh needs, and from whom. It prefers its own blocks."""
        bounds = [(low[receiver], high[receiver]) for low, high in _bounds(self.layout, self.shape)]
        own = [int(self.layout.mesh.index(axes)[receiver]) for axes in self.layout.dims]
        for operand, sources, targets in self.pieces:
            layout, shape = self.sources[operand]
            along = map(_divide, sources, targets, bounds, layout.local_shape(shape), own)
            for parts in itertools.product(*along):
                blocks, source, target = zip(*parts) if parts else ((), (), ())
                yield Transfer(
                    self._sender(layout, blocks, receiver), Piece(operand, source, target)
                )

    def _sender(self, layout: Layout, blocks: Sequence[int], receiver: int) -> int:
        """Picks among the holders of a block, so that they share the sending evenly."""
        block = int(np.ravel_multi_index(blocks, layout.counts)) if blocks else 0
        holders = _holders(layout)[block].tolist()
        if layout.mesh == self.layout.mesh:
            return holders[_replica_numbers(layout)[receiver]]
        own = _places(layout, self.layout)[receiver]
        if own in holders:
            return int(own)
        return holders[_earlier_receivers(self, layout, block, receiver) % len(holders)]

    def to_string(self) -> str:
        def box(ranges: Box) -> list[Any]:
            return [r if r is None else (r.start, r.stop, r.step) for r in ranges]

        sources = [(layout.to_string(), shape) for layout, shape in self.sources]
        pieces = [(p.operand, box(p.source), box(p.target)) for p in self.pieces]
        fill = self.fill if isinstance(self.fill, bytes | int | None) else str(self.fill)
        return repr((sources, self.layout.to_string(), self.shape, pieces, fill))

    @staticmethod
    def of(node: Node) -> Routing:
        """The routing of an exchange node, also one that was read from a GraphDef."""
        if isinstance(routing := node.attrs["_routing"], Routing):
            return routing
        sources, layout, shape, pieces, fill = ast.literal_eval(routing)

        def box(ranges: list[Any]) -> Box:
            return tuple(r and range(*r) for r in ranges)

        return Routing(
            tuple((Layout.from_string(text), sizes) for text, sizes in sources),
            Layout.from_string(layout),
            shape,
            tuple(Piece(operand, box(source), box(target)) for operand, source, target in pieces),
            (complex if "j" in fill else float)(fill) if isinstance(fill, str) else fill,
        )


def span(indices: range, low: Any, high: Any) -> tuple[Any, Any]:
    """The first and the past-the-last position in a range whose index lies in [low, high)."""
    start, step = indices.start, abs(indices.step)
    if indices.step > 0:
        first, last = -((start - low) // step), -((start - high) // step)
    else:
        first, last = (start - high) // step + 1, (start - low) // step + 1
    return tuple(np.minimum(np.maximum(n, 0), len(indices)) for n in (first, last))  # type: ignore[return-value]


def shift(indices: range, by: int) -> range:
    """The range moved by an offset. One with a single index gets a step of 1."""
    if len(indices) == 1:
        return range(indices.start + by, indices.start + by + 1)
    return range(indices.start + by, indices.stop + by, indices.step)


def _divide(
    source: range | None, target: range | None, bounds: tuple[int, int], step: int, own: int
) -> Iterator[tuple[int, range | None, range | None]]:
    """Along one dimension: each source block that a receiver needs, and the local indices."""
    if source is None or target is None:
        yield own, None, None
        return
    first, last = map(int, span(target, *bounds))
    while first < last:
        block = source[first] // step
        stop = min(last, int(span(source, block * step, (block + 1) * step)[1]))
        taken = slice(first, stop)
        yield block, shift(source[taken], -block * step), shift(target[taken], -int(bounds[0]))
        first = stop


@functools.lru_cache(maxsize=256)
def _bounds(layout: Layout, shape: Shape) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each dimension, where each device's block starts and ends, padding included."""
    places = map(layout.mesh.index, layout.dims)
    steps = (step or 0 for step in layout.local_shape(shape))
    return [(place * step, (place + 1) * step) for place, step in zip(places, steps)]


@functools.lru_cache(maxsize=1024)
def _received(routing: Routing) -> np.ndarray:
    """For each device, the items that it needs less those that it already holds."""
    total = np.zeros(routing.layout.mesh.size, np.int64)
    wanted = _bounds(routing.layout, routing.shape)
    for operand, sources, targets in routing.pieces:
        layout, shape = routing.sources[operand]
        places = _places(layout, routing.layout)
        needed, held = np.ones_like(total), (places >= 0).astype(np.int64)
        for source, target, want, (low, high) in zip(
            sources, targets, wanted, _bounds(layout, shape)
        ):
            if source is not None:
                first, last = span(target, *want)
                own_first, own_last = span(source, low[places], high[places])
                needed *= last - first
                held *= np.maximum(0, np.minimum(last, own_last) - np.maximum(first, own_first))
        total += needed - held
    return total


@functools.lru_cache(maxsize=256)
def _places(source: Layout, target: Layout) -> np.ndarray:
    """For each device of the target's mesh, its position in the source's, or -1."""
    if source.mesh == target.mesh:
        return np.arange(source.mesh.size)
    position = {device: index for index, device in enumerate(source.mesh.devices)}
    return np.array([position.get(d, -1) for d in target.mesh.devices or [""] * target.mesh.size])


@functools.lru_cache(maxsize=256)
def _holders(layout: Layout) -> np.ndarray:
    """For each block, the devices that hold it."""
    return layout.mesh.groups(layout.axes).T


@functools.lru_cache(maxsize=256)
def _replica_numbers(layout: Layout) -> np.ndarray:
    """For each device, its place among the holders of its block."""
    return layout.mesh.index(tuple(axis for axis in layout.mesh.axes if axis not in layout.axes))


def _earlier_receivers(routing: Routing, layout: Layout, block: int, receiver: int) -> int:
    """How many receivers before this one need some of a source block, on another mesh."""
    shape = next(sizes for source, sizes in routing.sources if source == layout)
    holder = _holders(layout)[block][0]
    overlaps = np.ones(receiver, bool)
    for (low, high), (start, stop) in zip(
        _bounds(layout, shape), _bounds(routing.layout, routing.shape)
    ):
        overlaps &= (start[:receiver] < high[holder]) & (stop[:receiver] > low[holder])
    return int(overlaps.sum())
