"""Cuts a whole tensor into its devices' blocks, and joins them again, outside any program.

A whole tensor may not fit on one GPU, so the cutting and joining happen on the host.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.layouts.devices import is_gpu, own_host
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


def on_host() -> contextlib.AbstractContextManager[object]:
    """Runs eager ops on the host. Left to itself, TensorFlow would put them all on GPU:0."""
    return tf.device(own_host()) if tf.executing_eagerly() else contextlib.nullcontext()


def place(layout: Layout, shape: Shape, fetch: Callable[[Extent], tf.Tensor]) -> list[tf.Tensor]:
    """The padded block of each local device, where `fetch` gives each without its padding.

    Each GPU gets its own copy. Other replicas share one tensor, on the first of them.
    """
    mesh, local = layout.mesh, layout.local_shape(shape)
    wanted = extents(layout, shape)
    firsts: dict[Extent, tf.Tensor] = {}
    placed = []
    with on_host():
        for index in mesh.local:
            extent, device = wanted[index], mesh.devices[index]
            if extent not in firsts:
                block = firsts[extent] = _move(pad(fetch(extent), extent.sizes, local), device)
            else:
                block = _move(firsts[extent], device) if is_gpu(device) else firsts[extent]
            placed.append(block)
    return placed


def split(whole: tf.Tensor, layout: Layout, shape: Shape) -> list[tf.Tensor]:
    """The padded block of each local device, cut from the whole."""
    parts = {Extent((0,) * len(shape), shape): whole}
    with on_host():
        for dim, count in enumerate(layout.counts):
            if count > 1:  # One op for all the parts along a dimension: the cost is dispatch.
                parts = {e: p for part in parts.items() for e, p in _cut(*part, dim, count)}
    return place(layout, shape, parts.__getitem__)


def trim(block: tf.Tensor, sizes: Sequence[int]) -> tf.Tensor:
    """A block without its padding."""
    if block.shape == sizes:
        return block
    with on_host():
        for dim, size in enumerate(sizes):
            if size != block.shape[dim]:  # Unlike a slice, a split takes any rank.
                block = tf.split(block, [size, -1], dim)[0]
    return block


def join(blocks: Sequence[tf.Tensor], layout: Layout, shape: Shape) -> tf.Tensor:
    """The whole tensor, from the blocks of the local devices."""
    parts = [blocks[place] for place in _one_holder_each(layout)]
    if not layout.axes:
        return parts[0]
    with on_host():
        for dim, count in reversed(list(enumerate(layout.counts))):
            if count > 1:
                parts = [tf.concat(parts[i : i + count], dim) for i in range(0, len(parts), count)]
    return trim(parts[0], shape)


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
    """Cuts a part of a tensor into `count` smaller ones along a dimension."""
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
        return tf_private.share_with(block, device)
    with tf.device(device):
        return tf.identity(block)


def pad(block: tf.Tensor, sizes: Sequence[int], padded: Shape) -> tf.Tensor:
    """A block of these sizes, with zeros up to the padded shape."""
    for dim, size in enumerate(padded):
        if sizes[dim] < size:
            zeros = tf.zeros([*padded[:dim], size - sizes[dim], *sizes[dim + 1 :]], block.dtype)
            block = tf.concat([block, zeros], dim)
    return block
