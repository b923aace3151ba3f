"""Puts a sharded Variable behind a Keras variable: at its birth, or in place of a plain one."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.keras import keras_private, quantized
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.keras.processes import agreed, whole
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.devices import spans_processes
from tf_dtensor_rewrite.runtime.context import is_partitioning
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.resharding import relayout
from tf_dtensor_rewrite.runtime.variable import Variable
from tf_dtensor_rewrite.search.parallel import sharded_further
from tf_dtensor_rewrite.targets.traits import traits_of

whole_reader = contextvars.ContextVar[Callable[[Any], tf.Tensor] | None]("reader", default=None)
"""How a weight is read while this process writes a file for the others. See `files`."""

after_read = contextvars.ContextVar[Callable[[Any, tf.Tensor], tf.Tensor] | None](
    "after_read", default=None
)
"""What becomes of a weight's value while a model's layers are traced. See `stage_calls`."""


class Weight(Variable):
    """A sharded variable that Keras can read whole, as it does to save a model or call it eagerly.

    Every process runs the same script, so they all come to such a read together.

    Attributes:
        model_mesh: If the variable lies on one stage, the mesh of all the stages.
        is_provisional: Whether it will move once the model's graph is known. It no longer does
            after a partitioned function has read it, since that function would be left behind.
    """

    model_mesh: Mesh | None = None
    is_provisional = False

    def value(self) -> tf.Tensor:
        self.is_provisional = self.is_provisional and not is_partitioning()
        value, then = super().value(), after_read.get()
        return then(self, value) if then else value

    def read_whole(self) -> tf.Tensor:
        if tf.executing_eagerly():
            read = whole_reader.get()
            return read(self) if read else self.read_together()
        mesh = self.model_mesh or self.layout.mesh
        is_out_of_reach = not mesh.devices or spans_processes(mesh.devices)
        if is_out_of_reach and keras_private.in_symbolic_scope():
            # Keras is tracing a layer only to learn the shape of its output.
            return tf.raw_ops.Placeholder(dtype=self.dtype, shape=self.shape)
        return super().read_whole()

    def read_together(self) -> tf.Tensor:
        return whole(self.read_sharded(), self.model_mesh)


def mark_distributed(
    weight: keras.Variable, layer: keras.Layer | None, distribution: Distribution
) -> None:
    """Records a distribution on a weight, and on the layer that holds it."""
    weight.distribution = distribution
    weight.layer_ref = None if layer is None else weakref.ref(layer)
    weight.is_added_later = layer is not None and layer.built
    if layer is not None:
        layer.weight_distribution = distribution


def distribution_of(layer: keras.Layer) -> Distribution | None:
    """How a layer or a model is distributed, if any of its weights is."""
    found = (getattr(weight, "distribution", None) for weight in layer.weights)
    return next(filter(None, found), None)


def distribution_for_new_weights(layer: keras.Layer) -> Distribution | None:
    """That of the layer's weights. `quantize` may have deleted them all, so the layer keeps it."""
    return getattr(layer, "weight_distribution", None) or distribution_of(layer)


def wanted_layout(
    distribution: Distribution, weight: keras.Variable, shape: Shape, layer: keras.Layer | None
) -> Layout:
    """The layout that a distribution gives one of a layer's weights."""
    pattern = distribution.pattern_for(weight.path)
    if pattern and quantized.is_quantized_kernel(weight):
        return quantized.kernel_layout(pattern, weight, shape, layer)
    return distribution.as_held(distribution.weight_layout(weight.path, shape), shape)


def layout_at_birth(weight: keras.Variable, shape: Shape) -> Layout:
    """The layout of a new weight that `mark_distributed` has marked."""
    layer = weight.layer_ref() if weight.layer_ref else None
    try:
        return wanted_layout(weight.distribution, weight, shape, layer)
    except LayoutError:
        # A pattern such as "up/kernel.*" also matches the scales that `quantize` adds, whose rank
        # is another. An error there would leave the layer without its kernel.
        if not weight.is_added_later:
            raise
        return Layout.replicated(weight.distribution.mesh, len(shape))


