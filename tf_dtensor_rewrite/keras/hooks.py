"""Wraps the few methods of Keras that create variables, trace layers and compile steps.

Keras has no place to plug into, and a hook on one model would miss an optimizer made for a custom
loop, or a model built around a distributed one. So the hooks are on the classes, and each passes
straight through unless sharded weights are involved.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_dtensor_rewrite.keras import direct_calls, keras_private, stage_calls, steps, weights
from tf_dtensor_rewrite.keras.auto_step import step_of
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.keras.parallel import Staged
from tf_dtensor_rewrite.keras.stage_step import StagedStep
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import source_lines
from tf_dtensor_rewrite.runtime.context import is_partitioning
from tf_dtensor_rewrite.runtime.patching import Method, setting, wrap


@dataclasses.dataclass(frozen=True)
class Scope:
    """An open `dr.keras.scope`, with the paths of the weights born in it, and its models."""

    distribution: Distribution
    paths: list[str] = dataclasses.field(default_factory=list)
    models: list[keras.Model] = dataclasses.field(default_factory=list)


open_scope = contextvars.ContextVar[Scope | None]("open_scope", default=None)
_slot_layout = contextvars.ContextVar[Layout | None]("slot_layout", default=None)
_is_stock_step = contextvars.ContextVar("is_stock_step", default=False)


def install() -> None:
    wrap(keras.Variable, "__init__", _new_variable)
    wrap(keras.Variable, keras_private.FROM_VALUE, _initialize)
    wrap(keras.Variable, keras_private.FROM_INITIALIZER, _initialize)
    wrap(keras_private.Trainer, "__init__", _new_model)  # Keras reads the signature of Model's.
    keras.Model.__call__ = _call_model
    wrap(keras.Optimizer, "add_variable_from_reference", _add_slot)
    wrap(keras.Optimizer, "apply", _apply)
    wrap(keras.Metric, "add_variable", _add_metric_variable)
    wrap(keras_private.name_scope, "__enter__", _enter_name_scope)
    for kind in ("train", "test", "predict"):
        wrap(keras.Model, f"make_{kind}_function", functools.partial(_make_function, kind))
    keras.Model.generate_function = _GenerateFunction()


def _new_variable(original: Method, variable: keras.Variable, *args: Any, **kwargs: Any) -> None:
    """Notes how a weight is distributed. Its value may come later, when a symbolic build ends."""
    creator, scope = keras_private.creator(), open_scope.get()
    layer = creator if isinstance(creator, keras.Layer) else None
    if isinstance(creator, keras.Optimizer | keras.Metric | keras.random.SeedGenerator):
        scope = None
    if scope:
        weights.mark_distributed(variable, layer, scope.distribution)
    elif layer is not None and (distribution := weights.distribution_for_new_weights(layer)):
        weights.mark_distributed(variable, layer, distribution)  # As for LoRA and `quantize`.
    original(variable, *args, **kwargs)
    if scope:
        scope.paths.append(variable.path)


def _initialize(original: Method, variable: keras.Variable, source: Any) -> None:
    layout = _slot_layout.get()
    if distribution := getattr(variable, "distribution", None):
        shape = variable.shape if callable(source) else source.shape
        layout = weights.layout_at_birth(variable, tuple(shape))
    if layout is None or isinstance(source, tf.Variable):
        original(variable, source)
    else:
        weights.initialize(variable, source, layout)
        if distribution and distribution.awaits_graph(variable.path):
            keras_private.storage(variable).is_provisional = True


def _new_model(original: Method, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if scope := open_scope.get():
        scope.models.append(model)


@tf.autograph.experimental.do_not_convert
def _call_model(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    original = super(keras.Model, model).__call__
    return direct_calls.call(original, model, _step, args, kwargs)


def _enter_name_scope(original: Method, scope: Any) -> Any:
    """Lets a plan name the layer, the loss or the optimizer that an op belongs to."""
    entered = original(scope)
    if is_partitioning():
        source_lines.label_name_scope(keras_private.current_path())
    return entered


def _add_slot(
    original: Method, optimizer: keras.Optimizer, reference_variable: Any, *args: Any, **kwargs: Any
) -> keras.Variable:
    layout = weights.slot_layout(reference_variable)
    with setting(_slot_layout, layout):
        slot = original(optimizer, reference_variable, *args, **kwargs)
    if layout and isinstance(staged := getattr(reference_variable, "distribution", None), Staged):
        keras_private.storage(slot).model_mesh = staged.mesh
    return slot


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

    A tf.function that creates variables is traced twice, and the first trace is discarded. Here
    that happens to the small function, and not to the whole step around it.
    """
    built: list[Any] = []

    @tf.function(autograph=False)
    def once() -> None:
        if not built:
            built.append(build())

    once.get_concrete_function()
    return built.pop()


def partitioned_step(model: keras.Model, kind: str, distribution: Distribution) -> steps.Step:
    """The model's "train", "test" or "predict" step.

    Keras's own steps trace the same ops whether or not their optimizer and metrics are built yet,
    so they are traced once (see `_traced_aside`). A user's step, or one that scales the loss, may
    trace other ops the first time, so it is traced twice as usual.
    """
    method = getattr(model, f"{kind}_step")
    is_stock = getattr(method, "__func__", None) is getattr(keras.Model, f"{kind}_step")
    scales = isinstance(getattr(model, "optimizer", None), keras.optimizers.LossScaleOptimizer)

    def step(data: Any) -> Any:
        with setting(_is_stock_step, is_stock and not scales):
            return method(data)

    options = {"trains": kind == "train", "jit_compile": model.jit_compile}
    return _step(step, distribution, model, **options)


def _step(
    step: Method, distribution: Distribution, model: keras.Model, **options: bool
) -> steps.Step:
    kind = StagedStep if isinstance(distribution, Staged) else step_of
    return kind(step, distribution, model, **options)  # type: ignore[arg-type]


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
            generate = function.python_function
            if isinstance(distribution, Staged):
                generate = stage_calls.on_whole_mesh(generate, distribution)
            function = step_of(
                generate, distribution, model, autograph=True, jit_compile=model.jit_compile
            )
        vars(model)["generate_function"] = function
