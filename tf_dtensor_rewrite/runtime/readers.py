"""Reads this process's input pipeline, and turns its batches into sharded global ones."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, spans_processes
from tf_dtensor_rewrite.runtime.cluster.batches import Pipelines, batch_dim, global_batch
from tf_dtensor_rewrite.runtime.cluster.parts import join_parts
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster
from tf_dtensor_rewrite.runtime.cluster.sources import fingerprint_dataset
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec


class Reader:
    """This process's batches, and how they join those of the others.

    Args:
        layouts: The layout of each tensor of a global batch.
        pipelines: None if every process reads whole batches.

    Attributes:
        element_spec: The structure of a global batch, with a tf.TensorSpec for each tensor.
        cardinality: The number of global batches, as tf.data gives it.
    """

    def __init__(
        self, dataset: tf.data.Dataset, layouts: Sequence[Layout], pipelines: Pipelines | None
    ) -> None:
        self.dataset, self.layouts, self.pipelines = dataset, tuple(layouts), pipelines
        self.spans_processes = spans_processes(d for k in layouts for d in k.mesh.devices)
        self.element_spec, self.cardinality = dataset.element_spec, int(dataset.cardinality())
        self.source = functools.cache(functools.partial(fingerprint_dataset, dataset))
        if pipelines and pipelines.count > 1:
            self._describe_global_batches(pipelines)

    def _describe_global_batches(self, pipelines: Pipelines) -> None:
        """The batch has a fixed size if it has one in each pipeline, and all end together."""
        specs = tensor_leaves(self.element_spec)
        dims = list(map(batch_dim, self.layouts))
        sizes = [spec.shape[dim] if spec.shape.rank else None for spec, dim in zip(specs, dims)]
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
            joined.append(tf.TensorSpec(_with_size(spec.shape, dim, total), spec.dtype))
        self.element_spec = with_tensor_leaves(self.element_spec, joined)

    def start(self) -> Epoch:
        return Epoch(self)

    def typical_specs(self) -> list[TensorSpec]:
        """The tensors of a full global batch. If their shapes vary, this reads a first batch."""
        shapes = [spec.shape for spec in tensor_leaves(self.element_spec)]
        if not all(shape.is_fully_defined() for shape in shapes):
            count = self.pipelines.count if self.pipelines else 1
            own = tensor_leaves(iter(self.dataset).get_next())
            shapes = [
                _with_size(tensor.shape, dim, tensor.shape[dim] * count if tensor.shape.rank else 0)
                for tensor, dim in zip(own, map(batch_dim, self.layouts))
            ]
        dtypes = [spec.dtype for spec in tensor_leaves(self.element_spec)]
        return list(map(TensorSpec, shapes, dtypes, self.layouts))


class Epoch:
    """One pass over a reader's batches.

    Attributes:
        batches: The iterator over this process's own.
        position: What a checkpoint holds, to continue the pass.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader, self.batches = reader, iter(reader.dataset)
        pipelines = reader.pipelines
        self.position = _Positions(self.batches, pipelines) if pipelines else self.batches

    def read(self) -> list[ShardedTensor] | None:
        """The tensors of the next global batch, or None at the end."""
        reader = self.reader
        if not reader.spans_processes:
            own = self._read_own()
            return None if own is None else list(map(shard, own, reader.layouts))
        return global_batch(
            self._read_own,
            reader.pipelines or Pipelines.single(),
            lambda place, shape: reader.layouts[place],
            reader.source,
            f"reading a batch in {list(reader.layouts)}",
        )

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


def _with_size(shape: tf.TensorShape, dim: int, size: int | None) -> tf.TensorShape:
    return shape[:dim] + [size] + shape[dim + 1 :] if shape.rank else shape  # noqa: RUF005
