"""Runs each layer of a model on its stage, while a partitioned function is traced.

A layer's inputs and their masks are copied to its stage. So is a weight that lies on another one,
as a tied embedding does. The model's outputs end on the last stage, where the labels are.
"""

import collections
import contextvars
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_dtensor_rewrite.grappler_like.plan.assign_meshes import HANDOVER
from tf_dtensor_rewrite.keras import keras_private, weights
from tf_dtensor_rewrite.keras.parallel import Call, Staged
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.runtime.context import is_partitioning
from tf_dtensor_rewrite.runtime.patching import Method, setting, wrap
from tf_dtensor_rewrite.runtime.resharding import copy_to_mesh


class Observer:
    """Sees the calls of layers and the reads of weights in one run of a model. Changes neither."""

    def __init__(self) -> None:
        self._counts: collections.Counter[int] = collections.Counter()

    def identify(self, operation: keras.Operation) -> Call:
        self._counts[id(operation)] += 1
        return id(operation), self._counts[id(operation)] - 1

    def call(self, run: Method, operation: keras.Operation, args: Any, kwargs: Any) -> Any:
        return run(operation, *args, **kwargs)

    def read(self, weight: weights.Weight, value: tf.Tensor) -> tf.Tensor:
        return value

    def watch(self, run: Callable[[], Any]) -> Any:
        with setting(_observer, self), setting(weights.after_read, self.read):
            return run()


_observer = contextvars.ContextVar[Observer | None]("observer", default=None)


@functools.cache
def install() -> None:
    """Hooks the calls of all layers and operations. Only a process that uses stages needs that."""
    wrap(keras.Layer, "__call__", _call)
    wrap(keras.Operation, "__call__", _call_unless_layer)


def on_whole_mesh(function: Method, staged: Staged) -> Method:
    """The function with every layer on all stages, to which each weight is copied."""

    def on_all_stages(*args: Any, **kwargs: Any) -> Any:
        return Placer(staged, staged.mesh).watch(lambda: function(*args, **kwargs))

    return on_all_stages


def _call_unless_layer(original: Method, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(operation, keras.Layer):  # Its own `__call__` has been through the hook.
        return original(operation, *args, **kwargs)
    return _call(original, operation, *args, **kwargs)


def _call(original: Method, operation: keras.Operation, /, *args: Any, **kwargs: Any) -> Any:
    if observer := _observer.get():
        return observer.call(original, operation, args, kwargs)
    if not (isinstance(operation, keras.Layer) and is_partitioning()):
        return original(operation, *args, **kwargs)
    staged = weights.distribution_of(operation)
    if not (isinstance(staged, Staged) and staged.stage_of):
        return Observer().watch(lambda: original(operation, *args, **kwargs))
    placer = Placer(staged, staged.stages[0])
    args, kwargs = placer.move((args, kwargs), staged.stages[0])
    outputs = placer.watch(lambda: placer.call(original, operation, args, kwargs))
    return placer.move(outputs, staged.stages[-1])


class Placer(Observer):
    """Copies tensors to the stage that is running.

    Args:
        mesh: That of the first ops. If it is the whole mesh, all ops stay on it.
    """

    def __init__(self, staged: Staged, mesh: Mesh) -> None:
        super().__init__()
        self._staged, self._mesh = staged, mesh
        self._is_settled = mesh == staged.mesh  # Whether the calls inside this one stay put.
        self._copies: dict[tuple[Any, Mesh], tf.Tensor] = {}
        self._batch_size: int | None = None

    def call(self, run: Method, operation: keras.Operation, args: Any, kwargs: Any) -> Any:
        stage = self._staged.stage_of.get(self.identify(operation))
        if self._is_settled:
            return run(operation, *args, **kwargs)
        self._mesh, self._is_settled = stage or self._mesh, stage is not None
        args, kwargs = self.move((args, kwargs), self._mesh)
        outputs = run(operation, *args, **kwargs)
        for output in filter(_can_cross, keras.tree.flatten(outputs) if stage else ()):
            self._copies[output.ref(), self._mesh] = output
        self._is_settled = False
        return outputs

    def read(self, weight: weights.Weight, value: tf.Tensor) -> tf.Tensor:
        if weight.layout.mesh == self._mesh or not self._is_own(weight.layout.mesh):
            return value
        return copy_to_mesh(value, self._staged.on_stage(weight.layout, self._mesh))

    def _is_own(self, mesh: Mesh) -> bool:
        return mesh == self._staged.mesh or mesh in self._staged.stages

    def move(self, nest: Any, mesh: Mesh) -> Any:
        """The nest with its tensors on a mesh. The first tensor ever moved shows the batch size."""
        return keras.tree.map_structure(lambda x: self._copy(x, mesh) if _can_cross(x) else x, nest)

    def _copy(self, tensor: tf.Tensor, mesh: Mesh) -> tf.Tensor:
        if (tensor.ref(), mesh) not in self._copies:
            shape = tuple(tensor.shape)
            self._batch_size = self._batch_size or shape[0]
            layout = self._staged.batch_layout(shape) if shape[0] == self._batch_size else None
            layout = self._staged.on_stage(layout or Layout.replicated(mesh, len(shape)), mesh)
            with tf.name_scope(HANDOVER):
                copy = copy_to_mesh(tensor, layout)
            self._copies[tensor.ref(), mesh] = self._copies[copy.ref(), mesh] = copy
            if (mask := keras_private.get_keras_mask(tensor)) is not None:
                keras_private.set_keras_mask(copy, self.move(mask, mesh))
        return self._copies[tensor.ref(), mesh]


def _can_cross(item: Any) -> bool:
    """A scalar crosses by itself, and a constant such as a shape must stay one."""
    if not (tf.is_symbolic_tensor(item) and item.shape.is_fully_defined() and item.shape.rank):
        return False
    return item.op.type != "Const"
