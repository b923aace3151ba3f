"""What Keras needs when a mesh spans processes: whole values in each, and the same data in all."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.devices import spans_processes
from tf_dtensor_rewrite.runtime.cluster.executable import shard_agreed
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
    if spans_processes(value.layout.mesh.devices):
        value = shard(value, value.layout.whole())
    return value.whole()


def agreed(nest: Any, mesh: Mesh, layout_of: Callable[[Shape], Layout | None]) -> Any:
    """The same tensors in every process: the leader's if they differ, as after a shuffle."""
    if not spans_processes(mesh.devices):
        return nest
    leaves = tf.nest.flatten(nest)
    dense = {
        place: tf.convert_to_tensor(leaf)
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, tf.Tensor | np.ndarray)
    }
    shapes = [tuple(tensor.shape) for tensor in dense.values()]
    layouts = [layout_of(shape) or Layout.replicated(mesh, len(shape)) for shape in shapes]
    for place, value in zip(dense, shard_agreed(list(dense.values()), layouts, "feeding Keras")):
        leaves[place] = value
    return tf.nest.pack_sequence_as(nest, leaves)
