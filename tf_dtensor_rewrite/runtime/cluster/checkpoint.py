"""Lets the processes of a cluster write one ordinary checkpoint together.

Each writes its slices as a checkpoint of its own in a temporary folder, and the leader adds all
that is not sharded. Once all have, the leader merges the indexes. Only then does `save` return,
so a CheckpointManager never records a checkpoint that is not whole.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError, UnsupportedError
from tf_dtensor_rewrite.graph.tf_private import MultiDeviceSaver, TrackableSaver
from tf_dtensor_rewrite.layouts.devices import spans_processes
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster
from tf_dtensor_rewrite.runtime.variable import Variable


def install() -> None:
    """Takes over the step of a save that writes files, which has no hook."""
    alone = TrackableSaver._save_cached_when_graph_building
    TrackableSaver._save_cached_when_graph_building = functools.partialmethod(_save, alone)


def _save(
    saver: Any, alone: Callable[..., Any], prefix: tf.Tensor, graph_tensor: Any, options: Any
) -> tuple[tf.Tensor, Any]:
    tensors, feeds, registered, _ = saver._gather_serialized_tensors(graph_tensor)
    sharded = [entry for entry in tensors if isinstance(getattr(entry, "obj", None), Variable)]
    meshes = {entry.obj.layout.mesh for entry in sharded}
    if not spans_processes(device for mesh in meshes for device in mesh.devices):
        if not all(mesh.local for mesh in meshes):
            raise MeshError(
                f"Another process holds all of {sharded[0].obj!r}, and only it can save that."
            )
        return alone(saver, prefix, graph_tensor, options)
    if not tf.executing_eagerly():
        raise UnsupportedError("Several processes cannot save inside a tf.function. Save outside.")
    path = prefix.numpy().decode()
    doing = f"saving {path!r} with {[(e.obj.shape, e.obj.layout) for e in sharded]}"
    own = {entry: values for entry in sharded if (values := _values_to_write(tensors.pop(entry)))}
    if cluster().index > 0:
        tensors.clear()
    tensors.update(own)
    _write(path, tensors, registered if cluster().index == 0 else None, options, doing)
    return prefix, feeds


def _values_to_write(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the slices of a variable that fall to this process, if any do."""
    found: dict[str, Any] = {}
    for key, specs in entry.items():
        for spec in tf.nest.flatten(specs):
            if (value := spec.tensor) is not None:
                found.setdefault(key, {})[spec.slice_spec] = value
    return found


def _write(
    prefix: str, tensors: Mapping[Any, Any], registered: Any, options: Any, doing: str
) -> None:
    folder = f"{prefix}_temp"
    parts = [f"{folder}/process-{index}" for index in range(len(cluster().hosts))]
    with cluster().together(doing):
        tf.io.gfile.makedirs(folder)
        if tensors:
            MultiDeviceSaver(tensors, registered).save(parts[cluster().index], options)
    wrote = cluster().meet(f"listing the parts of {prefix!r}", bool(tensors))
    with cluster().together(f"merging {prefix!r}"):
        if cluster().index == 0:
            written = [part for part, did in zip(parts, wrote) if did]
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=written, destination_prefix=prefix, delete_old_dirs=False
            )
            tf.io.gfile.rmtree(folder)
