"""Partitions `model(x)`, so that a direct call does not join the model's weights.

Such a call is eager, and its caller expects what an eager call gives: masks on the outputs, fresh
`model.losses`, and the effect of any attribute that was changed since the last call. So masks and
losses pass through the partitioned function, and it is traced again when an attribute changes.

A call that no trace can stand for runs eagerly, on joined weights. That is one under a tape, which
may ask for the gradient of any tensor in it, and one whose Python reads or keeps its tensors.
"""

import dataclasses
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.keras import keras_private, weights
from tf_dtensor_rewrite.keras.steps import Step
from tf_dtensor_rewrite.runtime.composites import ShardedComposite
from tf_dtensor_rewrite.runtime.patching import Method
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor
from tf_dtensor_rewrite.tf_private import could_possibly_record

CACHE = "_partitioned_call"
"""The attribute in which a model keeps its partitioned call."""

_PRIMITIVES = (bool, int, float, str, bytes, type(None))
_ARRAYS = (tf.Tensor, np.ndarray, np.generic)
_ARGUMENTS = (*_PRIMITIVES, *_ARRAYS, tf.RaggedTensor, tf.SparseTensor)
_SETTINGS = (*_PRIMITIVES, *_ARRAYS, keras.Layer, keras.DTypePolicy, types.FunctionType)


class _NeedsEager(Exception):
    """The model's Python cannot be traced."""

    ag_pass_through = True


@dataclasses.dataclass
class _Traced:
    """A model's partitioned call, and the attributes and the variables that it was made for.

    Attributes:
        step: None if the model has to run eagerly.
    """

    step: Step | None
    settings: list[Any]
    variables: list[Any]

    def is_current(self, settings: Sequence[Any], variables: Sequence[Any]) -> bool:
        then, now = [*self.settings, *self.variables], [*settings, *variables]
        return len(then) == len(now) and all(map(_is_same, then, now))


def call(
    original: Method,
    model: keras.Model,
    make_step: Callable[..., Step],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """What `original(*args, **kwargs)` gives, partitioned if the model has sharded weights."""
    if not _can_be_partitioned(model, args, kwargs):
        return original(*args, **kwargs)
    layers = list(keras_private.layers(model))
    settings, traced = _settings(layers), vars(model).get(CACHE)
    if traced is None or (traced.step and not traced.is_current(settings, _variables(model))):
        step = make_step(_forward(original, layers), weights.distribution_of(model), model)
        traced = vars(model)[CACHE] = _Traced(step, settings, [])
    if traced.step is None:
        return original(*args, **kwargs)
    try:
        batch, others = args[:1], (args[1:], kwargs)
        outputs, masks, losses = traced.step(batch, others, _masks((batch, others)))
    except _NeedsEager as reason:
        outputs = original(*args, **kwargs)  # If the arguments were at fault, this says so.
        traced.step = None
        warnings.warn(
            f"{model.name}(x) runs eagerly, and joins each weight, because {reason}", stacklevel=4
        )
        return outputs
    traced.variables = _variables(model)  # A first batch may have moved them.
    _set_masks(outputs, masks)
    for layer, added in zip(layers, losses):
        keras_private.set_added_losses(layer, added)
    return outputs


def _can_be_partitioned(model: keras.Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not (tf.executing_eagerly() and model.built and keras_private.is_outermost_call()):
        return False
    if could_possibly_record() or model.run_eagerly or not weights.is_divided(model):
        return False
    accepted = (*_ARGUMENTS, ShardedTensor, ShardedComposite)
    return all(isinstance(leaf, accepted) for leaf in tf.nest.flatten((args, kwargs)))


def _forward(original: Method, layers: Sequence[keras.Layer]) -> Method:
    """The call as a function of tensors alone, which returns the masks and the losses too."""

    def forward(batch: tuple[Any, ...], others: Any, masks: Sequence[Any]) -> Any:
        _set_masks((batch, others), masks)
        restorers = list(map(_restorer, layers))
        try:
            outputs = original(*batch, *others[0], **others[1])
            _check_nothing_is_kept(layers)
        except Exception as error:
            for restore in restorers:
                restore()
            raise _NeedsEager(f"it cannot be traced: {error}") from None
        return outputs, _masks(outputs), list(map(keras_private.added_losses, layers))

    return forward


def _restorer(layer: keras.Layer) -> Callable[[], None]:
    """Puts a layer's attributes and lists back as they are now, after a trace that failed."""
    attributes = keras_private.attributes(layer)
    lists = [(value, list(value)) for value in attributes.values() if isinstance(value, list)]

    def restore() -> None:
        vars(layer).update(attributes)
        for value, items in lists:
            list.__setitem__(value, slice(None), items)

    return restore


def _check_nothing_is_kept(layers: Sequence[keras.Layer]) -> None:
    """A layer may keep a tensor, such as its attention scores, for the caller to read."""
    graph = tf.compat.v1.get_default_graph()
    for layer in layers:
        for name, value in keras_private.attributes(layer).items():
            if any(tf.is_symbolic_tensor(x) and x.graph is graph for x in _items(value)):
                raise ValueError(f"the layer {layer.name!r} keeps a tensor in `{name}`.")


def _masks(nest: Any) -> list[Any]:
    return [keras_private.get_keras_mask(leaf) for leaf in tf.nest.flatten(nest)]


def _set_masks(nest: Any, masks: Sequence[Any]) -> None:
    for leaf, mask in zip(tf.nest.flatten(nest), masks, strict=True):
        if mask is not None:
            keras_private.set_keras_mask(leaf, mask)


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list | tuple) else [value]


def _settings(layers: Sequence[keras.Layer]) -> list[Any]:
    """All that a trace of the model may have taken from Python, as far as its layers hold it."""
    values = (value for layer in layers for value in keras_private.attributes(layer).values())
    return [item for value in values for item in _items(value) if isinstance(item, _SETTINGS)]


def _variables(model: keras.Model) -> list[Any]:
    return [weakref.ref(keras_private.storage(variable)) for variable in model.variables]


def _is_same(then: Any, now: Any) -> bool:
    is_primitive = type(then) is type(now) and isinstance(now, _PRIMITIVES)
    return then is now or (is_primitive and then == now)
