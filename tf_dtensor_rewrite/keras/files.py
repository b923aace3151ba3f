"""Has one process write each of Keras's files, when a model's mesh spans processes.

Every process runs the same script, so all of them call `model.save("run/model.keras")`:

1. They choose a writer. Each puts an empty claim into `run/`, and the first process whose claim
   it can see there writes for it. Processes with folders or disks of their own each write a file.
2. The writer runs Keras's own code, into a hidden folder inside `run/`. Before it reads a sharded
   weight it tells the others which one, and all of them gather that weight together.
3. The writer renames the finished file to `run/model.keras`. Only then does any process return.
   If the writer fails, all raise, and an earlier `run/model.keras` is untouched.
"""

import contextlib
import dataclasses
import functools
import os
import pathlib
import shutil
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.keras import keras_private, weights
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, spans_processes
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster
from tf_dtensor_rewrite.runtime.patching import Method, setting, wrap

_TOKEN_LENGTH = 8


@dataclasses.dataclass(frozen=True)
class _Destination:
    """Where a save goes.

    Attributes:
        name: Of its file in `folder`. It is empty if the save fills the folder itself.
        makes_folder: Whether Keras would create a missing folder for this kind of save.
    """

    folder: str
    name: str = ""
    makes_folder: bool = True

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)


def install() -> None:
    wrap(*keras_private.SAVE_MODEL, _save)
    wrap(*keras_private.SAVE_WEIGHTS, _save)
    wrap(*keras_private.SAVE_LEGACY_H5, functools.partial(_save, makes_folder=True))
    wrap(keras.Model, "export", _export)
    wrap(keras.callbacks.BackupAndRestore, keras_private.WRITE_BACKUP, _write_backup)
    wrap(keras.callbacks.BackupAndRestore, "on_train_end", _delete_backup)
    wrap(keras_private.file_utils, "makedirs", _make_folders)


def install_in_keras_hub() -> None:
    """keras-hub writes presets and LoRA's weights itself. It is hooked only if it is in use."""
    hub = sys.modules.get("keras_hub")
    if cluster_hosts() and hub is not None:
        _hook_keras_hub(hub.models)


@functools.cache
def _hook_keras_hub(models: Any) -> None:
    wrap(models.Backbone, "save_lora_weights", _save)
    for owner in models.Backbone, models.Task:
        wrap(owner, "save_to_preset", _save_preset)


def _save(
    original: Method,
    model: Any,
    filepath: Any,
    *args: Any,
    makes_folder: bool = False,
    **kwargs: Any,
) -> None:
    """Stands in for each function of Keras that writes a model or its weights to a path."""

    def write(path: Any) -> None:
        original(model, path, *args, **kwargs)

    if not (isinstance(filepath, str | os.PathLike) and _needs_one_writer(model)):
        write(filepath)
    elif kwargs.get("zipped", True):
        folder, name = os.path.split(filepath)
        destination = _Destination(folder, name, makes_folder)
        _write_once(model, destination, lambda inside: write(os.path.join(inside, name)))
    else:
        _write_once(model, _Destination(os.fspath(filepath)), write)


def _save_preset(original: Method, model: Any, preset_dir: Any, *args: Any, **kwargs: Any) -> None:
    def write(folder: Any) -> None:
        original(model, folder, *args, **kwargs)

    if _needs_one_writer(model):
        _write_once(model, _Destination(os.fspath(preset_dir)), write)
    else:
        write(preset_dir)


