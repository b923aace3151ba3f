"""What Keras needs when a mesh spans processes: whole values in each, and one batch for all."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, spans_processes
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.cluster.batches import Pipelines, global_batch
from tf_dtensor_rewrite.runtime.cluster.fingerprints import fingerprint_tensors
from tf_dtensor_rewrite.runtime.cluster.sources import fingerprint_dataset
from tf_dtensor_rewrite.runtime.patching import Method, setting, wrap
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor

Source = Callable[[], str | None]
"""Gives a fingerprint of all the data that a process's batches come from, if there can be one."""


def unknown_source() -> None:
    """The source of a batch that the user hands over directly."""


current_source = contextvars.ContextVar[Source]("current_source", default=unknown_source)
"""That of the innermost call of `fit`, `evaluate`, `predict` or `*_on_batch`."""


def whole(value: ShardedTensor, mesh: Mesh | None = None) -> tf.Tensor:
    """An ordinary tensor with all the values. If the mesh spans processes, all must ask.

    Args:
        mesh: That of the model, if the value lies on only one of its stages.
    """
    mesh = mesh or value.layout.mesh
    if spans_processes(mesh.devices):
        value = shard(value, Layout.replicated(mesh, value.layout.rank))
    return value.whole()


def agreed(
    nest: Any,
    mesh: Mesh,
    layout_of: Callable[[Shape], Layout | None],
    source: Source = lambda: "any process's value will do",
) -> Any:
    """Shards the plain tensors of a nest, which every process has made for itself.

    If they differ, as after a shuffle, they are the leader's, provided that all have one source.
    """
    if not spans_processes(mesh.devices):
        return nest
    leaves = tf.nest.flatten(nest)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor | np.ndarray)]
    if not places:
        return nest
    with blocks.on_host():
        tensors = [tf.convert_to_tensor(leaves[place]) for place in places]
    sharded = global_batch(
        lambda: tensors,
        Pipelines.single(),
        lambda _, shape: layout_of(shape) or Layout.replicated(mesh, len(shape)),
        source,
        "feeding a batch to Keras",
    )
    for place, value in zip(places, sharded or (), strict=True):
        leaves[place] = value
    return tf.nest.pack_sequence_as(nest, leaves)


def install() -> None:
    """Has the methods of a model that take data note where their batches come from."""
    for name in (
        "fit",
        "evaluate",
        "predict",
        "train_on_batch",
        "test_on_batch",
        "predict_on_batch",
    ):
        wrap(keras.Model, name, _noting_source)


def _noting_source(original: Method, *args: Any, **kwargs: Any) -> Any:
    if not cluster_hosts():
        return original(*args, **kwargs)

    @functools.cache
    def source() -> str | None:
        return _fingerprint(inspect.signature(original).bind(*args, **kwargs).arguments)

    with setting(current_source, source):
        return original(*args, **kwargs)


def _fingerprint(arguments: dict[str, Any]) -> str | None:
    """A fingerprint of the data among the arguments of `fit` or its like. A generator has none."""
    x = arguments.get("x")
    if isinstance(x, tf.data.Dataset):
        data = fingerprint_dataset(x)
    elif isinstance(x, keras.utils.PyDataset):
        data = _fingerprint_examples(x)
    else:
        arrays = _arrays([x, arguments.get("y"), arguments.get("sample_weight")])
        data = fingerprint_tensors(arrays) if arrays else None
    options = ("batch_size", "class_weight", "validation_split")
    return data and f"{data} {[arguments.get(name) for name in options]}"


def _fingerprint_examples(dataset: keras.utils.PyDataset) -> str | None:
    """Reads a PyDataset through. The sum of the examples' fingerprints is the same in any order."""
    if dataset.num_batches is None:
        return None
    total = 0
    for index in range(dataset.num_batches):
        arrays = _arrays(dataset[index])
        if not arrays or not all(array.shape for array in arrays):
            return None
        total += sum(int(fingerprint_tensors(example), 16) for example in zip(*arrays))
    return f"{total:x}"


def _arrays(nest: Any) -> list[Any] | None:
    """The arrays of a nest, or None if it holds anything else."""
    leaves = [leaf for leaf in tf.nest.flatten(nest, expand_composites=True) if leaf is not None]
    if not all(hasattr(leaf, "__array__") for leaf in leaves):
        return None
    arrays = map(np.asarray, leaves)
    return [tf.constant(array) if array.dtype.kind in "OSU" else array for array in arrays]
