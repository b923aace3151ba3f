"""Puts the markers of `graph/per_device.py` into a trace, and gives them their gradients.

Each device's copy of a value counts as a variable of its own, even where all copies are equal. The
gradient of a marker is then its transpose:

    enter           leave, with a sum over the axes along which the block was copied
    leave           enter, divided by the number of copies that stand for one block
    all_reduce      all_reduce
    all_gather      reduce_scatter, and the other way round
    all_to_all      all_to_all, with its two dimensions swapped
    permute         permute, with each pair reversed

Some of those sums add equal values, as when the result of an all-reduce is returned replicated.
Expansion knows which, and multiplies instead of communicating.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import attrs
from tf_dtensor_rewrite.graph.per_device import TRACED, Marker
from tf_dtensor_rewrite.graph.shapes import shape_of
from tf_dtensor_rewrite.layouts import Mesh

_GRADIENT = "PerDeviceTranspose"
_TRANSPOSES = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


def current_mesh() -> Mesh | None:
    """The mesh of the `per_device` call that is being traced, if there is one."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and not hasattr(graph, "per_device_mesh"):
        graph = getattr(graph, "outer_graph", None)
    return graph and graph.per_device_mesh


def set_current_mesh(mesh: Mesh) -> None:
    """Marks the trace in progress, and with it those nested in it and those of its gradients."""
    tf.compat.v1.get_default_graph().per_device_mesh = mesh


@contextlib.contextmanager
def current_mesh_as(mesh: Mesh) -> Iterator[None]:
    set_current_mesh(mesh)
    try:
        yield
    finally:
        del tf.compat.v1.get_default_graph().per_device_mesh


# A tf.function that calls a collective has the mesh in its trace.
tf_private.keep_traces_apart(current_mesh)


def mark(marker: Marker, x: tf.Tensor | None = None, name: str = "") -> tf.Tensor:
    """The result of a marker's op.

    No op can be registered from Python, so a call to Python stands in, as the stock op that may
    return any shape. Its token names no function, so it can never run by mistake.
    """
    inputs, dtype = ([], tf.int32) if x is None else ([_in_trace(x)], x.dtype)
    shape = marker.result_shape(() if x is None else shape_of(x.shape))

    def stand_in() -> tf.Tensor:
        options = {"token": "dr.per_device", "Tout": [dtype], "name": name or marker.kind}
        return tf.raw_ops.PyFuncStateless(input=inputs, **options)[0]

    result = _with_transpose(marker, stand_in)
    return result if shape is None else tf.ensure_shape(result, shape)


def captured(x: tf.Tensor, mesh: Mesh) -> tf.Tensor:
    """A tensor or a variable's handle that all devices use. Its gradient is the sum of theirs."""
    x = _in_trace(x)
    result = _with_transpose(Marker("enter", mesh), lambda: tf.raw_ops.Identity(input=x))
    tf_private.copy_handle_data(x, result)
    return result


def _in_trace(x: tf.Tensor) -> tf.Tensor:
    """Captures a tensor from further out while tapes still record, so that they can follow it."""
    return tf.compat.v1.get_default_graph().capture(x)


def _with_transpose(marker: Marker, make: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Makes an op whose gradient is the marker's, both for tapes and for `tf.gradients`."""
    override = dict.fromkeys(["Identity", "PyFuncStateless"], _GRADIENT)
    graph = tf.compat.v1.get_default_graph()
    with tf_private.record.stop_recording(), graph.gradient_override_map(override):
        result = make()
    tf_private.set_attr(result, TRACED, attrs.encode(marker))
    op = result.op
    tf_private.record.record_operation(_GRADIENT, [result], [*op.inputs], lambda g: _back(op, g))
    return result


@tf.RegisterGradient(_GRADIENT)
def _back(op: tf.Operation, upstream: Any) -> list[tf.Tensor | None]:
    if upstream is None or not op.inputs:
        return [None] * len(op.inputs)
    marker = Marker.from_string(op.get_attr(TRACED).decode())
    upstream = tf.convert_to_tensor(upstream)
    return [_transpose(marker, op.inputs[0], op.outputs[0], upstream)]


def _transpose(marker: Marker, x: tf.Tensor, y: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    if marker.kind == "enter":
        return mark(dataclasses.replace(marker, kind="leave", axes=marker.replica_axes), dy)
    if marker.kind == "leave":
        copies = marker.mesh.count(set(marker.replica_axes) - set(marker.axes))
        dy = tf.identity_n([dy, y])[0]  # So y is checked even if only its gradient is returned.
        block = mark(Marker("enter", marker.mesh, dims=marker.dims), dy)
        return block if copies == 1 else block / copies
    if marker.reduction in ("Max", "Min"):  # As in tf.reduce_max, equal winners share.
        total, has_won = dataclasses.replace(marker, reduction="Add"), tf.equal(x, y)
        winners = mark(total, tf.cast(has_won, dy.dtype))
        return tf.cast(has_won, dy.dtype) / winners * mark(total, dy)
    transposed = dataclasses.replace(
        marker,
        kind=_TRANSPOSES.get(marker.kind, marker.kind),
        join=marker.split,
        split=marker.join,
        pairs=tuple((destination, source) for source, destination in marker.pairs),
    )
    return mark(transposed, dy)
