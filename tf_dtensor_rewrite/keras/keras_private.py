"""Everything private to Keras that the package relies on."""

import copy
import functools
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend import name_scope
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.name_scope import current_path
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.legacy.saving import legacy_h5_format
from keras.src.models.model import Trainer
from keras.src.saving import saving_lib
from keras.src.utils import file_utils

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.runtime.variable import Variable

__all__ = [
    "Trainer",
    "current_path",
    "file_utils",
    "get_keras_mask",
    "in_symbolic_scope",
    "name_scope",
    "set_keras_mask",
]

if keras.backend.backend() != "tensorflow":
    raise UnsupportedError(
        f"dr.keras needs Keras on TensorFlow, but its backend is {keras.backend.backend()!r}. Set "
        "KERAS_BACKEND=tensorflow before importing Keras."
    )

FROM_VALUE, FROM_INITIALIZER = "_initialize", "_initialize_with_initializer"
"""The methods of Variable that give it its tf.Variable, at once or when a symbolic build ends."""

SAVE_MODEL, SAVE_WEIGHTS = (saving_lib, "save_model"), (saving_lib, "save_weights_only")
SAVE_LEGACY_H5 = legacy_h5_format, "save_model_to_hdf5"
"""The functions, by module and name, in which every way to save a model or its weights ends."""

WRITE_BACKUP = "_save_model"
"""The method of BackupAndRestore that writes the weights and the number of the epoch."""
_BACKUP_FILES = ("_weights_path", "_training_metadata_path")
_CALL_NOTES = frozenset({"_called", "_losses", "_loss_ids"})


def storage(variable: keras.Variable) -> tf.Variable:
    """The tf.Variable behind a Keras variable. Unlike `value`, it is never cast."""
    return variable._value


def set_storage(variable: keras.Variable, value: tf.Variable) -> None:
    variable._value = value
    plain: Any = getattr(type(variable), "plain", type(variable))
    variable.__class__ = _checkpointed_in_blocks(plain) if isinstance(value, Variable) else plain


@functools.cache
def _checkpointed_in_blocks(plain: type) -> type:
    """Keras would checkpoint the whole value, and restore it into a handle that nothing reads.

    TensorFlow goes by an object's class, so it takes a subclass to change that.
    """

    def saveables(variable: keras.Variable) -> Any:
        return storage(variable)._gather_saveables_for_checkpoint()

    def snapshot(variable: keras.Variable, object_map: Any) -> None:
        storage(variable)._copy_trackable_to_cpu(object_map)
        object_map[variable] = object_map[storage(variable)]

    members = {
        "plain": plain,
        "_gather_saveables_for_checkpoint": saveables,
        "_copy_trackable_to_cpu": snapshot,
    }
    return type(plain.__name__, (plain,), members)


def declared_dtype(variable: keras.Variable) -> str:
    """The dtype in which a variable is held. Under mixed precision, `dtype` may be another."""
    return str(variable._dtype)


def take_identity(new: tf.Variable, old: tf.Variable) -> None:
    """Makes optimizers, which know a variable by this id, take the new one for the old."""
    new._unique_id = old._unique_id


def creator() -> Any:
    """The layer, metric, optimizer or seed generator that is making variables now, if any."""
    scopes = global_state.get_global_attribute("name_scope_stack")
    return scopes[-1].caller if scopes else None


def is_outermost_call() -> bool:
    """Whether a layer that is called now gets nothing from a layer or a scope around it."""
    is_nested = global_state.get_global_attribute("current_call_ctx") is not None
    return not (is_nested or in_stateless_scope() or in_symbolic_scope())


def added_losses(layer: keras.Layer) -> list[Any]:
    """What the layer itself gave to `add_loss` in its last call."""
    return list(layer._losses)


def set_added_losses(layer: keras.Layer, losses: Iterable[Any]) -> None:
    layer._losses[:] = losses


def attributes(layer: keras.Layer) -> dict[str, Any]:
    """A layer's attributes, without those in which Keras notes its calls."""
    return {name: value for name, value in vars(layer).items() if name not in _CALL_NOTES}


def declared_inputs(model: keras.Model) -> Any:
    """A nest of KerasTensors like the model's inputs, or None if it has not said what it takes."""
    functional = getattr(model, "_functional", None) or model  # A Sequential holds one.
    if isinstance(functional, keras.Function):
        return functional.input
    shapes = list((model._build_shapes_dict or {}).values())
    return keras.tree.map_shape_structure(keras.KerasTensor, shapes[0]) if shapes else None


def layers(model: keras.Layer) -> Iterator[keras.Layer]:
    """The model and every layer in it, at any depth."""
    return iter(model._flatten_layers())


def has_strategy(model: keras.Layer) -> bool:
    """Whether the model was made in the scope of a tf.distribute strategy."""
    return getattr(model, "_distribute_strategy", None) is not None


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that a layer holds itself, without those of the layers in it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def shape_before_flattening(layer: keras.Layer | None) -> Any:
    """The shape of a quantized layer's float kernel. Keras 3.16 has the second name for it."""
    return getattr(layer, "original_kernel_shape", None) or getattr(layer, "kernel_shape", None)


def is_stored_transposed(kernel: keras.Variable) -> bool:
    """Before Keras 3.16, GPTQ and AWQ store a kernel as outputs by inputs."""
    release = tuple(map(int, keras.__version__.split(".")[:2]))
    return release < (3, 16) and declared_dtype(kernel) == "uint8"


def is_remote(path: Any) -> bool:
    """Whether a path is a URL, or on one of the file systems that only tf.io.gfile reaches."""
    return bool(file_utils.is_remote_path(path))


def backup_files(callback: keras.callbacks.BackupAndRestore) -> list[pathlib.Path]:
    return [pathlib.Path(getattr(callback, name)) for name in _BACKUP_FILES]


def backing_up_into(
    callback: keras.callbacks.BackupAndRestore, folder: pathlib.Path
) -> keras.callbacks.BackupAndRestore:
    """A copy of the callback that writes its files into another folder."""
    moved = copy.copy(callback)
    for name, file in zip(_BACKUP_FILES, backup_files(callback)):
        setattr(moved, name, str(folder / file.name))
    return moved
