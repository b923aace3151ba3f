"""Cuts a whole tensor into its devices' blocks, and joins them again, outside any program."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.layouts.layout import block_size


class Extent(NamedTuple):
    """Where a block lies in the whole tensor, without its padding."""

    begin: tuple[int, ...]
    sizes: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def extents(layout: Layout, shape: Shape) -> list[Extent]:
    """The extent of each device's block, in mesh order."""
    return [
        Extent(tuple(cut.start for cut in box), tuple(cut.stop - cut.start for cut in box))
        for box in layout.blocks(shape)
    ]


def place(layout: Layout, shape: Shape, fetch: Callable[[Extent], tf.Tensor]) -> list[tf.Tensor]:
    """The padded block of each local device. Replicas share one tensor, on the first of them."""
    mesh, local = layout.mesh, layout.local_shape(shape)
    wanted = extents(layout, shape)
    made: dict[Extent, tf.Tensor] = {}
    for index in mesh.local:
        if (extent := wanted[index]) not in made:
            made[extent] = _move(pad(fetch(extent), extent.sizes, local), mesh.devices[index])
    return [made[wanted[index]] for index in mesh.local]


def split(whole: tf.Tensor, layout: Layout, shape: Shape) -> list[tf.Tensor]:
    """The padded block of each local device, cut from the whole."""
    parts = {Extent((0,) * len(shape), shape): whole}
    for dim, count in enumerate(layout.counts):
        if count > 1:  # One op for all the parts along a dimension: the cost is dispatch.
            parts = {e: p for part in parts.items() for e, p in _cut(*part, dim, count)}
    return place(layout, shape, parts.__getitem__)


def trim(block: tf.Tensor, sizes: Sequence[int]) -> tf.Tensor:
    """A block without its padding."""
    return block if block.shape == sizes else tf.slice(block, [0] * len(sizes), sizes)


def join(blocks: Sequence[tf.Tensor], layout: Layout, shape: Shape) -> tf.Tensor:
    """The whole tensor, from the blocks of the local devices."""
    parts = [blocks[place] for place in _one_holder_each(layout)]
    for dim, count in reversed(list(enumerate(layout.counts))):
        if count > 1:
            parts = [tf.concat(parts[i : i + count], dim) for i in range(0, len(parts), count)]
    return trim(parts[0], shape) if layout.axes else parts[0]


@functools.lru_cache(maxsize=1024)
def _one_holder_each(layout: Layout) -> list[int]:
    """For each block, the place in `mesh.local` of the first device that holds it."""
    held = layout.mesh.index(layout.axes)[list(layout.mesh.local)].tolist()
    count = layout.mesh.count(layout.axes)
    if len(set(held)) < count:
        # Fetching the rest would hang unless every other process asked at the same moment.
        raise MeshError(
            f"This process holds {len(set(held))} of the {count} block(s) of a value in {layout}, "
            "so it cannot read the whole. Read its own blocks with `.shards`, or let every process "
            "call dr.copy_to_mesh(value, layout) with a replicated layout on a mesh of them all."
        )
    return [held.index(block) for block in range(count)]


def _cut(extent: Extent, value: tf.Tensor, dim: int, count: int) -> list[tuple[Extent, tf.Tensor]]:
    (begin, sizes), size = extent, extent.sizes[dim]
    edges = [min(size, index * block_size(size, count)) for index in range(count + 1)]
    spans = [(start, stop - start) for start, stop in itertools.pairwise(edges)]
    parts = tf.split(value, [n for _, n in spans] if size % count else count, dim)
    return [
        (Extent((*begin[:dim], at, *begin[dim + 1 :]), (*sizes[:dim], n, *sizes[dim + 1 :])), part)
        for (at, n), part in zip(spans, parts)
    ]


def _move(block: tf.Tensor, device: str) -> tf.Tensor:
    if ":CPU:" in device and tf.executing_eagerly():
        return block._copy(device_name=device)  # Shares the buffer, and dispatches no op.
    with tf.device(device):
        return tf.identity(block)


def pad(block: tf.Tensor, sizes: Sequence[int], padded: Shape) -> tf.Tensor:
    """A block of these sizes, with zeros up to the padded shape."""
    for dim, size in enumerate(padded):
        if sizes[dim] < size:
            zeros = tf.zeros([*padded[:dim], size - sizes[dim], *sizes[dim + 1 :]], block.dtype)
            block = tf.concat([block, zeros], dim)
    return block
