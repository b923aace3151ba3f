"""Turns a tf.data.Dataset of whole batches into one of sharded batches."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.errors import LayoutError, UnsupportedError
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime.cluster.executable import shard_agreed


def distribute_dataset(dataset: tf.data.Dataset, layouts: Any) -> DistributedDataset:
    """Shards each batch of a dataset, the short last one too. Every loop over it is an epoch.

    In a cluster every process passes the same dataset of global batches, and is fed its own blocks.

    Args:
        layouts: A Layout for each tensor of a batch, in the batch's structure. One Layout may
            stand for several tensors of the same rank.
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise ValueError(f"Expected a tf.data.Dataset of batches, not a {type(dataset).__name__}.")
    return DistributedDataset(dataset, _leaf_layouts(dataset.element_spec, layouts, "batch"))


class DistributedDataset:
    """The sharded batches of a dataset. Make one with `distribute_dataset`."""

    def __init__(self, dataset: tf.data.Dataset, layouts: list[Layout]) -> None:
        self._dataset, self._layouts = dataset, layouts

    def __iter__(self) -> DistributedIterator:
        if not tf.executing_eagerly():
            raise UnsupportedError(
                "A distributed dataset cannot be read inside a traced function. Loop over it in "
                "Python, and pass each batch to the function."
            )
        return DistributedIterator(iter(self._dataset), self._layouts)

    def __len__(self) -> int:
        return len(self._dataset)


class DistributedIterator(tf.__internal__.tracking.Trackable):
    """One pass over a distributed dataset. A checkpoint that holds it keeps its position."""

    def __init__(self, batches: tf.data.Iterator, layouts: list[Layout]) -> None:
        self._batches, self._layouts = self._track_trackable(batches, "batches"), layouts

    def __iter__(self) -> DistributedIterator:
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        sharded = shard_agreed(tf.nest.flatten(batch), self._layouts, "reading a batch")
        return tf.nest.pack_sequence_as(batch, sharded)


def _leaf_layouts(spec: Any, layouts: Any, path: str) -> list[Layout]:
    """The layout of each tensor of a batch, in tf.nest's order."""
    if not tf.nest.is_nested(spec):
        if not isinstance(spec, tf.TensorSpec):
            raise UnsupportedError(f"{path} is a {spec}, but only dense tensors can be sharded.")
        layout = Layout.convert(layouts)
        layout.check_rank(None if spec.shape.rank is None else tuple(spec.shape), path)
        layout.mesh.check_runnable()
        return [layout]
    parts = _parts(spec)
    given = _parts(layouts) if tf.nest.is_nested(layouts) else dict.fromkeys(parts, layouts)
    if given.keys() != parts.keys():
        raise LayoutError(
            f"{path} has the entries {list(parts)}, but its layouts have {list(given)}. Give the "
            "layouts the structure of a batch."
        )
    return [x for key in parts for x in _leaf_layouts(parts[key], given[key], f"{path}[{key!r}]")]


def _parts(nest: Any) -> dict[Any, Any]:
    return dict(sorted(nest.items()) if hasattr(nest, "items") else enumerate(nest))
