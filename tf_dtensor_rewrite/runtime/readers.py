"""Reads this process's input pipeline, and turns its batches into sharded global ones."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, spans_processes
from tf_dtensor_rewrite.runtime import composites
from tf_dtensor_rewrite.runtime.cluster.batches import Pipelines, batch_dim, global_batch
from tf_dtensor_rewrite.runtime.cluster.composites import joined_composites
from tf_dtensor_rewrite.runtime.cluster.fingerprints import fingerprint_tensors
from tf_dtensor_rewrite.runtime.cluster.parts import join_parts
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster
from tf_dtensor_rewrite.runtime.cluster.sources import fingerprint_dataset
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec, from_whole


class Reader:
    """This process's batches, and how they join those of the others.

    Args:
        layouts: The layout of each tensor of a global batch. A composite has one, for its rows.
        pipelines: None if every process reads whole batches.

    Attributes:
        element_spec: The structure of a global batch, with a tf.TensorSpec for each tensor.
        flat: The dataset with only the flat tensors of its composites, which is what is read.
        cardinality: The number of global batches, as tf.data gives it.
    """

    def __init__(
        self, dataset: tf.data.Dataset, layouts: Sequence[Layout], pipelines: Pipelines | None
    ) -> None:
        self.dataset, self.layouts, self.pipelines = dataset, tuple(layouts), pipelines
        self.spans_processes = spans_processes(d for k in layouts for d in k.mesh.devices)
        self.element_spec, self.cardinality = dataset.element_spec, int(dataset.cardinality())
        self.source = functools.cache(functools.partial(fingerprint_dataset, dataset))
        self._own_specs = tensor_leaves(dataset.element_spec)
        self.has_composites = any(map(composites.has_rows, self._own_specs))
        self.flat = dataset
        if self.has_composites:
            self.flat = dataset.map(lambda *batch: tuple(composites.flat(tensor_leaves(batch))))
        self.flat_layouts = [
            each
            for spec, layout in zip(self._own_specs, layouts)
            for each in (
                composites.component_layouts(spec, layout)
                if composites.has_rows(spec)
                else [layout]
            )
        ]
        if pipelines and pipelines.count > 1:
            self._describe_global_batches(pipelines)

    def _describe_global_batches(self, pipelines: Pipelines) -> None:
        """The batch has a fixed size if it has one in each pipeline, and all end together."""
        specs = tensor_leaves(self.element_spec)
        dims = list(map(batch_dim, self.layouts))
        sizes = [
            spec.shape[dim] if isinstance(spec, tf.TensorSpec) and spec.shape.rank else None
            for spec, dim in zip(specs, dims)
        ]
        notes = dict(
            zip(cluster_hosts(), cluster().meet("making a dataset", [self.cardinality, sizes]))
        )
        lengths, all_sizes = zip(*(notes[hosts[0]] for hosts in pipelines.members))
        for special in (tf.data.INFINITE_CARDINALITY, tf.data.UNKNOWN_CARDINALITY):
            if special in lengths:
                self.cardinality = special
                break
        else:
            self.cardinality = max(lengths)
        end_together = len(set(lengths)) == 1 and lengths[0] != tf.data.UNKNOWN_CARDINALITY
        joined = []
        for spec, dim, parts in zip(specs, dims, zip(*all_sizes)):
            total = sum(parts) if end_together and None not in parts else None
            if composites.has_rows(spec):
                joined.append(tf_private.with_any_rows(spec))
            else:
                joined.append(tf.TensorSpec(_with_size(spec.shape, dim, total), spec.dtype))
        self.element_spec = with_tensor_leaves(self.element_spec, joined)

    def start(self) -> Epoch:
        return Epoch(self)

    def typical_specs(self) -> list[TensorSpec]:
        """The tensors of a full global batch. If their shapes vary, this reads a first batch."""
        specs = composites.flat(tensor_leaves(self.element_spec))
        shapes = [spec.shape for spec in specs]
        if not all(shape.is_fully_defined() for shape in shapes):
            count = self.pipelines.count if self.pipelines else 1
            own = tensor_leaves(iter(self.dataset).get_next())
            shapes = []
            for leaf, spec, layout in zip(own, tensor_leaves(self.element_spec), self.layouts):
                if composites.has_rows(spec):
                    joined = composites.side_by_side(spec, [leaf] * count)
                    shapes += [tensor.shape for tensor in composites.flat(joined)]
                else:
                    dim = batch_dim(layout)
                    size = leaf.shape[dim] * count if leaf.shape.rank else 0
                    shapes.append(_with_size(leaf.shape, dim, size))
        return list(map(TensorSpec, shapes, [spec.dtype for spec in specs], self.flat_layouts))


class Epoch:
    """One pass over a reader's batches.

    Attributes:
        batches: The iterator over this process's own.
        position: What a checkpoint holds, to continue the pass.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader, self.batches = reader, iter(reader.flat)
        pipelines = reader.pipelines
        self.position = _Positions(self.batches, pipelines) if pipelines else self.batches

    def read(self) -> list[ShardedTensor] | None:
        """The flat tensors of the next global batch, or None at the end."""
        reader = self.reader
        if not reader.spans_processes:
            own = self._read_own()
            return None if own is None else list(map(shard, own, reader.flat_layouts))
        if reader.has_composites and reader.pipelines and reader.pipelines.count > 1:
            return self._read_with_composites(reader.pipelines)
        return self._global_batch(self._read_own, reader.flat_layouts)

    def _global_batch(
        self, read: Callable[[], list[tf.Tensor] | None], layouts: Sequence[Layout]
    ) -> list[ShardedTensor] | None:
        return global_batch(
            read,
            self.reader.pipelines or Pipelines.single(),
            lambda place, shape: layouts[place],
            self.reader.source,
            f"reading a batch in {list(self.reader.layouts)}",
        )

    def _read_with_composites(self, pipelines: Pipelines) -> list[ShardedTensor] | None:
        """The dense tensors are joined as usual, with a fingerprint that stands for the others."""
        specs, layouts = tensor_leaves(self.reader.element_spec), self.reader.layouts
        ragged = [place for place, spec in enumerate(specs) if composites.has_rows(spec)]
        dense = [place for place in range(len(specs)) if place not in ragged]
        own: list[Any] = []

        def read() -> list[tf.Tensor] | None:
            if (tensors := self._read_own()) is None:
                return None
            leaves = composites.packed(tensor_leaves(self.reader.dataset.element_spec), tensors)
            own.extend(leaves[place] for place in ragged)
            digest = int(fingerprint_tensors(composites.flat(own)), 16) >> 1
            return [*(leaves[place] for place in dense), tf.constant([digest], tf.int64)]

        anywhere = Layout.replicated(layouts[ragged[0]].mesh, 1)
        with cluster().lock:
            found = self._global_batch(read, [*(layouts[place] for place in dense), anywhere])
            if found is None:
                return None
            batch = {place: [value] for place, value in zip(dense, found)}
            joined = joined_composites(own, [specs[place] for place in ragged], pipelines)
        for place, value in zip(ragged, joined):
            batch[place] = composites.placed(value, layouts[place], from_whole).components
        return [tensor for place in range(len(specs)) for tensor in batch[place]]

    def _read_own(self) -> list[tf.Tensor] | None:
        try:
            return tensor_leaves(next(self.batches))
        except StopIteration:
            return None