def _export(original: Method, model: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> None:
    def write() -> None:
        with weights.unsharded(model.weights):
            original(model, filepath, *args, **kwargs)

    if _needs_one_writer(model):  # TensorFlow itself writes a SavedModel's graph last.
        _run_in_writer(model, _Destination(*os.path.split(os.fspath(filepath))), write)
    else:
        write()


def _write_backup(original: Method, callback: keras.callbacks.BackupAndRestore) -> None:
    """The weights and the number of their epoch are renamed only when both are whole."""
    destination = _Destination(os.fspath(callback.backup_dir))

    def write(folder: str) -> None:
        if folder == destination.folder:  # It is remote, so there is no hidden folder.
            original(callback)
            return
        original(keras_private.backing_up_into(callback, pathlib.Path(folder)))
        for previous in keras_private.backup_files(callback):
            if callback.double_checkpoint and previous.exists():
                shutil.copyfile(previous, os.path.join(folder, f"{previous.name}.bkp"))

    if _needs_one_writer(callback.model):
        _write_once(callback.model, destination, write)
    else:
        original(callback)


def _delete_backup(
    original: Method, callback: keras.callbacks.BackupAndRestore, logs: Any = None
) -> None:
    if callback.delete_checkpoint and _needs_one_writer(callback.model):
        destination = _Destination(os.fspath(callback.backup_dir))
        _run_in_writer(callback.model, destination, lambda: original(callback, logs))
    else:
        original(callback, logs)


def _make_folders(original: Method, path: Any) -> None:
    """ModelCheckpoint makes its folder if it sees none, and another process may be quicker."""
    try:
        original(path)
    except FileExistsError:
        if not (cluster_hosts() and os.path.isdir(path)):
            raise


def _needs_one_writer(model: Any) -> bool:
    """Whether all processes are saving the model, and have not chosen a writer yet."""
    is_chosen = weights.whole_reader.get() is not None
    if is_chosen or not (cluster_hosts() and isinstance(model, keras.Layer)):
        return False
    meshes = {variable.layout.mesh for variable in weights.sharded_state(model)}
    return spans_processes(device for mesh in meshes for device in mesh.devices)


def _write_once(
    model: keras.Layer, destination: _Destination, write: Callable[[str], None]
) -> None:
    _run_in_writer(model, destination, lambda: _write_and_rename(destination, write))


def _write_and_rename(destination: _Destination, write: Callable[[str], None]) -> None:
    """Has `write` fill a hidden folder, and then moves what it holds into the destination's."""
    if keras_private.is_remote(destination.path):  # An object store shows only whole files.
        write(destination.folder)
        return
    folder, prefix = pathlib.Path(destination.folder), f".partial-{destination.name}-"
    for entry in folder.iterdir():
        if entry.name[:-_TOKEN_LENGTH] == prefix:  # A writer that was killed has left it.
            shutil.rmtree(entry, ignore_errors=True)
    hidden = folder / (prefix + _token())
    hidden.mkdir()
    try:
        write(str(hidden))
        _move_files(hidden, folder)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _move_files(source: pathlib.Path, folder: pathlib.Path) -> None:
    """Flushes files to the disk and renames them. A JSON file describes others, so it goes last."""
    files = [path for path in source.rglob("*") if path.is_file()]
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    for file in sorted(files, key=lambda file: file.suffix == ".json"):
        destination = folder / file.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        file.replace(destination.resolve())


def _run_in_writer(model: keras.Layer, destination: _Destination, work: Callable[[], None]) -> None:
    """Runs `work` in one of the processes that share a destination. The rest help it to read."""
    variables = weights.sharded_state(model)
    numbers = {id(variable): number for number, variable in enumerate(variables)}

    def read(variable: weights.Weight) -> tf.Tensor:
        if id(variable) not in numbers:
            raise UnsupportedError(
                f"Saving {model.name!r} reads {variable!r}, which is neither one of its weights "
                "nor its optimizers' state. Make it a weight, or use tf.train.Checkpoint."
            )
        return _gather_requested(variables, numbers[id(variable)])[numbers[id(variable)]]

    with cluster().lock:
        is_writer = _is_writer(destination)
        with cluster().together(f"saving a Keras model of {len(variables)} sharded variables"):
            try:
                if is_writer:
                    with setting(weights.whole_reader, read):
                        work()
            finally:
                while _gather_requested(variables, None):
                    pass


def _gather_requested(
    variables: Sequence[weights.Weight], request: int | None
) -> dict[int, tf.Tensor]:
    """Gathers the variable that each writer asks for. Once all have finished, none asks."""
    requests = set(cluster().meet("reading a weight to save it", request)) - {None}
    return {n: variables[n].read_together() for n in sorted(requests)}


def _is_writer(destination: _Destination) -> bool:
    """Whether this process is the first of those for which the destination is the same file."""
    doing, index = "choosing who writes a Keras file", cluster().index
    if keras_private.is_remote(destination.path):
        digests = cluster().meet(doing, uuid.uuid5(uuid.NAMESPACE_URL, destination.path).hex)
        return digests.index(digests[index]) == index
    folder, token = pathlib.Path(destination.folder), cluster().meet(doing, _token())[0]
    claims = [folder / f".claim-{destination.name}-{token}-{i}" for i in range(index + 1)]
    try:
        with cluster().together(doing):
            if destination.makes_folder:
                folder.mkdir(parents=True, exist_ok=True)
            try:
                claims[index].touch()
            except OSError as error:  # The message should name the user's file.
                raise OSError(error.errno, error.strerror, destination.path) from None
        with cluster().together(doing):
            return not any(claim.exists() for claim in claims[:index])
    finally:
        with contextlib.suppress(OSError):
            claims[index].unlink()


def _token() -> str:
    """A random name that does not depend on Python's seed."""
    return uuid.uuid4().hex[:_TOKEN_LENGTH]
