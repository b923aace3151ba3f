"""Slides a window along sharded dimensions: the one mechanism under convolution and pooling.

Each device takes a run of the window's positions, and fetches the part of the image that the run
covers: its own block and a halo. The op then runs without padding of its own. For a result with an
item a position, the run is the device's block. For one shaped like the image, such as a gradient,
it is every position that touches the block, and what lies outside the block is cut off.

For example, take 8 items on two devices, and a window of 3 with SAME padding. The second device
owns positions 4-7, which cover items 3-8. It has 4-7, fetches item 3 from its neighbour, and fills
item 8 as padding. For the gradient, positions 3-8 touch its block. They cover items 2-9, of which
it keeps 4-7.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block, block_index
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.layouts import Axes
from tf_dtensor_rewrite.layouts.layout import block_size
from tf_dtensor_rewrite.rules.movement import pieces


class Spans(NamedTuple):
    """For each block along a dimension, `length` indices from its start. They may overlap."""

    starts: Sequence[int]
    length: int

    def moves(self, size: int) -> list[tuple[range, range]]:
        """Which of `size` items go where, when the spans are put side by side."""
        starts, length = self
        if all(b - a == length for a, b in itertools.pairwise(starts)):
            starts, length = starts[:1], length * len(starts)
        taken = [range(max(start, 0), min(start + length, size)) for start in starts]
        shifts = [block * length - start for block, start in enumerate(starts)]
        return [(r, range(r.start + by, r.stop + by)) for r, by in zip(taken, shifts) if r]


@dataclasses.dataclass(frozen=True)
class Window:
    """A window along one dimension.

    Attributes:
        size: The items of the image.
        positions: The places at which the window stops.
        width: From its first item to its last, dilation included.
        before: The padding in front of the image.
    """

    size: int
    positions: int
    width: int
    stride: int
    before: int

    @property
    def reach(self) -> int:
        """The width, and the gap to the next position if there is one."""
        return max(self.width, self.stride)

    def owned(self, count: int) -> Spans:
        """The positions in each of `count` blocks."""
        step = block_size(self.positions, count)
        return Spans([block * step for block in range(count)], step)

    def touching(self, count: int) -> Spans:
        """The positions that reach into each of `count` blocks of the image."""
        step = block_size(self.size, count)
        edges = [block * step + self.before for block in range(count + 1)]
        firsts = [(edge - self.reach) // self.stride + 1 for edge in edges[:-1]]
        stops = [(edge - 1) // self.stride + 1 for edge in edges[1:]]
        return Spans(firsts, max(stop - first for first, stop in zip(firsts, stops)))

    def covered(self, run: Spans) -> Spans:
        """The items of the image under some positions."""
        starts = [start * self.stride - self.before for start in run.starts]
        return Spans(starts, (run.length - 1) * self.stride + self.reach)

    def share_inside(self, b: Builder, run: Spans, axes: Axes) -> Value:
        """At each position of this device's run, the share of the window that is not padding."""
        first = own_entry(b, self.covered(run).starts, axes)
        starts = b.AddV2(b.Mul(b.iota(run.length), self.stride), first)
        inside = b.Sub(b.Minimum(b.AddV2(starts, self.width), self.size), b.Maximum(starts, 0))
        return b.RealDiv(b.cast(b.Maximum(inside, 1), tf.float64), self.width)


def fetch(b: Builder, block: Block, spans: Mapping[int, Spans], fill: Any = None) -> Value:
    """This device's spans of a tensor, with `fill` where they lie outside it."""
    moves = {dim: along.moves(block.shape[dim]) for dim, along in spans.items()}
    sizes = {dim: len(along.starts) * along.length for dim, along in spans.items()}
    shape = tuple(sizes.get(dim, size) for dim, size in enumerate(block.shape))
    return exchange(b, [block], pieces(block.shape, moves), block.layout, shape, fill).value


def crop(b: Builder, wide: Block, spans: Mapping[int, Spans]) -> Value:
    """Cuts this device's block out of a value that holds its spans."""
    value, layout, shape = wide
    local = layout.local_shape(shape)
    begin: list[Value | int] = [0] * len(shape)
    for dim, along in spans.items():
        margins = [block * local[dim] - start for block, start in enumerate(along.starts)]
        begin[dim] = own_entry(b, margins, layout.dims[dim])
    if value.shape == local:
        return value
    return b.Slice(value, b.Pack(begin), [-1 if size is None else size for size in local])


def own_entry(b: Builder, table: Sequence[int], axes: Axes) -> Value:
    """This device's entry in a table that has one for each block."""
    if len(set(table)) == 1:
        return b.const(table[0])
    return b.GatherV2(list(table), block_index(b, axes), 0)