def layout_of(variable: Any) -> Layout | None:
    """The layout of a Keras or TensorFlow variable, if it is sharded."""
    held = keras_private.storage(variable) if isinstance(variable, keras.Variable) else variable
    return held.layout if isinstance(held, Variable) else None


def is_divided(model: keras.Layer) -> bool:
    """Whether some weight is missing, in whole or in part, from some of the model's devices."""
    held = (keras_private.storage(weight) for weight in model.weights)
    return any(isinstance(w, Weight) and (w.layout.axes or w.model_mesh) for w in held)


def slot_layout(weight: Any) -> Layout | None:
    """The layout of an optimizer's state for a weight, if that weight is sharded."""
    layout, distribution = layout_of(weight), getattr(weight, "distribution", None)
    if not (layout and distribution):
        return layout
    return sharded_further(layout, tuple(weight.shape), distribution.optimizer_axes)


def initialize(variable: keras.Variable, source: Any, layout: Layout) -> None:
    """Gives a new Keras variable its first value, from an initializer or a tensor."""
    dtype = keras_private.declared_dtype(variable)
    if callable(source):
        with tf.init_scope():
            source = _initial_value(source, tuple(variable.shape), dtype, layout)
    held = Weight(source, layout, dtype=dtype, name=variable.name, trainable=variable.trainable)
    keras_private.set_storage(variable, held)


def _initial_value(initializer: Any, shape: Shape, dtype: str, layout: Layout) -> Any:
    """Keras's own initializers are traced once for each shape, not once for each variable.

    On an abstract mesh, where a variable has only a type, they are not traced at all.
    """
    kind: Any = type(initializer)
    is_builtin = kind.__module__.startswith("keras.")
    if is_builtin and not layout.mesh.devices:
        return tf.TensorSpec(shape, dtype)
    settings = initializer.get_config() if is_builtin else {}
    seed = getattr(initializer, "seed", 0)
    is_simple = all(isinstance(v, int | float | str | None) for v in (seed, *settings.values()))
    if not (is_builtin and is_simple):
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

    config = Config(fuse=False, collectives=traits_of(layout.mesh).collectives_for_one_call)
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
    """Frees a replaced variable's value, and leaves one of a shape that no op will accept.

    A function traced earlier would otherwise keep the old value alive, and silently go on using it.
    """
    with tf.init_scope():
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([0] * 8, dtype))


def optimizers(model: keras.Layer) -> Iterator[keras.Optimizer]:
    """Those that the model or any layer in it holds."""
    for layer in keras_private.layers(model):
        for value in vars(layer).values():
            held = list(value.values()) if isinstance(value, dict) else value
            members = held if isinstance(held, list | tuple) else [held]
            yield from (member for member in members if isinstance(member, keras.Optimizer))


def sharded_state(model: keras.Layer) -> list[Weight]:
    """The sharded variables behind a model's weights and its optimizers' state."""
    state = [variable for optimizer in optimizers(model) for variable in optimizer.variables]
    held = map(keras_private.storage, [*model.weights, *state])
    return [variable for variable in held if isinstance(variable, Weight)]


def slots(
    optimizer: keras.Optimizer, weights: Iterable[keras.Variable]
) -> Iterator[tuple[keras.Variable, keras.Variable]]:
    """The state that an optimizer has for the weights, each with the weight that it belongs to.

    Keras names a slot after its weight: `up_kernel_momentum` belongs to `up/kernel`. So words are
    dropped from the end of the name until a weight of the same shape is left.
    """
    owners = {(w.path.replace("/", "_"), tuple(w.shape)): w for w in weights}
    for slot in optimizer.variables:
        words = slot.name.split("_")
        for count in reversed(range(1, len(words))):
            owner = owners.get(("_".join(words[:count]), tuple(slot.shape)))
            if owner is not None:
                yield slot, owner
                break


def shard_slots(optimizer: keras.Optimizer, weights: Iterable[keras.Variable]) -> None:
    """Lays out the state that an optimizer already has."""
    moved, layouts = [], []
    for slot, weight in slots(optimizer, weights):
        if layout := slot_layout(weight):
            moved.append(slot)
            layouts.append(layout)
    shard_in_place(moved, layouts)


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
