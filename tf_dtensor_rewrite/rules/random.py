"""Stateless random numbers. Each device makes its own part, and nothing is communicated.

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

from tf_dtensor_rewrite.collectives import planner
from tf_dtensor_rewrite.collectives.block import Block, offset, positions, resize
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules import philox
from tf_dtensor_rewrite.rules.rule import Rule, register_rule
from tf_dtensor_rewrite.rules.site import Site

MAX_CALLS = 16
"""The most runs of the stream that a device makes apart. Past that it makes what lies between."""

CHUNK = 1 << 20
"""Numbers that are made only to be cut are made about this many at a time, or a block's worth."""

MAX_WASTE = 7
"""How many numbers a CPU's kernel makes in the time that `philox.py` takes for one."""

PHILOX = 1


def _stateless(site: Site) -> Value:
    """Makes the runs of the stream that hold this device's block, and cuts off the rest."""
    b, layout, shape = site.b, site.layouts[0], site.node.output.sizes
    sharded = [dim for dim, count in enumerate(layout.counts) if count > 1]
    if not sharded or not all(shape):
        return planner.reshard(b, Block(site.apply()[0], layout.whole(), shape), layout).value

    # There is a run for each local index before `depth`. It is made of rows that start at the
    # next sharded dimension, `inner`, and from there on are wider than the block.
    local, strides = site.local_shape(), [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    depth = max((dim for dim in sharded if math.prod(local[:dim]) <= MAX_CALLS), default=0)
    inner = next((dim for dim in sharded if dim > depth), len(shape))
    rows, row = math.prod(local[depth:inner]), math.prod(shape[inner:])
    runs = [sum(map(math.prod, zip(index, strides))) for index in np.ndindex(*local[:depth])]
    if _is_uniform_float(site.node) and _is_wasteful(site, len(runs) * rows * row):
        return _uniform_by_position(site, strides)
    at_once = max(-(-max(CHUNK, math.prod(local)) // row), -(-rows * len(runs) // MAX_CALLS))
    chunks = itertools.product(runs, range(0, rows, at_once))
    calls = [(run + first * row, min(at_once, rows - first) * row) for run, first in chunks]

    outer = {dim: strides[dim] for dim in sharded if dim <= depth}
    target, parts = Layout.of(site.mesh, [(), *layout.dims[inner:]]), []
    for numbers in _take(site, outer, calls):
        if inner < len(shape):
            wide = b.reshape(numbers, (numbers.size // row, *shape[inner:]))
            numbers = planner.reshard(b, Block(wide, target.whole(), wide.sizes), target).value
        parts.append(numbers)
    return b.reshape(b.concat(parts, 0), local)


def _is_wasteful(site: Site, made: int) -> bool:
    """Whether that is too many numbers for one block. Devices that share memory share them."""
    kept = math.prod(site.local_shape())
    return made > max(CHUNK, MAX_WASTE * kept) and not site.mesh.shares_memory


def _is_uniform_float(node: Node) -> bool:
    """Other distributions use logarithms and sines, which ordinary ops would round otherwise."""
    is_uniform = node.op in ("StatelessRandomUniform", "StatelessRandomUniformV2")
    return is_uniform and node.output.dtype in philox.FLOATS


def _uniform_by_position(site: Site, strides: Sequence[int]) -> Value:
    """The number at position p of the stream comes from word p % 4 of counter p // 4."""
    b, layout, whole, local = site.b, site.layouts[0], site.node.output, site.local_shape()
    last = max(dim for dim, count in enumerate(layout.counts) if count > 1)
    length = math.prod(local[last:])  # Of each run of the stream.
    starts = b.Mul(offset(b, layout, whole.sizes, last, tf.int64), strides[last])
    for dim in range(last):
        indices = b.Reshape(positions(b, layout, whole.sizes, dim, tf.int64), [-1])
        starts = b.AddV2(b.Reshape(starts, [-1, 1]), b.Mul(indices, strides[dim]))
    starts = b.Reshape(starts, [-1, 1])

    # If a run may begin inside a counter, it is made three numbers longer and cut afterwards.
    is_aligned = all(step % 4 == 0 for step in (length, *strides[:last]))
    counters = -(-(length if is_aligned else length + 3) // 4)
    steps = b.AddV2(b.FloorDiv(starts, 4), b.iota(counters, dtype=tf.int64))
    _, key, counter, _ = _as_version_2(site)
    words = b.Pack(philox.words_after(b, key, counter, steps), axis=-1)
    numbers = philox.unit_float(b, b.reshape(words, [starts.size, 4 * counters]), whole.dtype)
    if not is_aligned:
        wanted = b.AddV2(b.cast(b.FloorMod(starts, 4), tf.int32), b.iota(length))
        numbers = b.GatherV2(numbers, wanted, 1, batch_dims=1)
    return b.reshape(numbers, local)


def _as_version_2(site: Site) -> tuple[str, Value, Value, list[Value]]:
    """The op that takes a key and a counter, those two, and its operands after them."""
    b, op = site.b, site.node.op
    if op.endswith("V2"):
        return op, site.inputs[1], site.inputs[2], site.inputs[3:]
    key, counter = b.StatelessRandomGetKeyCounter(site.inputs[1])
    return f"{op}V2", key, counter, [b.const(PHILOX), *site.inputs[2:]]


def _take(site: Site, strides: dict[int, int], calls: Sequence[tuple[int, int]]) -> Iterator[Value]:
    """For each start and length, that run of the stream, counted from the start of the block.

    Args:
        strides: For the dimensions that move the block's start, the numbers from index to index.
    """
    b, whole = site.b, site.node.output
    op, key, counter, others = _as_version_2(site)
    group = 2 if whole.dtype.size == 8 else 4  # The numbers that one counter gives.
    # A truncated normal rejects some, so it keeps 64 counters in reserve for each number.
    counters_a_group = 64 * group if "Truncated" in op else 1

    starts = b.const([start for start, _ in calls], tf.int64)
    for dim, stride in strides.items():
        first = offset(b, site.layouts[0], whole.sizes, dim, tf.int64)
        starts = b.AddV2(starts, b.Mul(first, stride))
    steps = [start for start, _ in calls] + [site.local_shape()[d] * n for d, n in strides.items()]
    spare = group - 1 if any(step % group for step in steps) else 0
    counters = _advanced(b, counter, b.Mul(b.FloorDiv(starts, group), counters_a_group))
    for call, (counter, (_, length)) in enumerate(zip(counters, calls)):
        numbers = b.op(op, [length + spare], key, counter, *others, dtype=whole.dtype)
        if spare:
            skipped = b.FloorMod(b.Slice(starts, [call], [1]), group)
            numbers = b.Slice(numbers, skipped, [length])
        yield numbers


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


register_rule(
    """StatelessRandomUniform StatelessRandomUniformInt StatelessRandomUniformFullInt
    StatelessRandomNormal StatelessTruncatedNormal StatelessRandomUniformV2
    StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 StatelessRandomNormalV2
    StatelessTruncatedNormalV2""",
    Rule("*->...", lower=_stateless),
)


# Keys and counters are a few words, which every device works out for itself.
register_rule("StatelessRandomGetKeyCounter RngReadAndSkip", "*->*")


def _multinomial(site: Site) -> Value:
    """The kernel's numbers depend on how it splits the batch among threads, and so on its size.

    Each device therefore repeats its block up to that size, and keeps its own rows of the result.
    A row's draws do not depend on what the other rows hold.
    """
    b, (logits, layout, shape) = site.b, site.blocks[0]
    batch = resize(b, b.Tile(logits, [layout.counts[0], 1]), 0, shape[0])
    (draws,) = site.apply({0: batch})
    whole = Block(draws, site.layouts[0].whole(), site.node.output.sizes)
    return planner.reshard(b, whole, site.layouts[0]).value


register_rule("StatelessMultinomial", Rule("b_->b_", lower=_multinomial))
