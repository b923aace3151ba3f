"""Deals with values that every process makes for itself, and that ought to be the same in all."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.layouts.devices import spans_processes
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.cluster.executable import leaders_value
from tf_dtensor_rewrite.runtime.cluster.fingerprints import fingerprint_tensors
from tf_dtensor_rewrite.runtime.cluster.roll_call import OWN_DATA_ADVICE, cluster, process_name
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec


def require_equal(values: Sequence[tf.Tensor | np.ndarray], layout: Layout, doing: str) -> None:
    """If a layout spans processes, all must call this, and with the same values."""
    if (other := _first_to_differ(values, layout, doing)) is not None:
        raise MeshError(
            f"When {doing}, {process_name(other)} has another value than the leader, but every "
            f"process must pass the same whole value. {OWN_DATA_ADVICE} Draw random values with "
            "the same seed in all, or inside dr.function."
        )


def checked_equal(value: tf.Tensor, layout: Layout, doing: str) -> tf.Tensor:
    """For a plain trace: the value, once `require_equal` has passed for it at run time."""
    if not spans_processes(layout.mesh.devices):
        return value
    passed = tf.py_function(lambda own: require_equal([own], layout, doing), [value], [])
    with tf.control_dependencies([passed]):
        return tf.identity(value)


def shard_leaders(whole: tf.Tensor, layout: Layout, doing: str) -> ShardedTensor:
    """Shards a value of which any process's will do, such as random weights: the leader's."""
    spec = TensorSpec(whole.shape, whole.dtype, layout)
    layout.mesh.check_runnable()
    if _first_to_differ([whole], layout, f"{doing} of {whole.dtype.name}") is not None:
        return leaders_value(whole, layout)
    return ShardedTensor(spec, blocks.split(whole, layout, tuple(whole.shape)))


def _first_to_differ(
    values: Sequence[tf.Tensor | np.ndarray], layout: Layout, doing: str
) -> str | None:
    """The host of the first process whose values are not the leader's."""
    if not spans_processes(layout.mesh.devices):
        return None
    fingerprints = cluster().meet(f"{doing} in {layout}", fingerprint_tensors(values))
    pairs = zip(cluster().hosts, fingerprints)
    return next((host for host, own in pairs if own != fingerprints[0]), None)
