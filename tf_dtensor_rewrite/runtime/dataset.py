"""Datasets and iterators whose batches are sharded.

In a trace they are ordinary tf.data objects. Their handles carry the Reader or the Epoch that they
stand for, by which `input_loop` recognises the ops that read them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import LayoutError, UnsupportedError
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.layouts.devices import spans_processes
from tf_dtensor_rewrite.runtime import blocks, composites
from tf_dtensor_rewrite.runtime.cluster.batches import Pipelines, batch_dim
from tf_dtensor_rewrite.runtime.context import is_partitioning
from tf_dtensor_rewrite.runtime.readers import (
    Epoch,
    Reader,
    batch_of,
    flat_spec,
    is_absent,
    tensor_leaves,
    with_tensor_leaves,
)


def distribute_dataset(dataset: tf.data.Dataset, layouts: Any) -> DistributedDataset:
    """Shards each batch of a dataset, the short last one too. Every loop over it is an epoch.

    In a cluster every process passes the same dataset of global batches, and is fed its own blocks.

    Args:
        layouts: A Layout for each tensor of a batch, in the batch's structure. One Layout may
            stand for several tensors of the same rank.
    """
    _check_eager("distribute_dataset")
    return _distributed(dataset, layouts, None)


def distribute_datasets_from_function(
    make: Callable[[tf.distribute.InputContext], tf.data.Dataset], layouts: Any
) -> DistributedDataset:
    """Shards batches of which each process reads only its own part. Every loop is an epoch.

    A global batch is one batch of each input pipeline, side by side along the first sharded
    dimension. The batches may differ in size, and an epoch ends when all pipelines have run out.

    Args:
        make: Returns this process's batches. Its argument has `num_input_pipelines`, and an
            `input_pipeline_id` that is the same in processes that hold the same blocks.
            `get_per_replica_batch_size(size)` divides a global batch among the pipelines.
        layouts: As for `distribute_dataset`.
    """
    _check_eager("distribute_datasets_from_function")
    if not callable(make):
        raise ValueError(
            "Expected a function from a tf.distribute.InputContext to a tf.data.Dataset, not a "
            f"{type(make).__name__}."
        )
    given = [Layout.convert(layout) for layout in tf.nest.flatten(layouts) if layout is not None]
    pipelines = Pipelines.for_layouts(given)
    context = tf.distribute.InputContext(pipelines.count, pipelines.own, pipelines.count)
    return _distributed(make(context), layouts, pipelines)


def _distributed(dataset: Any, layouts: Any, pipelines: Pipelines | None) -> DistributedDataset:
    if isinstance(dataset, DistributedDataset):
        raise ValueError("The dataset is distributed already.")
    if not isinstance(dataset, tf.data.Dataset):
        raise ValueError(f"Expected a tf.data.Dataset of batches, not a {type(dataset).__name__}.")
    reader = Reader(dataset, _leaf_layouts(dataset.element_spec, layouts, "batch"), pipelines)
    handle = _handle_for(reader, tf.data.experimental.to_variant(reader.flat))
    return DistributedDataset(handle, reader.element_spec, reader.layouts)


def _check_eager(name: str) -> None:
    if not tf.executing_eagerly():
        raise UnsupportedError(f"Call dr.{name} outside the function, and pass its result in.")


def _handle_for(source: Reader | Epoch, handle: tf.Tensor) -> tf.Tensor:
    """A new tensor for the handle of a tf.data object, which carries what it stands for."""
    with blocks.on_host():
        marked = tf.identity(handle)
    marked.sharded_source = source
    return marked


class DistributedDataset(tf_private.HandleWrapper, tf_private.VariantDataset):
    """Sharded batches. Make one with `distribute_dataset` or `distribute_datasets_from_function`.

    It is a tf.data.Dataset so that Keras and keras-hub take it. Of the transformations it has
    those that keep batches whole and in order: `map`, `prefetch`, `skip` and `take`.
    """

    def __init__(self, handle: tf.Tensor, element_spec: Any, layouts: tuple[Layout, ...]) -> None:
        tf_private.VariantDataset.__init__(self, handle, element_spec)
        self.handle, self.layouts = handle, layouts

    def __iter__(self) -> DistributedIterator:
        if tf.executing_eagerly():
            epoch = self.handle.sharded_source.start()
            handle = _handle_for(epoch, _only_handle(epoch.batches))
        else:
            plain = tf.data.experimental.from_variant(self.handle, flat_spec(self.element_spec))
            handle = _only_handle(iter(plain))
        return DistributedIterator(handle, self.element_spec, self.layouts)

    def cardinality(self) -> tf.Tensor:
        """The number of batches in an epoch, which is that of the longest pipeline."""
        return tf.constant(self._reader("cardinality").cardinality, tf.int64)

    def map(self, *args: Any, **kwargs: Any) -> DistributedDataset:
        """Transforms each process's own batches, before they are sharded.

        If the batch's structure changes, each new tensor is split along its first dimension only.
        """
        mapped = self._reader("map").dataset.map(*args, **kwargs)
        ranks = list(map(composites.layout_rank, tensor_leaves(mapped.element_spec)))
        layouts = list(self.layouts)
        if [k.rank for k in layouts] != ranks or _paths(mapped) != _paths(self):
            first = next((layout for layout in layouts if layout.axes), layouts[0])
            axes = first.dims[batch_dim(first)] if first.axes else ()
            whole = [Layout.replicated(first.mesh, rank or 0) for rank in ranks]
            layouts = [layout.with_dim(0, axes) if layout.rank else layout for layout in whole]
        return self._with(mapped, layouts)

    def prefetch(self, *args: Any, **kwargs: Any) -> DistributedDataset:
        return self._with(self._reader("prefetch").dataset.prefetch(*args, **kwargs), self.layouts)

    def skip(self, *args: Any, **kwargs: Any) -> DistributedDataset:
        return self._with(self._reader("skip").dataset.skip(*args, **kwargs), self.layouts)

    def take(self, *args: Any, **kwargs: Any) -> DistributedDataset:
        return self._with(self._reader("take").dataset.take(*args, **kwargs), self.layouts)

    def _with(self, dataset: tf.data.Dataset, layouts: Any) -> DistributedDataset:
        nested = with_tensor_leaves(dataset.element_spec, layouts)
        return _distributed(dataset, nested, self.handle.sharded_source.pipelines)

    def _reader(self, method: str) -> Reader:
        if not tf.executing_eagerly():
            raise UnsupportedError(f"Call a distributed dataset's {method} outside the function.")
        return self.handle.sharded_source

    def __repr__(self) -> str:
        return f"<DistributedDataset element_spec={self.element_spec}>"


def _refuse(method: str, dataset: DistributedDataset, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        f"A distributed dataset has no {method}. Apply it to the dataset before distributing that."
    )


# Any other transformation would silently return an ordinary dataset of this process's batches.
_HARMLESS = {"as_numpy_iterator", "fingerprint", "options"}
for _name, _member in vars(tf.data.Dataset).items():
    _is_method = _name[0] != "_" and callable(_member) and not isinstance(_member, staticmethod)
    if _is_method and _name not in _HARMLESS | vars(DistributedDataset).keys():
        setattr(
            DistributedDataset, _name, functools.partialmethod(functools.partial(_refuse, _name))
        )


class DistributedIterator(tf_private.HandleWrapper, tf.data.Iterator):
    """One pass over a distributed dataset. A checkpoint that holds it keeps its position."""

    def __init__(self, handle: tf.Tensor, element_spec: Any, layouts: tuple[Layout, ...]) -> None:
        self.handle, self._element_spec, self.layouts = handle, element_spec, layouts
        if not tf.is_symbolic_tensor(handle):
            tf_private.track(self, "batches", handle.sharded_source.position)

    @property
    def element_spec(self) -> Any:
        return self._element_spec

    def __next__(self) -> Any:
        if not tf.executing_eagerly():
            return batch_of(self.element_spec, tensor_leaves(self._traced().get_next()))
        if (tensors := self.handle.sharded_source.read()) is None:
            raise StopIteration
        return batch_of(self.element_spec, tensors)

    def get_next(self) -> Any:
        """The next batch. At the end it raises tf.errors.OutOfRangeError."""
        try:
            return next(self)
        except StopIteration:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence") from None

    def get_next_as_optional(self) -> Any:
        """The next batch, as something that has `has_value()` and `get_value()`."""
        if not tf.executing_eagerly():
            optional = self._traced().get_next_as_optional()
            is_flat = flat_spec(self.element_spec) is self.element_spec
            return optional if is_flat else _TracedBatch(optional, self.element_spec)
        return _OptionalBatch(list(itertools.islice(self, 1)), self.element_spec)

    def _traced(self) -> tf.data.Iterator:
        devices = (device for layout in self.layouts for device in layout.mesh.devices)
        if not is_partitioning() and spans_processes(devices):
            raise UnsupportedError(
                "A dataset that is distributed over several processes cannot be read in a plain "
                "tf.function. Use dr.function, or for Keras a model that is distributed."
            )
        spec = tf.data.IteratorSpec(flat_spec(self.element_spec))
        return tf.nest.pack_sequence_as(spec, [self.handle], expand_composites=True)


@dataclasses.dataclass(frozen=True)
class _OptionalBatch:
    """Acts like a tf.experimental.Optional, which would move the blocks to one device."""

    batches: list[Any]
    element_spec: Any

    def has_value(self, name: str | None = None) -> tf.Tensor:
        return tf.constant(bool(self.batches))

    def get_value(self, name: str | None = None) -> Any:
        if not self.batches:
            raise tf.errors.InvalidArgumentError(None, None, "The optional has no value.")
        return self.batches[0]


@dataclasses.dataclass(frozen=True)
class _TracedBatch:
    """Acts like the Optional of a batch that has composites, given that of its flat tensors."""

    flat: tf.experimental.Optional
    element_spec: Any

    def has_value(self, name: str | None = None) -> tf.Tensor:
        return self.flat.has_value(name)

    def get_value(self, name: str | None = None) -> Any:
        return batch_of(self.element_spec, self.flat.get_value(name))


tf_private.loop_like_an_iterator(DistributedDataset, DistributedIterator)


def _only_handle(iterator: tf.data.Iterator) -> tf.Tensor:
    return tf.nest.flatten(iterator, expand_composites=True)[0]


def _paths(dataset: tf.data.Dataset) -> Any:
    """The structure of a dataset's batches, without their types."""
    return tf.nest.map_structure(is_absent, dataset.element_spec)