class _Positions(tf_private.PythonState):
    """The position of every pipeline, for a checkpoint that the leader writes and all read."""

    def __init__(self, batches: tf.data.Iterator, pipelines: Pipelines) -> None:
        self._batches, self._pipelines = batches, pipelines

    def serialize(self) -> str:
        if self._pipelines.count == 1:
            return json.dumps([tf_private.iterator_state(self._batches)])
        own: list[str] = []
        cluster().collect(
            "saving the position in a dataset",
            lambda: own.append(tf_private.iterator_state(self._batches)),
        )
        boxes = {hosts[0]: (range(i, i + 1),) for i, hosts in enumerate(self._pipelines.members)}
        leader = Mesh({"process": 1}, cluster_hosts()[:1])
        spec = TensorSpec([self._pipelines.count], tf.string, Layout.replicated(leader, 1))
        states = join_parts(tf.constant(own), boxes, spec)
        if leader.local:
            return json.dumps([state.decode() for state in states.numpy()])
        # A checkpoint without sharded variables is one that each process writes for itself.
        numbers = range(self._pipelines.count)
        return json.dumps([own[0] if n == self._pipelines.own else None for n in numbers])

    def deserialize(self, string_value: str) -> None:
        states = json.loads(string_value)
        if len(states) != self._pipelines.count:
            raise MeshError(
                f"The checkpoint has the positions of {len(states)} input pipeline(s), but this "
                f"run has {self._pipelines.count}. Restore with as many, or without the iterator."
            )
        tf_private.set_iterator_state(self._batches, states[self._pipelines.own])


def is_absent(leaf: Any) -> bool:
    """Whether a leaf of a batch, or of its spec, is None."""
    return leaf is None or isinstance(leaf, tf_private.NoneTensorSpec)


def tensor_leaves(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if not is_absent(leaf)]


def with_tensor_leaves(structure: Any, tensors: Sequence[Any], keep_specs: bool = True) -> Any:
    """A batch or its spec, with other tensors in it."""
    rest = iter(tensors)
    leaves = [
        (leaf if keep_specs else None) if is_absent(leaf) else next(rest)
        for leaf in tf.nest.flatten(structure)
    ]
    return tf.nest.pack_sequence_as(structure, leaves)


def flat_spec(element_spec: Any) -> Any:
    """The element spec of `Reader.flat`."""
    leaves = tensor_leaves(element_spec)
    return tuple(composites.flat(leaves)) if any(map(composites.has_rows, leaves)) else element_spec


def batch_of(element_spec: Any, tensors: Sequence[Any]) -> Any:
    """The batch that has these flat tensors, which may be sharded."""
    rest, leaves = iter(tensors), []
    for spec in tensor_leaves(element_spec):
        own = [next(rest) for _ in composites.flat(spec)]
        if not composites.has_rows(spec):
            leaves += own
        elif isinstance(own[0], ShardedTensor):
            leaves.append(composites.ShardedComposite(spec, own))
        else:
            leaves.append(composites.packed(spec, own))
    return with_tensor_leaves(element_spec, leaves, keep_specs=False)


def _with_size(shape: tf.TensorShape, dim: int, size: int | None) -> tf.TensorShape:
    return shape[:dim] + [size] + shape[dim + 1 :] if shape.rank else shape  # noqa: RUF005
