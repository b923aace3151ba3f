"""Variable: a tf.Variable that is held as one piece a device.

It also has a handle of the whole shape, which is never initialised. A partitioned function traces
that handle like any variable's, and the rewrite puts the pieces in its place. A SavedModel traces
it too, and gives it to a plain variable. Anywhere else, a read joins the pieces, unless it wants
only a few rows, and an assignment splits its value.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import blocks, checkpoint, sparse_reads
from tf_dtensor_rewrite.runtime.cluster.agreement import checked_equal, require_equal
from tf_dtensor_rewrite.runtime.context import is_partitioning
from tf_dtensor_rewrite.runtime.initial_value import initial_blocks
from tf_dtensor_rewrite.runtime.pieces import VariablePieces, attach_pieces
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.runtime.slots import shard_slots_of
from tf_dtensor_rewrite.runtime.sparse_updates import SPARSE_UPDATES, update_partitioned
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor
from tf_dtensor_rewrite.tf_private import BaseResourceVariable

_ASSIGNING = "assigning a variable"

_STATEFUL: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
"""The traces that have made a variable already. An optimizer makes thousands in one."""


class Variable(BaseResourceVariable):
    """A variable that lies in blocks on a mesh.

    Args:
        initial_value: A value, or a function that makes one. The function is itself partitioned,
            so that the whole never exists on one device. On an abstract mesh it is only traced.
        layout: How the variable lies.
        **options: As for tf.Variable: `constraint`, `synchronization`, `aggregation`.
    """

    _variable_call = None  # tf.Variable's metaclass would take `layout` for `trainable`.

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
        name = "/".join(filter(None, [tf.get_current_name_scope(), name or "Variable"]))
        if tf.inside_function() and (trace := tf.compat.v1.get_default_graph()) not in _STATEFUL:
            tf.Variable(0.0)  # Tells tf.function that this trace makes state, so it traces again.
            _STATEFUL.add(trace)
        with tf.init_scope(), tf_private.record.stop_recording():
            initial = initial_blocks(initial_value, Layout.convert(layout), dtype)
            pieces = _new_pieces(initial)
            handle = _new_handle(initial.dtype, initial.shape)
        super().__init__(
            trainable=trainable,
            shape=initial.shape,
            dtype=initial.dtype,
            handle=handle,
            handle_name=name,
            unique_id=f"{name}_{tf_private.tensor_id(handle)}",
            **options,
        )
        self._held = VariablePieces(name, initial.spec, pieces, weakref.ref(self))
        attach_pieces(handle, self._held)
        shard_slots_of(Variable)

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
        if tf.executing_eagerly():
            return self._held.read()
        pieces = map(self._piece, range(len(self._held.handles)))
        reads = [tf.raw_ops.ReadVariableOp(resource=piece, dtype=self.dtype) for piece in pieces]
        return ShardedTensor(self._held.spec, reads)

    def read_whole(self) -> tf.Tensor:
        """The present value, as an ordinary tensor."""
        return self.read_sharded().whole()

    def assign_blocks(
        self, padded: Sequence[tf.Tensor], op: str = "AssignVariableOp"
    ) -> tf.Operation | None:
        """Updates each of this process's devices with its own block."""
        if tf.executing_eagerly():
            self._held.write(padded, op)
            return None
        update, places = getattr(tf.raw_ops, op), self._held.distinct_places()
        with tf.control_dependencies(padded):  # If one block cannot be made, none is written.
            return tf.group([update(resource=self._piece(i), value=padded[i]) for i in places])

    def _piece(self, place: int) -> tf.Tensor:
        """The handle of one local device's piece, for a plain trace."""
        handle, variable = self._held.handles[place], self._held.variable
        if not tf_private.is_argument_of_trace(self.handle):
            return handle
        # A tf.function keeps its traces for good. This one must not keep the pieces with it.
        captured = tf_private.capture_at_call_time(
            lambda: variable()._held.handles[place],
            tf.TensorSpec([], tf.resource),
            key=("piece", tf_private.tensor_id(handle)),
        )
        block_shape = self.layout.local_shape(tuple(self.shape))
        tf_private.set_handle_content(captured, self.dtype, tf.TensorShape(block_shape))
        return captured

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if _is_traced_whole():
            return super()._read_variable_op()

        @tf.custom_gradient  # Tapes watch the handle, so the gradient goes there.
        def read(handle: tf.Tensor) -> Any:
            return self.read_whole(), lambda upstream: upstream

        tf_private.variable_accessed(self)
        return read(self.handle)

    def sparse_read(self, indices: Any, name: Any = None) -> tf.Tensor:
        if _is_traced_whole():
            return super().sparse_read(indices, name)
        if sparse_reads.is_worth_partitioning(self):
            return sparse_reads.read_rows(self, indices)
        return tf.gather(self.value(), indices, name=name)

    def gather_nd(self, indices: Any, name: Any = None) -> tf.Tensor:
        if _is_traced_whole():
            return super().gather_nd(indices, name)
        if sparse_reads.is_worth_partitioning(self):
            return sparse_reads.read_points(self, indices)
        return tf.gather_nd(self.value(), indices, name=name)

    def __getitem__(self, key: Any) -> tf.Tensor:
        plain = super().__getitem__
        is_sparse = sparse_reads.is_worth_partitioning(self)
        if not is_sparse or (part := sparse_reads.read_slice(self, key)) is None:
            return plain(key)
        part.assign = lambda value, name=None: plain(key).assign(value)
        return part

    def is_initialized(self, name: Any = None) -> tf.Tensor:
        return tf.constant(True)

    def assign(
        self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._update(super().assign, "AssignVariableOp", value, read_value)

    def assign_add(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._update(super().assign_add, "AssignAddVariableOp", delta, read_value)

    def assign_sub(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._update(super().assign_sub, "AssignSubVariableOp", delta, read_value)

    def _update(self, plain: Callable[..., Any], op: str, value: Any, read_value: bool) -> Any:
        if _is_traced_whole():
            return plain(value, read_value=read_value)
        with tf_private.record.stop_recording():
            done = self.assign_blocks(self._blocks_of(value), op)
        return self if read_value else done

    def _blocks_of(self, value: Any) -> Sequence[tf.Tensor]:
        self.layout.mesh.check_runnable()
        stays_sharded = isinstance(value, ShardedTensor | Variable) and tf.executing_eagerly()
        if not stays_sharded:
            value = tf.convert_to_tensor(value, self.dtype)
        if not self.shape.is_compatible_with(value.shape) or value.dtype != self.dtype:
            raise ValueError(
                f"Cannot assign a {value.dtype.name} value of shape {value.shape} to the variable "
                f"{self.name!r}, which is {self.dtype.name} of shape {self.shape}."
            )
        if stays_sharded:  # In a cluster, a process must not assign on its own.
            require_equal([], self.layout, _ASSIGNING)
        if tf.executing_eagerly():  # `shard` sees that all processes give one value.
            return shard(value, self.layout).blocks
        if not value.shape.is_fully_defined():
            value = tf.ensure_shape(value, self.shape)
        value = checked_equal(value, self.layout, _ASSIGNING)
        return blocks.split(value, self.layout, tuple(self.shape))

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        return {"VARIABLE_VALUE": functools.partial(checkpoint.saveable, self)}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        """For wrappers that delegate to this, such as a keras.Variable."""
        return self.assign(restored_tensors["VARIABLE_VALUE"], read_value=False)

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """The snapshot that an asynchronous checkpoint writes. It stays sharded."""
        if self in object_map:
            object_map[self].assign(self)
        else:
            object_map[self] = self._constructor()(self)

    def __tf_tracing_type__(self, context: Any) -> Any:
        spec = super().__tf_tracing_type__(context)
        # The trace uses these pieces, or at least watches this variable: no other may share it.
        if not tf_private.in_save_context():
            spec.alias_id = -1 - tf_private.tensor_id(self.handle)  # TensorFlow's count from 0.
            context.add_placeholder(spec.alias_id, self)
        return spec

    def _constructor(self) -> Callable[[Any], Variable]:
        return functools.partial(
            Variable,
            layout=self.layout,
            name=self._held.name,
            trainable=self.trainable,
            constraint=self.constraint,
            synchronization=self.synchronization,
            aggregation=self.aggregation,
        )

    def __deepcopy__(self, memo: dict[Any, Any]) -> Variable:
        return self._constructor()(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._constructor(), (self.read_value(),)

    def __repr__(self) -> str:
        return (
            f"Variable({self.name!r}, shape={self.shape}, dtype={self.dtype.name}, {self.layout})"
        )


def _is_traced_whole() -> bool:
    """Whether the handle will come to stand for the variable in the graph being traced."""
    return not tf.executing_eagerly() and (is_partitioning() or tf_private.in_save_context())


def _new_pieces(initial: ShardedTensor) -> list[tf.Tensor]:
    """A handle for each local device. Replicas that share memory share one, to update it once."""
    layout = initial.layout
    pieces: list[tf.Tensor] = []
    firsts = layout.first_holders()
    for device, block, first in zip(layout.mesh.local_devices, initial.blocks, firsts):
        if layout.mesh.shares_memory and first < len(pieces):
            pieces.append(pieces[first])
            continue
        with tf.device(device):
            pieces.append(_new_handle(initial.dtype, block.shape))
            tf.raw_ops.AssignVariableOp(resource=pieces[-1], value=block)
    return pieces


def _new_handle(dtype: tf.DType, shape: tf.TensorShape) -> tf.Tensor:
    handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=tf_private.ANONYMOUS)
    tf_private.set_handle_content(handle, dtype, shape)
    return handle


def _sparse_update(name: str) -> Callable[..., Any]:
    """A method that runs as a partitioned function, or in a plain trace on a whole copy."""
    plain = getattr(BaseResourceVariable, name)

    @functools.wraps(plain)
    def method(self: Variable, *args: Any, **kwargs: Any) -> Any:
        if _is_traced_whole():
            return plain(self, *args, **kwargs)
        if tf.executing_eagerly():
            update_partitioned(self, name, args, kwargs)
            return self
        handle = _new_handle(self.dtype, self.shape)
        whole = BaseResourceVariable(False, self.shape, self.dtype, handle)
        whole.assign(self)
        return self.assign(plain(whole, *args, **kwargs))

    return method


for _name in SPARSE_UPDATES:
    setattr(Variable, _name, _sparse_update(_name))
