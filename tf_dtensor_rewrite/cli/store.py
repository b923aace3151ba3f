"""Keeps all of one device's pieces of a converted model behind a single resource.

A plain `tf.saved_model.load` puts every tf.Variable on one device, but it leaves a resource on its
own. It also spends milliseconds on each object and function that it loads, and a tenth of one on
each op. So a device has one resource, its store, and a piece is kept in one of two ways:

- A piece that the model only reads is *packed*. A pack is an Optional: a list of tensors of any
  dtypes and shapes, which one op returns without copying any. The store is a variable that holds
  an Optional of all its packs.
- A piece that is updated, or whose handle goes into a loop, a branch or a gather, is a variable.
  It has no object: each function that needs it finds it by its name. TensorFlow's loader makes such
  names unique, so two loaded models share nothing.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.cli.boundary import HOST
from tf_dtensor_rewrite.cli.model import Feed, Source
from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.layouts import Shape

_PACK_SIZE = 16
"""TensorFlow's type inference takes time quadratic in the length of an Optional."""


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """One device's part of a variable."""

    name: str
    feed: Feed

    @property
    def dtype(self) -> tf.DType:
        return self.feed.source.value.content

    @property
    def shape(self) -> Shape | None:
        shape, layout = self.feed.source.value.shape, self.feed.source.layout
        return layout.local_shape(shape or ()) if layout else shape


class Store(tf_private.SavedResource):
    """The pieces of one device. With no device, the loader chooses one, and all pieces follow it.

    Args:
        initializer: A function that does nothing, shared by all stores. A resource must have one.

    Attributes:
        feed: What stands for its handle among the parameters of a converted graph.
    """

    def __init__(self, name: str, device: str, initializer: Any) -> None:
        super().__init__(device, initializer)
        self.name, self.device = name, device
        self.feed = Feed(Source(name, "capture", Value(tf.resource, (), tf.variant)))
        self.packed: list[Piece] = []
        self.variables: list[Piece] = []

    @property
    def packs(self) -> list[list[Piece]]:
        return [self.packed[i : i + _PACK_SIZE] for i in range(0, len(self.packed), _PACK_SIZE)]

    def create_handle(self) -> tf.Tensor:
        # The converter only needs a handle to trace with, and may lack the store's device.
        with tf.device("CPU:0" if tf.executing_eagerly() else self.device):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=self.name)
            if tf.inside_function():
                self._start_empty(handle)
        return handle

    def _start_empty(self, handle: tf.Tensor) -> None:
        """Gives each piece an empty value, since a restore reads them all to learn their dtypes.

        If the model is loaded and saved again, a session runs this at every call. So it must leave
        a store alone that has been filled.
        """

        def fill() -> None:
            pieces = self.packed + self.variables
            empty = {
                dtype: tf.raw_ops.PlaceholderWithDefault(input=tf.zeros([0], dtype), shape=None)
                for dtype in dict.fromkeys(piece.dtype for piece in pieces)
            }
            self.write(handle, {piece: empty[piece.dtype] for piece in pieces})

        tf.cond(tf.raw_ops.VarIsInitializedOp(resource=handle), lambda: None, fill)

    def read(self, handle: tf.Tensor) -> dict[Piece, tf.Tensor]:
        values: dict[Piece, tf.Tensor] = {}
        with self._beside(handle):
            content = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.variant)
            for pack, optional in zip(self.packs, _unpack(content, [tf.variant] * len(self.packs))):
                values |= zip(pack, _unpack(optional, [piece.dtype for piece in pack]))
            for piece in self.variables:
                values[piece] = tf.raw_ops.ReadVariableOp(resource=_find(piece), dtype=piece.dtype)
        return values

    def write(self, handle: tf.Tensor, values: Mapping[Piece, tf.Tensor]) -> None:
        with tf.device(HOST):  # One transfer then takes all the packs to the device.
            content = _pack([_pack([values[piece] for piece in pack]) for pack in self.packs])
        with self._beside(handle):
            tf.raw_ops.AssignVariableOp(resource=handle, value=content)
            for piece in self.variables:
                tf.raw_ops.AssignVariableOp(resource=_find(piece), value=values[piece])

    def destroy(self, handle: tf.Tensor) -> None:
        with self._beside(handle):
            for each in (handle, *map(_find, self.variables)):
                tf.raw_ops.DestroyResourceOp(resource=each)

    @contextlib.contextmanager
    def _beside(self, handle: tf.Tensor) -> Iterator[None]:
        """Places ops on the store's device: a name is only found on the device that has it."""
        if self.device:
            with tf.device(self.device):
                yield
        else:
            anchor = tf.identity(handle)  # The control edges keep it from being pruned.
            with tf.compat.v1.colocate_with(anchor), tf.control_dependencies([anchor]):
                yield


def _pack(tensors: list[tf.Tensor]) -> tf.Tensor:
    return (
        tf.raw_ops.OptionalFromValue(components=tensors) if tensors else tf.raw_ops.OptionalNone()
    )


def _unpack(optional: tf.Tensor, dtypes: list[tf.DType]) -> Sequence[tf.Tensor]:
    if not dtypes:
        return []
    shapes = [None] * len(dtypes)  # The pieces may still be empty.
    return tf.raw_ops.OptionalGetValue(optional=optional, output_types=dtypes, output_shapes=shapes)


def _find(piece: Piece) -> tf.Tensor:
    return tf.raw_ops.VarHandleOp(dtype=piece.dtype, shape=piece.shape, shared_name=piece.name)
