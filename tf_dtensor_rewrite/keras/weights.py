"""Puts a sharded Variable behind a Keras variable: at its birth, or in place of a plain one."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.keras import keras_private
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.keras.processes import Weight, agreed
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.resharding import relayout
from tf_dtensor_rewrite.runtime.variable import Variable


def distribution_of(layer: keras.Layer) -> Distribution | None:
    """How a layer or a model is distributed, if any of its weights is."""
    found = (getattr(weight, "distribution", None) for weight in layer.weights)
    return next(filter(None, found), None)


def layout_of(variable: Any) -> Layout | None:
    """The layout of a Keras or TensorFlow variable, if it is sharded."""
    held = keras_private.storage(variable) if isinstance(variable, keras.Variable) else variable
    return held.layout if isinstance(held, Variable) else None


def initialize(variable: keras.Variable, source: Any, layout: Layout) -> None:
    """Gives a new Keras variable its first value, from an initializer or a tensor."""
    dtype = keras_private.declared_dtype(variable)
    if callable(source):
        with tf.init_scope():
            source = _initial_value(source, tuple(variable.shape), dtype, layout)
    held = Weight(source, layout, dtype=dtype, name=variable.name, trainable=variable.trainable)
    keras_private.set_storage(variable, held)


def _initial_value(initializer: Any, shape: Shape, dtype: str, layout: Layout) -> Any:
    """Keras's own initializers are traced once for each shape, not once for each variable."""
    kind: Any = type(initializer)
    is_builtin = kind.__module__.startswith("keras.")
    settings = initializer.get_config() if is_builtin else {}
    seed = getattr(initializer, "seed", 0)
    is_simple = all(isinstance(v, int | float | str | None) for v in (seed, *settings.values()))
    if not (is_builtin and is_simple and layout.mesh.devices):
        return lambda: initializer(shape, dtype=dtype)
    if "seed" in settings:
        settings["seed"] = 0  # The real one is an argument of the function.
    draw = _partitioned_initializer(kind, tuple(settings.items()), layout)
    return draw(agreed(np.array([seed, 0]), layout.mesh, lambda _: None), shape, dtype)


@functools.lru_cache(maxsize=256)
def _partitioned_initializer(kind: Any, settings: tuple[Any, ...], layout: Layout) -> Function:
    def draw(seed: tf.Tensor, shape: Shape, dtype: str) -> tf.Tensor:
        initializer = kind(**dict(settings))
        initializer.seed = _GivenSeed(seed)
        return relayout(initializer(shape, dtype=dtype), layout)

    # As for any Variable, the host makes a TPU's blocks.
    config = Config(fuse=False, collectives="local" if layout.mesh.device_type == "TPU" else "auto")
    return Function(tf.function(draw, autograph=False), layout.mesh, config)


class _GivenSeed(keras.random.SeedGenerator):
    """Passes a traced seed to an initializer, which takes only an integer or a generator."""

    def __init__(self, seed: tf.Tensor) -> None:
        self._seed = seed

    def next(self, ordered: bool = True) -> tf.Tensor:
        return self._seed


def shard_in_place(variables: Sequence[keras.Variable], layouts: Sequence[Layout]) -> None:
    """Moves each variable's value onto the mesh. Those that share their storage go on doing so."""
    sharers: dict[int, list[keras.Variable]] = {}
    wanted: dict[int, Layout] = {}
    for variable, layout in zip(variables, layouts, strict=True):
        key = id(keras_private.storage(variable))
        sharers.setdefault(key, []).append(variable)
        wanted.setdefault(key, layout)
    for key, group in sharers.items():
        old = keras_private.storage(group[0])
        if layout_of(old) == wanted[key]:
            continue
        new = Weight(old, wanted[key], name=_name(old), trainable=old.trainable)
        keras_private.take_identity(new, old)
        for variable in group:
            keras_private.set_storage(variable, new)
        for handle in old._held.handles if isinstance(old, Variable) else [old.handle]:
            weakref.finalize(old, _empty, handle, old.dtype).atexit = False


def _name(held: tf.Variable) -> str:
    """Copies keep it: an optimizer excludes variables from weight decay by this name."""
    return str(held.name).removesuffix(":0")


def _empty(handle: tf.Tensor, dtype: tf.DType) -> None:
    """A function traced earlier would keep the old value alive, and silently go on using it."""
    with tf.init_scope():
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([0] * 8, dtype))


def optimizers(model: keras.Layer) -> Iterator[keras.Optimizer]:
    """Those that the model or any layer in it holds."""
    for layer in keras_private.layers(model):
        yield from (each for each in vars(layer).values() if isinstance(each, keras.Optimizer))


def slots(
    optimizer: keras.Optimizer, weights: Iterable[keras.Variable]
) -> Iterator[tuple[keras.Variable, keras.Variable]]:
    """The state that an optimizer has for the weights, each with the weight it is named after."""
    owners = {(w.path.replace("/", "_"), tuple(w.shape)): w for w in weights}
    for slot in optimizer.variables:
        name, owner = slot.name, None
        while owner is None and (name := name.rpartition("_")[0]):
            owner = owners.get((name, tuple(slot.shape)))
        if owner is not None:
            yield slot, owner


def shard_slots(optimizer: keras.Optimizer, weights: Iterable[keras.Variable]) -> None:
    """Lays out the state that an optimizer already has."""
    moves = [(slot, k) for slot, owner in slots(optimizer, weights) if (k := layout_of(owner))]
    shard_in_place([slot for slot, _ in moves], [layout for _, layout in moves])


@contextlib.contextmanager
def unsharded(variables: Iterable[keras.Variable]) -> Iterator[None]:
    """For a while, puts a plain copy in the host's memory behind each sharded variable."""
    with contextlib.ExitStack() as restore:
        for variable in filter(layout_of, variables):
            held = keras_private.storage(variable)
            restore.callback(keras_private.set_storage, variable, held)
            with tf.device("CPU:0"):
                copy = tf.Variable(held.value(), trainable=held.trainable, name=_name(held))
            keras_private.set_storage(variable, copy)
        yield
