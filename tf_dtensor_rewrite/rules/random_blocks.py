"""Writes a block of stateless random numbers in TensorFlow's own ops.

An op's numbers are one stream, in row-major order. Philox turns a counter into a few of them, so a
device can start anywhere, and gets exactly the numbers that the whole op would have put there.

A block is a set of runs of the stream. For a [4, 8] result on two devices:

- With the rows sharded, the second block is the one run 16-31, which one call of the kernel makes.
- With the columns sharded, it is the runs 4-7, 12-15, 20-23 and 28-31, and takes four calls.
- With many more rows, that would be too many calls. The kernel then makes whole rows, and the
  device cuts out its columns. If that wastes too much, as under attention dropout on many devices,
  uniform numbers are computed from their positions by `philox.py`.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import resize
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import RANDOM_BLOCK
from tf_dtensor_rewrite.rules import philox

MAX_CALLS = 16
"""The most runs of the stream that a device makes apart. Past that it makes what lies between."""

CHUNK = 1 << 20
"""Numbers that are made only to be cut are made about this many at a time, or a block's worth."""

MAX_WASTE = 7
"""How many numbers a CPU's kernel makes in the time that `philox.py` takes for one."""


def open_random_blocks(graph: Graph) -> Graph:
    """Replaces every `RandomBlock` of a per-device program. In place."""

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op != RANDOM_BLOCK:
            return None
        numbers = _Stream(b, node).block()
        numbers.layout = node.output.layout
        return [numbers]

    has_blocks = any(node.op == RANDOM_BLOCK for node in graph.walk())
    return rewrite_nodes(graph, visit) if has_blocks else graph


