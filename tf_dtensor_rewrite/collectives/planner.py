"""The reshard planner: finds the collectives that take a tensor from one layout to another.

Layouts are the nodes of a graph, and these moves are its edges. `+x` marks a sum that is pending
over the axis x.

    all-gather       [x, -]      ->  [-, -]      the last axes of a dimension leave it
    all-scatter      [-, -]      ->  [x, -]      each device keeps its part, and nothing is sent
    all-to-all       [x, -]      ->  [-, x]      axes change dimension
    all-reduce       [-, -] +x   ->  [-, -]      a pending sum is taken
    reduce-scatter   [-, -] +x   ->  [x, -]      the same, and each device gets only its part
    exchange         any layout  ->  the target  devices send each other ranges of indices

An edge weighs as many elements as the busiest device receives, and Dijkstra's algorithm finds the
lightest route. For example, take an 8 by 8 matrix on the mesh x=2, y=2 from `[-, -] +x` to
`[y, x]`. An all-reduce followed by two all-scatters receives 64 elements. An all-scatter over y
followed by a reduce-scatter over x receives 16, and is chosen.

An exchange is a static plan, so a dimension of unknown size changes its axes only by the others.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.abstract import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_SCATTER,
    ALL_TO_ALL,
    REDUCE_SCATTER,
)
from tf_dtensor_rewrite.collectives.block import (
    Block,
    block_index,
    block_length,
    identity,
    lengthen,
    resize,
    window,
)
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.collectives.routing import Routing
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.graph.ops import EXCHANGE
from tf_dtensor_rewrite.layouts import Axes, Layout, Shape, block_size
from tf_dtensor_rewrite.layouts.sizes import Size, static_shape

# These break ties between routes that move as much. The shorter route wins, and a collective wins
# over an exchange, because the runtime's collectives know the network and an exchange does not.
_STEP_PENALTY, _EXCHANGE_PENALTY = 1e-3, 1e-2


class Step(NamedTuple):
    """One collective. Its axes leave dimension `join`, or stop being pending, and go to `split`.

    Attributes:
        layout: The layout afterwards.
        items: How many elements the busiest device receives.
    """

    op: str
    layout: Layout
    items: float
    axes: Axes = ()
    join: int | None = None
    split: int | None = None


@functools.lru_cache(maxsize=1 << 14)
def plan(source: Layout, target: Layout, shape: Shape) -> tuple[Step, ...]:
    """The steps that move the fewest elements. Sums pending in both layouts stay pending."""
    if source.mesh == target.mesh:
        target = target.with_pending(set(target.pending) & set(source.pending))
    ties = itertools.count()
    queue: list[tuple[float, int, Layout, tuple[Step, ...]]] = [(0, next(ties), source, ())]
    seen = set()
    while True:
        cost, _, layout, steps = heapq.heappop(queue)
        if layout == target:
            return steps
        if layout not in seen:
            seen.add(layout)
            for step in _steps(layout, target, shape):
                penalty = _EXCHANGE_PENALTY if step.op == EXCHANGE else _STEP_PENALTY
                entry = (cost + step.items + penalty, next(ties), step.layout, (*steps, step))
                heapq.heappush(queue, entry)


def reshard(b: Builder, block: Block, target: Layout) -> Block:
    """Adds the collectives that bring a block into a layout, on any mesh."""
    if block.layout == target:
        return block
    for step in plan(block.layout, target, static_shape(block.shape)):
        b.mesh = block.layout.mesh
        block = _take(b, block, step)
    b.mesh, value = target.mesh, block.value
    if axes := tuple(axis for axis in target.pending if axis not in block.layout.pending):
        # A value becomes a term of a sum by counting on one device only.
        is_first = b.Equal(block_index(b, axes), 0)
        value = b.SelectV2(is_first, value, identity("Add", value.dtype))
    return Block(value, target, block.shape)


def _steps(layout: Layout, target: Layout, shape: Shape) -> Iterator[Step]:
    """The moves that bring a layout nearer to the target."""
    mesh = layout.mesh
    items = math.prod(1 if size is None else size for size in layout.local_shape(shape))
    unsummed = tuple(axis for axis in layout.pending if axis not in target.pending)

    def step(
        op: str, axes: Axes, join: int | None = None, split: int | None = None
    ) -> Iterator[Step]:
        after, size = layout.with_pending(set(layout.pending) - set(axes)), float(items)
        if join is not None:
            kept = layout.dims[join][: -len(axes)]
            if not _nests(shape[join], mesh.count(kept), mesh.count(axes)):
                return
            after = after.with_dim(join, kept)
        if split is not None:
            if not _nests(shape[split], mesh.count(layout.dims[split]), mesh.count(axes)):
                return
            after = after.with_dim(split, layout.dims[split] + axes)
            if before := layout.local_shape(shape)[split]:
                size *= after.local_shape(shape)[split] * mesh.count(axes) / before
        yield Step(op, after, abstract.received(op, mesh.count(axes), size), axes, join, split)

    routing = Routing.whole(layout.with_pending(()), target.with_pending(()), shape)
    if unsummed:
        yield from step(ALL_REDUCE, unsummed)
    elif routing.is_static:
        yield Step(EXCHANGE, target, int(routing.received().max()))
    else:  # Gathering is then the way that is always open.
        for dim, held in enumerate(layout.dims):
            yield from step(ALL_GATHER, held, join=dim) if held else ()
    if mesh != target.mesh:
        return
    for dim, (held, wanted) in enumerate(zip(layout.dims, target.dims)):
        if wanted[: len(held)] != held:
            for count in range(1, len(held) + 1):
                yield from step(ALL_GATHER, held[-count:], join=dim)
            continue
        for end in range(len(held) + 1, len(wanted) + 1):
            axes = wanted[len(held) : end]
            if set(axes) <= set(unsummed):
                yield from step(REDUCE_SCATTER, axes, split=dim)
            elif set(axes).isdisjoint(layout.axes + layout.pending):
                yield from step(ALL_SCATTER, axes, split=dim)
            for other, others in enumerate(layout.dims):
                if others[-len(axes) :] == axes:
                    yield from step(ALL_TO_ALL, axes, join=other, split=dim)


def _nests(size: int | None, outer: int, inner: int) -> bool:
    """Whether each of `outer` blocks is made of `inner` finer ones. Uneven blocks may not be."""
    if outer == 1 or size is None:
        return outer == 1
    return block_size(size, outer) == block_size(size, outer * inner) * inner


def _take(b: Builder, block: Block, step: Step) -> Block:
    """Adds one step's ops. A dimension is padded before it is split, and trimmed once joined."""
    value, layout, shape = block
    if step.op == EXCHANGE:
        return exchange(
            b, [block], Routing.whole(layout, step.layout, shape).pieces, step.layout, shape
        )
    local, count = step.layout.local_shape(shape), layout.mesh.count(step.axes)
    if step.split is not None and local[step.split] is not None:
        value = resize(b, value, step.split, local[step.split] * count)
    elif step.split is not None:
        value, length = _padded(b, value, step.split, shape[step.split], count)
        if step.op == ALL_SCATTER:
            start = b.Mul(block_index(b, step.axes), length)
            return Block(window(b, value, step.split, start, length), step.layout, shape)
    if step.op == ALL_REDUCE:
        value = abstract.all_reduce(b, value, step.axes)
    elif step.op == REDUCE_SCATTER and step.split is not None:
        value = abstract.reduce_scatter(b, value, step.axes, step.split)
    else:
        value = abstract.move_axes(b, value, layout, step.axes, step.join, step.split)
    if step.join is not None and local[step.join] is not None:
        value = resize(b, value, step.join, local[step.join])
    elif step.join in layout.uneven_dims(shape):
        value = window(b, value, step.join, 0, b.size(shape[step.join]))
    return Block(value, step.layout, shape)


def _padded(b: Builder, whole: Value, dim: int, size: Size, count: int) -> tuple[Value, Value]:
    """A tensor with room for `count` blocks along a dimension that varies, and their length."""
    length = block_length(b, size, count)
    assert isinstance(length, Value)
    return lengthen(b, whole, dim, b.Sub(b.Mul(length, count), b.size(size))), length
