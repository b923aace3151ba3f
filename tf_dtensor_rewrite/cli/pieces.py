"""The objects that hold a converted model's weights.

A plain `tf.saved_model.load` puts every tf.Variable on one device, but it leaves a resource on its
own. So each piece is a resource, and one more object saves, restores and frees them all.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.cli.boundary import block_of
from tf_dtensor_rewrite.cli.model import Feed, Source
from tf_dtensor_rewrite.graph import tf_private


class Piece(tf_private.SavedResource):
    """The handle of one device's part of a variable.

    Args:
        initializer: A function that does nothing, shared by all pieces. A resource must have one,
            and tracing and loading one for each piece would take as long as all the rest.
    """

    def __init__(self, name: str, feed: Feed, initializer: Any) -> None:
        super().__init__(feed.device, initializer)
        self.name, self.feed, self.dtype = name, feed, feed.source.value.content
        shape, layout = feed.source.value.shape, feed.source.layout
        self.shape = layout.local_shape(shape or ()) if layout else shape

    def create_handle(self) -> tf.Tensor:
        # The converter only needs a handle to trace with, and may lack the piece's device.
        with tf.device("CPU:0" if tf.executing_eagerly() else ""):
            handle = tf.raw_ops.VarHandleOp(
                dtype=self.dtype, shape=self.shape, shared_name=self.name
            )
        if tf.inside_function():
            # A restore reads each piece first, to learn its dtype, so it starts out empty.
            empty = tf.raw_ops.PlaceholderWithDefault(input=tf.zeros([0], self.dtype), shape=None)
            tf.raw_ops.AssignVariableOp(resource=handle, value=empty)
        return handle


class Pieces(tf_private.SavedTensors):
    """All the pieces of a model. A block that several devices hold is stored once.

    Attributes:
        by_feed: Each piece, by the parameter that it feeds.
        blocks: The pieces that hold each block, by the name under which it is stored.
    """

    def __init__(self, feeds: Iterable[Feed]) -> None:
        super().__init__()
        self.by_feed: dict[Feed, Piece] = {}
        self.blocks: dict[str, list[Piece]] = {}
        names: dict[Source, str] = {}
        taken: set[str] = set()
        do_nothing = tf.function(lambda: 1, input_signature=[], autograph=False)
        for feed in dict.fromkeys(feeds):
            if feed.source not in names:
                # With a slash or a dot in a name, TensorFlow saves under one key and restores
                # under another.
                name = re.sub("[/.]", "-", feed.source.name)
                names[feed.source] = name = f"{name}#{len(names)}" if name in taken else name
                taken.add(name)
            name, layout = names[feed.source], feed.source.layout
            place = layout.mesh.devices.index(feed.device) if layout else 0
            block = layout.mesh.index(layout.axes)[place] if layout else 0
            self.by_feed[feed] = Piece(f"{name}-piece_{place}", feed, do_nothing)
            self.blocks.setdefault(f"{name}-block_{block}", []).append(self.by_feed[feed])

    def values(self, read: Callable[[Source], tf.Tensor]) -> Iterator[tuple[str, tf.Tensor]]:
        """Each block by its name. No more than one whole variable is in memory at a time."""
        by_source: dict[Source, dict[str, Feed]] = {}
        for name, (piece, *_) in self.blocks.items():
            by_source.setdefault(piece.feed.source, {})[name] = piece.feed
        for source, feeds in by_source.items():
            whole = read(source)
            for name, feed in feeds.items():
                yield name, block_of(whole, feed)
            del whole

    def _handle(self, piece: Piece) -> tf.Tensor:
        return self.exported(piece).resource_handle

    def save_tensors(self) -> dict[str, tf.Tensor]:
        if tf.executing_eagerly():  # The model is being written, and `values` will follow.
            return dict.fromkeys(self.blocks, tf.constant(0))
        return {
            name: tf.raw_ops.ReadVariableOp(resource=self._handle(piece), dtype=piece.dtype)
            for name, (piece, *_) in self.blocks.items()
        }

    def restore_tensors(self, tensors: Mapping[str, tf.Tensor]) -> None:
        for name, pieces in self.blocks.items():
            for piece in pieces:
                tf.raw_ops.AssignVariableOp(resource=self._handle(piece), value=tensors[name])

    def _release(self) -> None:
        for piece in self.by_feed.values():
            tf.raw_ops.DestroyResourceOp(resource=piece.resource_handle)

    def children(self, *, in_saved_model: bool) -> dict[str, Any]:
        """Only a call can free the pieces: a loaded resource has a name, and so no owner."""
        pieces = {piece.name: piece for piece in self.by_feed.values()}
        release = tf.function(self._release, input_signature=[], autograph=False)
        return {**pieces, "release": release} if in_saved_model else pieces
