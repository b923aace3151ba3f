"""Cuts a whole tensor into its devices' blocks, and joins them again, outside any program."""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.layouts import Layout, Shape


def local_devices(layout: Layout) -> list[str]:
    return [layout.mesh.devices[index] for index in layout.mesh.local]


def split(whole: tf.Tensor, layout: Layout, shape: Shape) -> list[tf.Tensor]:
    """The padded block of each local device. Replicas share one tensor, on the first of them."""
    boxes, local = layout.blocks(shape), layout.local_shape(shape)
    blocks: list[tf.Tensor] = []
    for index, first in zip(layout.mesh.local, layout.first_holders()):
        if first < len(blocks):
            blocks.append(blocks[first])
            continue
        sizes = [cut.stop - cut.start for cut in boxes[index]]
        block = (
            tf.slice(whole, [cut.start for cut in boxes[index]], sizes) if layout.axes else whole
        )
        for dim, size in enumerate(local):
            if sizes[dim] < size:
                padding = tf.zeros(
                    [*local[:dim], size - sizes[dim], *sizes[dim + 1 :]], whole.dtype
                )
                block = tf.concat([block, padding], dim)
        with tf.device(layout.mesh.devices[index]):
            blocks.append(tf.identity(block))
    return blocks


def trim(block: tf.Tensor, sizes: Sequence[int]) -> tf.Tensor:
    """A block without its padding."""
    return block if block.shape == sizes else tf.slice(block, [0] * len(sizes), sizes)


def join(blocks: Sequence[tf.Tensor], layout: Layout, shape: Shape) -> tf.Tensor:
    """The whole tensor, from the blocks of all devices."""
    parts = [blocks[device] for device in layout.mesh.groups(layout.axes)[0]]
    for dim, count in reversed(list(enumerate(layout.counts))):
        if count > 1:
            parts = [tf.concat(parts[i : i + count], dim) for i in range(0, len(parts), count)]
    return trim(parts[0], shape) if layout.axes else parts[0]