class _Stream:
    """The numbers of a whole op, of which a `RandomBlock` wants some."""

    def __init__(self, b: Builder, node: Node) -> None:
        self.b, self.attrs, self.dtype = b, node.attrs, node.output.dtype
        self.shape, self.local = node.attrs["_shape"], node.output.sizes
        rank = len(self.shape)
        self.starts, (self.key, self.counter, *self.others) = node.inputs[:rank], node.inputs[rank:]
        self.strides = [math.prod(self.shape[dim + 1 :]) for dim in range(rank)]
        self.cut = [dim for dim, end in enumerate(node.attrs["_ends"]) if self.local[dim] < end]

    def block(self) -> Value:
        """Makes the runs of the stream that hold the block, and cuts off the rest."""
        b, shape, local = self.b, self.shape, self.local
        # There is a run for each local index before `depth`. It is made of rows that start at the
        # next dimension that is cut, `inner`, and from there on are wider than the block.
        depth = max((dim for dim in self.cut if math.prod(local[:dim]) <= MAX_CALLS), default=0)
        inner = next((dim for dim in self.cut if dim > depth), len(shape))
        rows, row = math.prod(local[depth:inner]), math.prod(shape[inner:])
        runs = [sum(map(math.prod, zip(i, self.strides))) for i in np.ndindex(*local[:depth])]
        if self._is_uniform_float() and self._is_wasteful(len(runs) * rows * row):
            return self._uniform_by_position()
        at_once = max(-(-max(CHUNK, math.prod(local)) // row), -(-rows * len(runs) // MAX_CALLS))
        chunks = itertools.product(runs, range(0, rows, at_once))
        calls = [(run + first * row, min(at_once, rows - first) * row) for run, first in chunks]
        made = self._take([dim for dim in self.cut if dim <= depth], calls)
        parts = [self._cut_rows(run, inner) if inner < len(shape) else run for run in made]
        return b.reshape(b.concat(parts, 0), local)

    def _cut_rows(self, numbers: Value, inner: int) -> Value:
        b, row = self.b, self.shape[inner:]
        rows = b.reshape(numbers, (numbers.size // math.prod(row), *row))
        for dim, end in enumerate(self.attrs["_ends"][inner:], 1):
            rows = resize(b, rows, dim, end)
        begin = b.Pack([b.const(0, tf.int64), *self.starts[inner:]])
        part = b.Slice(rows, begin, [rows.sizes[0], *self.local[inner:]])
        part.shape = (rows.sizes[0], *self.local[inner:])
        return part

    def _is_wasteful(self, made: int) -> bool:
        """Whether that is too many numbers for one block. Devices that share memory share them."""
        is_many = made > max(CHUNK, MAX_WASTE * math.prod(self.local))
        return is_many and not self.attrs["_shares_memory"]

    def _is_uniform_float(self) -> bool:
        """Other distributions use logarithms and sines, which other ops would round otherwise."""
        return self.attrs["_op"] == "StatelessRandomUniformV2" and self.dtype in philox.FLOATS

    def _uniform_by_position(self) -> Value:
        """The number at position p of the stream comes from word p % 4 of counter p // 4."""
        b, local, strides, last = self.b, self.local, self.strides, self.cut[-1]
        length = math.prod(local[last:])  # Of each run of the stream.
        starts = b.Mul(self.starts[last], strides[last])
        for dim in range(last):
            indices = b.AddV2(b.iota(local[dim], dtype=tf.int64), self.starts[dim])
            starts = b.AddV2(b.Reshape(starts, [-1, 1]), b.Mul(indices, strides[dim]))
        starts = b.Reshape(starts, [-1, 1])

        # If a run may begin inside a counter, it is made three numbers longer and cut afterwards.
        is_aligned = all(step % 4 == 0 for step in (length, self._step(last), *strides[:last]))
        counters = -(-(length if is_aligned else length + 3) // 4)
        steps = b.AddV2(b.FloorDiv(starts, 4), b.iota(counters, dtype=tf.int64))
        words = b.Pack(philox.words_after(b, self.key, self.counter, steps), axis=-1)
        numbers = philox.unit_float(b, b.reshape(words, [starts.size, 4 * counters]), self.dtype)
        if not is_aligned:
            wanted = b.AddV2(b.cast(b.FloorMod(starts, 4), tf.int32), b.iota(length))
            numbers = b.GatherV2(numbers, wanted, 1, batch_dims=1)
        return b.reshape(numbers, local)

    def _take(self, dims: Sequence[int], calls: Sequence[tuple[int, int]]) -> Iterator[Value]:
        """For each start and length, that run, counted from the block's start along some dims."""
        b, op = self.b, self.attrs["_op"]
        group = 2 if self.dtype.size == 8 else 4  # The numbers that one counter gives.
        # A truncated normal rejects some, so it keeps 64 counters in reserve for each number.
        counters_a_group = 64 * group if "Truncated" in op else 1

        starts = b.const([start for start, _ in calls], tf.int64)
        for dim in dims:
            starts = b.AddV2(starts, b.Mul(self.starts[dim], self.strides[dim]))
        steps = [start for start, _ in calls] + [self._step(dim) for dim in dims]
        spare = group - 1 if any(step % group for step in steps) else 0
        skips = b.Mul(b.FloorDiv(starts, group), counters_a_group)
        for call, (counter, (_, length)) in enumerate(
            zip(_advanced(b, self.counter, skips), calls)
        ):
            numbers = b.op(op, [length + spare], self.key, counter, *self.others, dtype=self.dtype)
            if spare:
                skipped = b.FloorMod(b.Slice(starts, [call], [1]), group)
                numbers = b.Slice(numbers, skipped, [length])
            yield numbers

    def _step(self, dim: int) -> int:
        """Along a dimension, every block starts at a multiple of this many numbers."""
        return int(self.attrs["_steps"][dim] * self.strides[dim])


def _advanced(b: Builder, counter: Value, skips: Value) -> list[Value]:
    """A 128-bit counter, low word first, plus each of some numbers."""
    fresh = counter.node is not None and counter.node.op == "StatelessRandomGetKeyCounter"
    if counter.shape != (2,):
        counter = b.Slice(counter, [0], [2])
    words = b.cast(b.Mul(b.ExpandDims(skips, 1), [1, 0]), tf.uint64)
    sums = b.AddV2(counter, words)
    if not fresh:  # The low word of a fresh counter is zero, and cannot overflow.
        sums = b.AddV2(sums, b.cast(b.ReverseV2(b.Less(sums, words), [1]), tf.uint64))
    return b.Unpack(sums, num=skips.size)
