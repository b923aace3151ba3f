"""Puts values on meshes and moves them: at once, or in a trace by marking the graph."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import annotations, attrs
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import blocks, composites
from tf_dtensor_rewrite.runtime.cluster.agreement import require_equal
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec

_spec = functools.lru_cache(maxsize=1024)(TensorSpec)


def shard(value: Any, layout: Layout) -> Any:
    """Cuts a tensor or an array into blocks, and puts each on its devices.

    A ragged or sparse tensor, or an ExtensionType, is sharded by row: see `composites.py`.
    In a cluster every process passes the same whole value. `from_local` takes a part instead.
    """
    layout = Layout.convert(layout)
    if _is_composite(value):
        return composites.placed(value, layout, shard)
    if not tf.executing_eagerly():
        return copy_to_mesh(value, layout)
    layout.mesh.check_runnable()
    if hasattr(value, "read_sharded") and not tf_private.record.could_possibly_record():
        value = value.read_sharded()
    if isinstance(getattr(value, "layout", None), Layout):
        layout.check_rank(tuple(value.shape))
        return (
            value
            if isinstance(value, ShardedTensor) and value.layout == layout
            else _mover(layout)(value)
        )
    if type(value) is np.ndarray and value.dtype.kind in "biufc":  # Only its blocks are copied.
        require_equal([value], layout, "sharding a value")
        spec = _spec(value.shape, value.dtype, layout)
        return ShardedTensor(
            spec, blocks.place(layout, value.shape, functools.partial(_cut, value))
        )
    with blocks.on_host():
        whole = tf.convert_to_tensor(value)
    require_equal([whole], layout, "sharding a value")
    spec = _spec(tuple(whole.shape), whole.dtype, layout)
    if tf_private.record.should_record_backprop([whole]):
        return _mover(layout)(whole)
    return ShardedTensor(spec, blocks.split(whole, layout, tuple(whole.shape)))


def _is_composite(value: Any) -> bool:
    return isinstance(value, composites.ShardedComposite) or composites.has_rows(value)


def _cut(array: np.ndarray, extent: blocks.Extent) -> tf.Tensor:
    box: list[Any] = [slice(start, start + size) for start, size in zip(*extent)]
    with blocks.on_host():
        return tf.constant(array[tuple(box)])


def relayout(x: Any, layout: Layout) -> Any:
    """Pins the layout of a value, on the mesh where it lies. Differentiable."""
    layout = Layout.convert(layout)
    if _is_composite(x):
        return composites.placed(x, layout, relayout)
    if not tf.executing_eagerly():
        return _mark(x, annotations.RELAYOUT, layout)
    if isinstance(held := getattr(x, "layout", None), Layout) and held.mesh != layout.mesh:
        raise MeshError(
            f"relayout cannot move a value from {held.mesh} to {layout.mesh}. Use "
            "dr.copy_to_mesh(value, layout)."
        )
    return shard(x, layout)


def copy_to_mesh(x: Any, layout: Layout) -> Any:
    """Moves a value to another mesh, in any layout. Its gradient flows back."""
    layout = Layout.convert(layout)
    if tf.executing_eagerly() or _is_composite(x):
        return shard(x, layout)
    return _copy(tf.convert_to_tensor(x), lambda source: _mark(source, annotations.COPY, layout))


def _copy(source: tf.Tensor, mark: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """A copy whose gradient is a copy back to where the source lies, and so on to any order."""

    def mark_like_source(upstream: tf.Tensor) -> tf.Tensor:
        back = tf.identity_n([upstream, source], name="copy_back")[0]
        tf_private.set_attr(back, annotations.COPY_LIKE, attrs.encode(True))
        return back

    @tf.custom_gradient
    def copy(value: tf.Tensor) -> Any:
        return mark(value), lambda upstream: _copy(tf.convert_to_tensor(upstream), mark_like_source)

    return copy(source)


def _mark(x: Any, attr: str, layout: Layout) -> tf.Tensor:
    """An Identity that carries a layout, so that the function still runs unpartitioned."""
    marked = tf.identity(tf.convert_to_tensor(x), name=attr.lstrip("_"))
    layout.check_rank(None if marked.shape.rank is None else tuple(marked.shape))
    tf_private.set_attr(marked, attr, attrs.encode(layout))
    return marked


@functools.lru_cache(maxsize=256)
def _mover(layout: Layout) -> Function:
    return Function(lambda value: copy_to_mesh(value, layout), any_size=True)
