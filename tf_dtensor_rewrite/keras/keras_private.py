"""Everything private to Keras that the package relies on."""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.runtime.variable import Variable

if keras.backend.backend() != "tensorflow":
    raise UnsupportedError(
        f"dr.keras needs Keras on TensorFlow, but its backend is {keras.backend.backend()!r}. Set "
        "KERAS_BACKEND=tensorflow before importing Keras."
    )

FROM_VALUE, FROM_INITIALIZER = "_initialize", "_initialize_with_initializer"
"""The methods of Variable that give it its tf.Variable, at once or when a symbolic build ends."""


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

    members = {"plain": plain, "_gather_saveables_for_checkpoint": saveables}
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


def layers(model: keras.Layer) -> Iterator[keras.Layer]:
    """The model and every layer in it, at any depth."""
    return iter(model._flatten_layers())


def has_strategy(model: keras.Layer) -> bool:
    """Whether the model was made in the scope of a tf.distribute strategy."""
    return getattr(model, "_distribute_strategy", None) is not None
