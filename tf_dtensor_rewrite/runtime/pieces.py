"""The plain variables, one for each local device, that hold the blocks of a sharded variable."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.runtime.locks import VariableLock
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec


@dataclasses.dataclass(frozen=True)
class VariablePieces:
    """What stands behind the handle of a sharded variable.

    Attributes:
        handles: One for each local device. Replicas that share memory have the same one.
        variable: A weak reference to the variable.
    """

    name: str
    spec: TensorSpec
    handles: Sequence[tf.Tensor]
    variable: Callable[[], Any]
    lock: VariableLock = dataclasses.field(default_factory=VariableLock)

    def read(self) -> ShardedTensor:
        """The value now, with all its blocks from one step."""
        operands = [[handle] for handle in self.handles]
        outputs = self.lock.read(tf_private.run_each, "ReadVariableOp", operands, self._attrs, 1)
        return ShardedTensor(self.spec, [block for (block,) in outputs])

    def write(self, blocks: Sequence[tf.Tensor], op: str = "AssignVariableOp") -> None:
        """Updates every piece with its own block now. Nothing sees or leaves that half done."""
        operands = [[self.handles[place], blocks[place]] for place in self.distinct_places()]
        self.lock.write(tf_private.run_each, op, operands, self._attrs, 0)

    def distinct_places(self) -> list[int]:
        """A place in `handles` for each piece, so that a shared one is updated only once."""
        return list({id(handle): place for place, handle in enumerate(self.handles)}.values())

    @property
    def _attrs(self) -> tuple[Any, ...]:
        return "dtype", self.spec.dtype.as_datatype_enum


def attach_pieces(handle: tf.Tensor, pieces: VariablePieces) -> None:
    """The link is weak: TensorFlow's traces keep a handle long after its variable has gone."""
    handle.sharded_pieces = weakref.ref(pieces)


def pieces_behind(tensor: tf.Tensor) -> VariablePieces | None:
    """The pieces for which a tensor stands, if it is the handle of a sharded variable."""
    return tensor.sharded_pieces() if hasattr(tensor, "sharded_pieces") else None
