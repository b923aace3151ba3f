"""Writes and reads a sharded variable's blocks as the slices of an ordinary checkpoint entry."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.layouts.devices import own_host
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.blocks import Extent
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.tf_private import SaveableObject, SaveSpec

# TensorFlow writes slices of these without complaint, and then cannot read them.
_UNSLICEABLE = (tf.float16, tf.uint16, tf.uint32, tf.uint64, tf.string)


def saveable(variable: Any, name: str) -> SaveableObject:
    """What stands for a sharded variable under one key of a checkpoint."""
    variable.layout.mesh.check_runnable()
    is_sliced = variable.layout.axes and variable.shape.num_elements()
    kind = _Slices if is_sliced and variable.dtype not in _UNSLICEABLE else _Whole
    return kind(variable, name)


class _Slices(SaveableObject):
    """One slice for each block that this process holds. Only a block's first holder writes it."""

    def __init__(self, variable: Any, name: str) -> None:
        self.variable, self.shape = variable, tuple(variable.shape)
        local = variable.layout.mesh.local
        extents = blocks.extents(variable.layout, self.shape)
        first_holders: dict[Extent, int] = {}
        for position, extent in enumerate(extents):
            first_holders.setdefault(extent, position)
        held = dict.fromkeys(extents[position] for position in local)
        self.extents = [extent for extent in held if all(extent.sizes)]
        specs = []
        for extent in self.extents:
            read: Callable[[], tf.Tensor | None] = _nothing
            if first_holders[extent] in local:
                read = functools.partial(self._read, local.index(first_holders[extent]), extent)
            info = tf.Variable.SaveSliceInfo(name, self.shape, extent.begin, extent.sizes)
            specs.append(SaveSpec(read, info.spec, name, variable.dtype, own_host()))
        self._blocks: Sequence[tf.Tensor] = ()
        super().__init__(variable, specs, name)

    def _read(self, place: int, extent: Extent) -> tf.Tensor:
        # All blocks are read at once, so that they are of one step even if another thread trains.
        if not self._blocks:
            self._blocks = self.variable.read_sharded().blocks
        return blocks.trim(self._blocks[place], extent.sizes)

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> Any:
        variable, restored = self.variable, dict(zip(self.extents, restored_tensors))

        def fetch(extent: Extent) -> tf.Tensor:
            return restored[extent] if all(extent.sizes) else tf.zeros(extent.sizes, variable.dtype)

        return variable.assign_blocks(blocks.place(variable.layout, self.shape, fetch))


class _Whole(SaveableObject):
    """The variable in one piece, written by the process of the mesh's first device."""

    def __init__(self, variable: Any, name: str) -> None:
        self.variable = variable
        super().__init__(
            variable, [SaveSpec(self._read, "", name, variable.dtype, own_host())], name
        )

    def _read(self) -> tf.Tensor | None:
        value, mesh = self.variable.read_sharded(), self.variable.layout.mesh
        if len(mesh.local) < mesh.size:
            value = shard(value, value.layout.whole())
        return value.whole() if 0 in mesh.local else None

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> Any:
        return self.variable.assign(restored_tensors[0], read_value=False)


def _nothing() -> None:
    """A spec that reads as None is left out of a save, but is still restored."""
