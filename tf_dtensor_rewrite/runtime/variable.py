"""Variable: a tf.Variable that is held as one piece a device.

It has a handle of the whole shape that is never initialised. A partitioned function traces it like
any variable, and the rewrite puts the pieces in that handle's place. Anywhere else a read joins
the pieces and an assignment splits its value.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import tf_private
from tf_dtensor_rewrite.graph.tf_private import BaseResourceVariable
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.context import is_partitioning
from tf_dtensor_rewrite.runtime.function import function
from tf_dtensor_rewrite.runtime.resharding import relayout, shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.runtime.tracing import VariablePieces, attach_pieces


class Variable(BaseResourceVariable):
    """A variable that lies in blocks on a mesh.

    Args:
        initial_value: A value, or a function that makes one. The function is itself partitioned,
            so that the whole never exists on one device. On an abstract mesh it is only traced.
        layout: How the variable lies.
        **options: As for tf.Variable: `constraint`, `synchronization`, `aggregation`.
    """

    def __init__(
        self,
        initial_value: Any,
        layout: Layout,
        *,
        dtype: Any = None,
        name: str | None = None,
        trainable: bool | None = None,
        **options: Any,
    ) -> None:
        if tf.is_symbolic_tensor(initial_value):
            initial_value = _static(initial_value)
        with tf.init_scope(), tf_private.record.stop_recording():
            spec, initial = _initial(initial_value, Layout.convert(layout), dtype)
            pieces = []
            for device, block in zip(blocks.local_devices(spec.layout), initial):
                with tf.device(device):
                    pieces.append(_new_handle(spec.dtype, block.shape))
                    tf.raw_ops.AssignVariableOp(resource=pieces[-1], value=block)
            handle = _new_handle(spec.dtype, spec.shape)
        name = name or "Variable"
        super().__init__(
            trainable=trainable,
            shape=spec.shape,
            dtype=spec.dtype,
            handle=handle,
            handle_name=name,
            unique_id=f"{name}_{id(self)}",
            **options,
        )
        self._held = VariablePieces(name, spec, pieces, weakref.ref(self))
        attach_pieces(handle, self._held)

    @property
    def layout(self) -> Layout:
        return self._held.spec.layout

    @property
    def shards(self) -> list[tf.Tensor]:
        """This process's blocks in mesh order, without padding."""
        return self.read_sharded().shards

    def read_sharded(self) -> ShardedTensor:
        """The present value, as it lies."""
        self.layout.mesh.check_runnable()
        reads = [
            tf.raw_ops.ReadVariableOp(resource=h, dtype=self.dtype) for h in self._held.handles
        ]
        return ShardedTensor(self._held.spec, reads)

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if is_partitioning():
            return super()._read_variable_op()
        tf_private.variable_accessed(self)
        with tf_private.record.stop_recording():
            whole = self.read_sharded().whole()
        tf_private.record.record_operation("ReadVariableOp", [whole], [self.handle], lambda g: [g])
        return whole

    def _update(self, method: str, op: Callable[..., Any], value: Any, read_value: bool) -> Any:
        if is_partitioning():
            getattr(super(), method)(value, read_value=False)
        else:
            for handle, block in zip(self._held.handles, self._blocks_of(value)):
                op(resource=handle, value=block)
        return self if read_value else None

    def _blocks_of(self, value: Any) -> list[tf.Tensor]:
        stays_sharded = isinstance(value, ShardedTensor | Variable) and tf.executing_eagerly()
        if not stays_sharded:
            value = tf.convert_to_tensor(value, self.dtype)
        if not self.shape.is_compatible_with(value.shape) or value.dtype != self.dtype:
            raise ValueError(
                f"Cannot assign {value.dtype.name}{list(value.shape)} to the variable "
                f"{self.name!r}, which is {self.dtype.name}{list(self.shape)}."
            )
        self.layout.mesh.check_runnable()
        if stays_sharded:
            return list(shard(value, self.layout).blocks)
        return blocks.split(tf.ensure_shape(value, self.shape), self.layout, tuple(self.shape))

    def assign(
        self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._update("assign", tf.raw_ops.AssignVariableOp, value, read_value)

    def assign_add(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._update("assign_add", tf.raw_ops.AssignAddVariableOp, delta, read_value)

    def assign_sub(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._update("assign_sub", tf.raw_ops.AssignSubVariableOp, delta, read_value)

    def sparse_read(self, indices: Any, name: Any = None) -> tf.Tensor:
        return (
            super().sparse_read(indices) if is_partitioning() else tf.gather(self.value(), indices)
        )

    def gather_nd(self, indices: Any, name: Any = None) -> tf.Tensor:
        return (
            super().gather_nd(indices) if is_partitioning() else tf.gather_nd(self.value(), indices)
        )

    def is_initialized(self, name: Any = None) -> tf.Tensor:
        return tf.constant(True)

    def _lazy_read(self, op: Any) -> Variable:
        return self

    def __deepcopy__(self, memo: dict[Any, Any]) -> Variable:
        return Variable(self, self.layout, name=self._held.name, trainable=self.trainable)

    def __repr__(self) -> str:
        return (
            f"Variable({self.name!r}, shape={self.shape}, dtype={self.dtype.name}, {self.layout})"
        )


def _partition_method(name: str) -> None:
    """Makes a sparse update work eagerly, by running it as a partitioned function."""
    plain = getattr(BaseResourceVariable, name)

    @function
    def partitioned(variable: Variable, args: Any, kwargs: Any) -> None:
        plain(variable, *args, **kwargs)

    @functools.wraps(plain)
    def method(self: Variable, *args: Any, **kwargs: Any) -> Variable:
        if not tf.executing_eagerly() and not is_partitioning():
            raise UnsupportedError(
                f"{name} on the sharded variable {self.name!r} cannot run in a plain tf.function. "
                "Wrap the function in dr.function."
            )
        partitioned(self, args, kwargs)
        return self

    setattr(Variable, name, method)


for _name in vars(BaseResourceVariable):
    if "scatter" in _name or _name == "_strided_slice_assign":
        _partition_method(_name)


def _initial(value: Any, layout: Layout, dtype: Any) -> tuple[TensorSpec, list[tf.Tensor]]:
    """The type and the blocks of an initial value. On an abstract mesh there are no blocks."""
    if callable(value):
        make = function(
            lambda: relayout(tf.convert_to_tensor(value(), dtype), layout), mesh=layout.mesh
        )
        value = make() if layout.mesh.devices else make.result_specs()
    elif dtype is not None and getattr(value, "dtype", None) != tf.as_dtype(dtype):
        value = tf.convert_to_tensor(value, dtype)
    if not layout.mesh.devices:
        value = value if hasattr(value, "shape") else tf.convert_to_tensor(value)
        return TensorSpec(value.shape, value.dtype, layout), []
    sharded = shard(value, layout)
    return sharded.spec, list(sharded.blocks)


def _static(tensor: tf.Tensor) -> Any:
    if (value := tf.get_static_value(tensor)) is None:
        raise UnsupportedError(
            "A sharded variable made during a trace cannot start from a traced tensor. Pass a "
            "function that makes the value: dr.Variable(lambda: ..., layout)."
        )
    return value


def _new_handle(dtype: tf.DType, shape: tf.TensorShape) -> tf.Tensor:
    handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=tf_private.ANONYMOUS)
    tf_private.set_handle_content(handle, dtype, shape)
    return handle
