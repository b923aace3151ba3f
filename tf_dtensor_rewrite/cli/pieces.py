"""The object that holds a converted model's weights, and saves, restores and frees them all."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.cli.boundary import HOST, block_of
from tf_dtensor_rewrite.cli.model import Converted, Feed, Source
from tf_dtensor_rewrite.cli.open_stores import needing_handles
from tf_dtensor_rewrite.cli.store import Piece, Store


class Pieces(tf_private.SavedTensors):
    """All the pieces of a model. A block that several devices hold is stored once.

    Attributes:
        stores: One for each device that has a piece.
        blocks: The pieces that hold each block, by the name under which it is stored.
    """

    def __init__(self, entries: Collection[Converted]) -> None:
        do_nothing = tf.function(lambda: 1, input_signature=[], autograph=False)
        super().__init__("", do_nothing)
        feeds = [feed for each in entries for feed in each.feeds if feed.source.kind == "variable"]
        names, with_handles = _names(feeds), needing_handles(entries)
        stores: dict[str, Store] = {}
        self.blocks: dict[str, list[Piece]] = {}
        for feed in dict.fromkeys(feeds):
            name, layout = names[feed.source], feed.source.layout
            place = layout.mesh.devices.index(feed.device) if layout else 0
            block = layout.mesh.index(layout.axes)[place] if layout else 0
            piece = Piece(f"{name}-piece_{place}", feed)
            self.blocks.setdefault(f"{name}-block_{block}", []).append(piece)
            # A store with no device may land on a GPU, which cannot hold strings, for one.
            device = feed.device or ("" if piece.dtype.is_floating else HOST)
            if device not in stores:
                stores[device] = Store(f"store_{len(stores)}", device, do_nothing)
            if feed.device and feed not in with_handles:
                stores[device].packed.append(piece)
            else:
                stores[device].variables.append(piece)
        self.stores = list(stores.values())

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

    def create_handle(self) -> tf.Tensor:
        """A handle that nothing uses: only the stores hold anything."""
        return tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name="pieces")

    def _handles(self) -> dict[Store, tf.Tensor]:
        return {store: self.exported(store).resource_handle for store in self.stores}

    def save_tensors(self) -> dict[str, Any]:
        if tf.executing_eagerly():  # The model is being written, and `values` will follow.
            return dict.fromkeys(self.blocks, tf.constant(0))
        if tf.inside_function():
            return self._read()
        # This is for a session's saver. If it reads the blocks itself, it needs no parameters.
        read = functools.cache(self._read)
        return {
            name: tf_private.SaveSpec(lambda n=name: read()[n], "", name, piece.dtype, HOST)
            for name, (piece, *_) in self.blocks.items()
        }

    def _read(self) -> dict[str, tf.Tensor]:
        values: dict[Piece, tf.Tensor] = {}
        for store, handle in self._handles().items():
            values |= store.read(handle)
        return {name: values[piece] for name, (piece, *_) in self.blocks.items()}

    def restore_tensors(self, tensors: Mapping[str, tf.Tensor]) -> None:
        values = {piece: tensors[name] for name, pieces in self.blocks.items() for piece in pieces}
        for store, handle in self._handles().items():
            store.write(handle, values)

    def _release(self) -> None:
        for store in self.stores:
            store.destroy(store.resource_handle)

    def children(self, *, in_saved_model: bool) -> dict[str, Any]:
        """Only a call can free the pieces: a loaded resource has a name, and so no owner."""
        stores = {store.name: store for store in self.stores}
        if not in_saved_model:
            return stores
        # A loaded resource passes only its concrete functions on to the next SavedModel.
        release = tf.function(self._release, autograph=False).get_concrete_function()
        return {**stores, "release": release}


def _names(feeds: Collection[Feed]) -> dict[Source, str]:
    """A name of its own for each variable.

    With a slash or a dot in a name, TensorFlow saves under one key and restores under another.
    """
    names: dict[Source, str] = {}
    taken: set[str] = set()
    for source in dict.fromkeys(feed.source for feed in feeds):
        name = re.sub("[/.]", "-", source.name)
        names[source] = f"{name}#{len(names)}" if name in taken else name
        taken.add(names[source])
    return names