def _leaf_layouts(spec: Any, layouts: Any, path: str) -> list[Layout]:
    """The layout of each tensor of a batch, in tf.nest's order."""
    if is_absent(spec):
        return []
    if not tf.nest.is_nested(spec):
        layout = Layout.convert(layouts)
        if composites.has_rows(spec):
            composites.component_layouts(spec, layout, path)
        elif isinstance(spec, tf.TensorSpec):
            layout.check_rank(None if spec.shape.rank is None else tuple(spec.shape), path)
        else:
            raise UnsupportedError(
                f"{path} is a {spec}, but only dense, ragged and sparse tensors and ExtensionTypes "
                "can be sharded."
            )
        layout.mesh.check_runnable()
        return [layout]
    parts = _entries(spec)
    given = _entries(layouts) if tf.nest.is_nested(layouts) else dict.fromkeys(parts, layouts)
    if given.keys() != parts.keys():
        raise LayoutError(
            f"{path} has the entries {list(parts)}, but its layouts have {list(given)}. Give the "
            "layouts the structure of a batch."
        )
    return [x for key in parts for x in _leaf_layouts(parts[key], given[key], f"{path}[{key!r}]")]


def _entries(nest: Any) -> dict[Any, Any]:
    return dict(sorted(nest.items()) if hasattr(nest, "items") else enumerate(nest))
