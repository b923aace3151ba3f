"""What Keras needs when a mesh spans processes: whole values in each, and the same data in all."""

import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.keras import keras_private
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor
from tf_dtensor_rewrite.runtime.variable import Variable


class Weight(Variable):
    """A sharded variable that Keras can read whole, as it does to save a model or call it eagerly.

    Every process runs the same script, so they all come to such a read together.
    """

    def read_whole(self) -> tf.Tensor:
        return whole(self.read_sharded()) if tf.executing_eagerly() else super().read_whole()


def whole(value: ShardedTensor) -> tf.Tensor:
    """An ordinary tensor with all the values. If the mesh spans processes, all must ask."""
    if _spans_processes(value.layout.mesh):
        value = shard(value, value.layout.whole())
    return value.whole()


def check_alike(mesh: Mesh, variables: Sequence[keras.Variable], batch: Any) -> None:
    """Refuses to go on if the processes differ in what they all count as one value."""
    if not _spans_processes(mesh):
        return
    named = [(f"the variable {v.path!r}", keras_private.storage(v)) for v in variables]
    leaves = tf.nest.flatten(batch, expand_composites=True)
    named += [("the batch", leaf) for leaf in leaves if leaf is not None]
    sums = np.zeros((mesh.size, len(named)), np.int64)
    holders = []
    for column, (_, value) in enumerate(named):
        is_sharded = isinstance(value, Variable | ShardedTensor) and value.layout.mesh == mesh
        sums[list(mesh.local), column] = list(
            map(_checksum, value.shards if is_sharded else [value])
        )
        holders.append(mesh.index(value.layout.axes if is_sharded else ()))
    sums = whole(shard(sums, Layout([tuple(mesh.axes), None], mesh))).numpy()
    for (name, _), blocks, column in zip(named, holders, sums.T):
        if len(set(zip(blocks, column))) > len(set(blocks)):
            raise MeshError(
                f"The processes differ in {name}. Start each with the same "
                "keras.utils.set_random_seed(...), before making the model, and give each the "
                "same data: it takes its own part of every batch."
            )


def _spans_processes(mesh: Mesh) -> bool:
    return len(mesh.local) < len(mesh.devices)


def _checksum(value: Any) -> int:
    return zlib.crc32(tf.io.serialize_tensor(value).numpy())
