"""Turns what a variable may start from into its blocks."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.cluster.agreement import shard_leaders
from tf_dtensor_rewrite.runtime.function import function
from tf_dtensor_rewrite.runtime.resharding import copy_to_mesh, shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.targets.traits import traits_of


def initial_blocks(value: Any, layout: Layout, dtype: Any) -> ShardedTensor:
    """A variable's first value. On an abstract mesh it has a type but no blocks."""
    if tf.is_symbolic_tensor(value):
        return _computed(lambda: _lifted(value), layout, dtype)
    if callable(value):
        return _computed(value, layout, dtype)
    if not hasattr(value, "dtype") or (dtype is not None and value.dtype != tf.as_dtype(dtype)):
        with blocks.on_host():
            value = tf.convert_to_tensor(value, dtype)
    if not layout.mesh.devices:
        return ShardedTensor(TensorSpec(value.shape, value.dtype, layout), [])
    if isinstance(getattr(value, "layout", None), Layout):
        return shard(value, layout)
    with blocks.on_host():
        whole = tf.convert_to_tensor(value)
    return shard_leaders(whole, layout, "making a variable")


def _computed(make: Callable[[], Any], layout: Layout, dtype: Any) -> ShardedTensor:
    config = Config(collectives=traits_of(layout.mesh).collectives_for_one_call)

    @function(mesh=layout.mesh, config=config)
    @tf.function(autograph=False)
    def initial_value() -> tf.Tensor:
        with tf_private.eager_seeds():
            return copy_to_mesh(tf.convert_to_tensor(make(), dtype), layout)

    if not layout.mesh.devices:
        return ShardedTensor(initial_value.result_specs(), [])
    return initial_value()


def _lifted(tensor: tf.Tensor) -> tf.Tensor:
    try:
        return tf_private.recompute(tensor)
    except tf_private.UnliftableError:
        raise UnsupportedError(
            f"A sharded variable cannot start from {tensor.name!r}, which depends on an argument "
            "of the function being traced. Start it from zeros, and assign the value to it."
        ) from None
