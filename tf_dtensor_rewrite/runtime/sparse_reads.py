"""Reads a few rows or items of a sharded variable outside any function, without joining it.

Each read runs as a small partitioned function. Its indices are flattened, and padded to a power of
two with copies of the first, so that a few programs serve reads of all sizes.
"""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph.ir import item_size
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.resharding import relayout
from tf_dtensor_rewrite.runtime.sparse_updates import as_indices

_JOINED_BYTES = 1 << 20
"""A variable up to this size is joined in less time than it takes to call a program."""


def is_worth_partitioning(variable: Any) -> bool:
    """Whether a read had better take just its part of the variable.

    A process of a cluster that holds every block reads on its own, without waiting for the others.
    """
    layout, mesh = variable.layout, variable.layout.mesh
    if not (tf.executing_eagerly() and layout.axes and mesh.devices):
        return False
    if len(mesh.local) < mesh.size:
        return len(set(layout.first_holders())) < mesh.count(layout.axes)
    return bool(variable.shape.num_elements() * item_size(variable.dtype) > _JOINED_BYTES)


def read_rows(variable: Any, indices: Any) -> tf.Tensor:
    """`tf.gather(variable, indices)`."""
    ids = as_indices(indices)

    def gradient(upstream: tf.Tensor) -> tf.IndexedSlices:
        rows = tf.reshape(upstream, [tf.size(ids), *variable.shape[1:]])
        return tf.IndexedSlices(rows, tf.reshape(ids, [-1]), tf.constant(variable.shape))

    return _read(variable, tf.gather, ids, ids.shape, variable.shape[1:], gradient)


def read_points(variable: Any, indices: Any) -> tf.Tensor:
    """`tf.gather_nd(variable, indices)`."""
    points = as_indices(indices)

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        return tf.scatter_nd(points, upstream, tf.constant(variable.shape, points.dtype))

    item = variable.shape[points.shape[-1] :]
    return _read(variable, tf.gather_nd, points, points.shape[:-1], item, gradient)


def read_slice(variable: Any, key: Any) -> tf.Tensor | None:
    """`variable[key]`, or None unless the key starts with a number or a range of a few rows."""
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    try:
        rows = range(variable.shape[0])[
            first if isinstance(first, slice) else operator.index(first)
        ]
    except (TypeError, IndexError, ValueError):
        return None  # TensorFlow knows what else a key may be, and what to raise for a bad one.
    if isinstance(first, bool) or (isinstance(rows, range) and 2 * len(rows) > variable.shape[0]):
        return None
    ids = tf.constant(list(rows) if isinstance(rows, range) else [rows], tf.int64)

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        return tf.scatter_nd(ids[:, None], upstream, tf.constant(variable.shape, tf.int64))

    found = _read(variable, tf.gather, ids, ids.shape, variable.shape[1:], gradient)
    return found[(slice(None) if isinstance(rows, range) else 0, *rest)]


def _read(
    variable: Any,
    gather: Callable[..., tf.Tensor],
    indices: tf.Tensor,
    batch: tf.TensorShape,
    item: tf.TensorShape,
    gradient: Callable[[tf.Tensor], Any],
) -> tf.Tensor:
    """What `gather` gives for a batch of indices, as a tensor that tapes can follow."""
    found = tf.zeros(batch + item, variable.dtype)
    if count := batch.num_elements():
        with tf_private.record.stop_recording():
            flat = tf.reshape(indices, [count, *indices.shape[batch.rank :]])
            padding = tf.repeat(flat[:1], (1 << (count - 1).bit_length()) - count, 0)
            padded = tf.concat([flat, padding], 0)
            function = _function(gather, variable.layout.mesh, tuple(padded.shape), padded.dtype)
            found = tf.reshape(function(variable, padded).whole()[:count], found.shape)

    @tf.custom_gradient  # Tapes watch the handle, so the gradient goes there.
    def read(handle: tf.Tensor) -> Any:
        return found, gradient

    tf_private.variable_accessed(variable)
    return read(variable.handle)


@functools.lru_cache(maxsize=64)
def _function(gather: Callable[..., tf.Tensor], mesh: Mesh, *types: Hashable) -> Function:
    """One function for each type of indices, so that those not used for long are freed."""

    def read(variable: tf.Variable, indices: tf.Tensor) -> tf.Tensor:
        found = gather(variable, indices)
        return relayout(found, Layout.replicated(mesh, found.shape.rank))

    return Function(tf.function(read, autograph=False))
