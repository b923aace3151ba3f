"""Lets the processes of a cluster write one ordinary checkpoint together.

A save has two phases. First each process takes a snapshot: the slices that fall to it, and in the
leader also all that is not sharded. Then each writes its snapshot as a checkpoint of its own in a
temporary folder, and once all have, the leader merges the indexes. Only after that does a
CheckpointManager hear of the checkpoint, so it never records one that is not whole.

An asynchronous save takes the snapshot at once, and leaves the second phase to a thread. The
threads keep in step over a channel of their own, because training goes on using the main one.
"""

import concurrent.futures
import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import MeshError, UnsupportedError
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, own_host, spans_processes
from tf_dtensor_rewrite.runtime.cluster.roll_call import Cluster, cluster
from tf_dtensor_rewrite.runtime.patching import Method, wrap
from tf_dtensor_rewrite.runtime.variable import Variable


def install() -> None:
    """Takes over the methods that write a checkpoint or wait for one, as there is no hook."""
    background = _Background()
    hooks: dict[tuple[type, str], Method] = {
        tf_private.WRITE_FILES: _write_files,
        tf_private.WRITE_CHECKPOINT: background.write,
        (tf.train.Checkpoint, "save"): _save,
        (tf.train.Checkpoint, "sync"): background.wait_before,
        (tf.train.Checkpoint, "read"): background.wait_before,
    }
    for (owner, name), hook in hooks.items():
        wrap(owner, name, hook)


@dataclasses.dataclass(frozen=True)
class _Snapshot:
    """What this process writes of a checkpoint.

    Attributes:
        tensors: For each object, its values by their keys and slices.
        registered: The objects that write their own files, by the name of their saver.
        sharded: Describes the variables that all processes write together. Empty if none do.
    """

    tensors: Mapping[Any, Any]
    registered: Any
    sharded: str

    def write(self, prefix: str, options: Any, channel: Cluster) -> None:
        if not self.sharded:
            tf.io.gfile.makedirs(os.path.dirname(prefix))
            self._write_part(prefix, options)
            return
        folder = f"{prefix}_temp"
        parts = [f"{folder}/process-{index}" for index in range(len(channel.hosts))]
        with channel.together(f"saving {prefix!r} with {self.sharded}"):
            tf.io.gfile.makedirs(folder)
            if self.tensors:
                self._write_part(parts[channel.index], options)
        wrote = channel.meet(f"listing the parts of {prefix!r}", bool(self.tensors))
        with channel.together(f"merging {prefix!r}"):
            if channel.index == 0:
                written = [part for part, did in zip(parts, wrote) if did]
                tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=written, destination_prefix=prefix, delete_old_dirs=False
                )
                tf.io.gfile.rmtree(folder)

    def _write_part(self, prefix: str, options: Any) -> None:
        tf_private.MultiDeviceSaver(self.tensors, self.registered).save(prefix, options)


def _write_files(
    original: Method, saver: Any, prefix: tf.Tensor, graph_tensor: Any, options: Any
) -> tuple[tf.Tensor, Any]:
    """The step of an ordinary save that writes the files."""
    entries, feeds, registered = tf_private.checkpoint_entries(saver, graph_tensor)
    if not _spans_processes(entries):
        return original(saver, prefix, graph_tensor, options)
    if not tf.executing_eagerly():
        raise UnsupportedError("Several processes cannot save inside a tf.function. Save outside.")
    _snapshot(entries, registered).write(prefix.numpy().decode(), options, cluster())
    return prefix, feeds


def _sharded_variables(entries: Iterable[Any]) -> list[Variable]:
    """Those that the entries write, whether directly or for a wrapper such as a keras.Variable."""
    written = [each for entry in entries for each in tf_private.written_by(entry)]
    return [each for each in written if isinstance(each, Variable)]


