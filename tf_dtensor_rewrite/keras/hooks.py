"""Wraps the few methods of Keras through which variables are born and steps are compiled.

Keras has no place to plug into, and a hook on one model would miss an optimizer made for a custom
loop, or a model built around a distributed one. So the hooks are on the classes, and each passes
straight through unless sharded weights are involved.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_dtensor_rewrite.keras import keras_private, steps, weights
from tf_dtensor_rewrite.keras.auto_step import step_of
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.layouts import Layout

Method = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Scope:
    """An open `dr.keras.scope`, with the paths of the weights born in it."""

    distribution: Distribution
    paths: list[str] = dataclasses.field(default_factory=list)


open_scope = contextvars.ContextVar[Scope | None]("open_scope", default=None)
_slot_layout = contextvars.ContextVar[Layout | None]("slot_layout", default=None)
_is_stock_step = contextvars.ContextVar("is_stock_step", default=False)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def install() -> None:
    _wrap(keras.Variable, "__init__", _new_variable)
    _wrap(keras.Variable, keras_private.FROM_VALUE, _initialize)
    _wrap(keras.Variable, keras_private.FROM_INITIALIZER, _initialize)
    _wrap(keras.Optimizer, "add_variable_from_reference", _add_slot)
    _wrap(keras.Optimizer, "apply", _apply)
    _wrap(keras.Metric, "add_variable", _add_metric_variable)
    for kind in ("train", "test", "predict"):
        _wrap(keras.Model, f"make_{kind}_function", functools.partial(_make_function, kind))
    _wrap(keras.Model, "export", _export)
    keras.Model.generate_function = _GenerateFunction()


def _wrap(owner: type, name: str, hook: Method) -> None:
    """Has a method call `hook` instead, with the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, tf.autograph.experimental.do_not_convert(method))


def _new_variable(original: Method, variable: keras.Variable, *args: Any, **kwargs: Any) -> None:
    """Notes how a weight is distributed. Its value may come later, when a symbolic build ends."""
    creator, scope = keras_private.creator(), open_scope.get()
    if isinstance(creator, keras.Optimizer | keras.Metric | keras.random.SeedGenerator):
        scope = None
    if scope:
        variable.distribution = scope.distribution
    elif isinstance(creator, keras.Layer):  # As when LoRA adds weights to a distributed layer.
        variable.distribution = weights.distribution_of(creator)
    original(variable, *args, **kwargs)
    if scope:
        scope.paths.append(variable.path)


def _initialize(original: Method, variable: keras.Variable, source: Any) -> None:
    layout = _slot_layout.get()
    if distribution := getattr(variable, "distribution", None):
        shape = variable.shape if callable(source) else source.shape
        layout = distribution.weight_layout(variable.path, tuple(shape))
    if layout is None or isinstance(source, tf.Variable):
        original(variable, source)
    else:
        weights.initialize(variable, source, layout)


def _add_slot(
    original: Method, optimizer: keras.Optimizer, reference_variable: Any, *args: Any, **kwargs: Any
) -> keras.Variable:
    with setting(_slot_layout, weights.layout_of(reference_variable)):
        return original(optimizer, reference_variable, *args, **kwargs)


def _apply(
    original: Method, optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None
) -> Any:
    if not optimizer.built and trainable_variables is not None and _is_stock_step.get():
        trainable_variables = list(trainable_variables)
        _traced_aside(lambda: optimizer.build(trainable_variables))
        optimizer.built = True
    return original(optimizer, grads, trainable_variables)


def _add_metric_variable(original: Method, *args: Any, **kwargs: Any) -> keras.Variable:
    add = functools.partial(original, *args, **kwargs)
    return _traced_aside(add) if _is_stock_step.get() else add()


def _traced_aside(build: Callable[[], Any]) -> Any:
    """Creates variables in a small trace of their own, so that the step is traced only once.

    A tf.function that creates variables discards its first trace. This one is discarded in its
    stead, with the same outcome for any other op that `build` runs.
    """
    built: list[Any] = []

    @tf.function(autograph=False)
    def once() -> None:
        if not built:
            built.append(build())

    once.get_concrete_function()
    return built.pop()


def _export(original: Method, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    with weights.unsharded(model.weights):
        return original(model, *args, **kwargs)


def partitioned_step(model: keras.Model, kind: str, distribution: Distribution) -> steps.Step:
    """The model's "train", "test" or "predict" step.

    Keras's own steps do the same whether or not their optimizer and metrics are built, so their
    first trace can be kept. Another step may not, and neither does scaling the loss.
    """
    method = getattr(model, f"{kind}_step")
    is_stock = getattr(method, "__func__", None) is getattr(keras.Model, f"{kind}_step")
    scales = isinstance(getattr(model, "optimizer", None), keras.optimizers.LossScaleOptimizer)

    def step(data: Any) -> Any:
        with setting(_is_stock_step, is_stock and not scales):
            return method(data)

    return step_of(step, distribution, model, trains=kind == "train")


def _make_function(kind: str, original: Method, model: keras.Model, force: bool = False) -> Any:
    is_made = getattr(model, f"{kind}_function") is not None and not force
    if is_made or model.run_eagerly or not (distribution := weights.distribution_of(model)):
        return original(model, force)
    step = partitioned_step(model, kind, distribution)
    if kind == "predict":
        model.predict_function = steps.over_batches(step)
    else:
        setattr(model, f"{kind}_function", steps.over_iterator(step, model.steps_per_execution))
    return None


class _GenerateFunction:
    """Partitions the tf.function that a keras-hub task stores, without importing keras-hub."""

    def __get__(self, model: keras.Model | None, owner: type) -> Any:
        if model is None or "generate_function" not in vars(model):
            raise AttributeError("generate_function")
        return vars(model)["generate_function"]

    def __set__(self, model: keras.Model, function: Any) -> None:
        is_traced = isinstance(function, tf.types.experimental.PolymorphicFunction)
        if is_traced and (distribution := weights.distribution_of(model)):
            function = step_of(function.python_function, distribution, model, autograph=True)
        vars(model)["generate_function"] = function