def _spans_processes(entries: Mapping[Any, Any]) -> bool:
    """Whether it takes several processes to save these entries."""
    variables = _sharded_variables(entries)
    meshes = {variable.layout.mesh for variable in variables}
    if spans_processes(device for mesh in meshes for device in mesh.devices):
        return True
    for variable in variables:
        if not variable.layout.mesh.local:
            raise MeshError(
                f"Another process holds all of {variable!r}, and only it can save that."
            )
    return False


def _snapshot(entries: Any, registered: Any) -> _Snapshot:
    """Reads what this process will write. Later updates do not change the tensors."""
    sharded = _sharded_variables(entries) if _spans_processes(entries) else []
    writes_the_rest = cluster().index == 0 or not sharded
    tensors = type(entries)()  # It goes by identity, since a variable has no hash.
    for entry, values in entries.items():
        if (writes_the_rest or _sharded_variables([entry])) and (read := _read(values)):
            tensors[entry] = read
    description = ", ".join(f"{variable.shape} as {variable.layout}" for variable in sharded)
    return _Snapshot(tensors, registered if writes_the_rest else None, description)


def _read(values: Mapping[str, Any]) -> dict[str, dict[str, tf.Tensor]]:
    """One object's tensors, by key and slice. They are on the host, to free the device's memory."""
    found: dict[str, dict[str, tf.Tensor]] = {}
    for key, slices in values.items():
        for place, source in slices.items() if isinstance(slices, dict) else [("", slices)]:
            value = source.tensor if isinstance(source, tf_private.SaveSpec) else source
            if value is not None:  # Otherwise another process writes this slice.
                with tf.device(own_host()):
                    found.setdefault(key, {})[place] = tf.identity(value)
    return found


def _is_asynchronous(options: Any) -> bool:
    return bool(options and options.experimental_enable_async_checkpoint and tf.executing_eagerly())


def _save(original: Method, checkpoint: Any, file_prefix: Any, options: Any = None) -> Any:
    """`Checkpoint.save` numbers a checkpoint, writes it, and then records it as the latest."""
    if not _is_asynchronous(options):
        return original(checkpoint, file_prefix, options)
    number = int(checkpoint.save_counter.assign_add(1))
    options = copy.copy(options)
    callbacks = options.experimental_write_callbacks or []
    options.experimental_write_callbacks = [*callbacks, tf_private.record_latest_checkpoint]
    return checkpoint.write(f"{os.fspath(file_prefix)}-{number}", options)


class _Background:
    """Writes asynchronous checkpoints, one at a time. The process does not exit before it has."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: concurrent.futures.Future[None] | None = None

    @functools.cached_property
    def _channel(self) -> Cluster:
        return Cluster(cluster_hosts(), channel=1)

    def wait(self) -> None:
        """Waits for the checkpoint that is being written, and raises its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def wait_before(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self.wait()
        return original(*args, **kwargs)

    def write(
        self, original: Method, checkpoint: Any, file_prefix: Any, options: Any = None
    ) -> Any:
        self.wait()
        if not _is_asynchronous(options):
            return original(checkpoint, file_prefix, options)
        entries, _, registered = tf_private.checkpoint_entries(tf_private.saver_of(checkpoint))
        snapshot = _snapshot(entries, registered)
        if snapshot.sharded:  # A process that does not save is found out here, and not in a hang.
            cluster().meet(f"starting to save {file_prefix!r}")
        self._pending = self._thread.submit(self._finish, snapshot, file_prefix, copy.copy(options))
        if registered:  # These objects have no snapshot, so they must not change meanwhile.
            self.wait()
        return file_prefix

    def _finish(self, snapshot: _Snapshot, prefix: str, options: Any) -> None:
        try:
            snapshot.write(prefix, options, self._channel)
            tf_private.run_write_callbacks(options.experimental_write_callbacks or [], prefix)
        except Exception as error:  # The script may end without asking.
            tf.get_logger().error("The checkpoint %s was not written: %s", prefix, error)
            raise
