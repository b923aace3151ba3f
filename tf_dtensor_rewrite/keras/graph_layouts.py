"""Traces a model, so that `Parallel` can lay out its weights by the way in which they are used.

A model that declares its inputs is traced on them as soon as it is distributed. The weights of any
other stay spread over the devices until one of its steps sees a batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.keras import keras_private, weights
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime.arguments import Arguments
from tf_dtensor_rewrite.runtime.tracing import Trace, trace
from tf_dtensor_rewrite.search.parallel import parallel_layouts

_Chosen = dict[int, Layout]
"""Layouts by the ids of Keras variables."""

_EXAMPLE_BATCH = 8
_EXAMPLE_SIZES = (64, 4)
"""Tried in turn for the other open sizes. Pooling needs a large one, and positions a small one."""


def settle(model: keras.Model, step: Callable[[Any], Any], batch: Any) -> None:
    """Moves the weights that still wait for a graph, by that of a step."""
    if waiting := _provisional([model]):
        traced = _traced(step, batch, model)
        _move([model], waiting, _choose(traced, model, waiting[0].distribution))


def settle_by_declared_inputs(models: Sequence[keras.Model], distribution: Distribution) -> None:
    """Moves those weights that wait for a graph, and that a model with known inputs uses."""
    waiting = _provisional(models)
    chosen = from_declared_inputs(models, waiting, distribution)
    _move(models, [weight for weight in waiting if id(weight) in chosen], chosen)


def from_declared_inputs(
    models: Iterable[keras.Model], waiting: Iterable[keras.Variable], distribution: Distribution
) -> _Chosen:
    """Layouts for as many of the weights as the models, or those inside them, can be traced for."""
    chosen: _Chosen = {}
    left = set(map(id, waiting))
    inner = (layer for model in models if left for layer in keras_private.layers(model))
    candidates = [layer for layer in inner if isinstance(layer, keras.Model)]
    for model in sorted(candidates, key=lambda each: -len(list(keras_private.layers(each)))):
        if left.isdisjoint(map(id, model.weights)) or not (traced := _traced_on_example(model)):
            continue
        found = _choose(traced, model, distribution)
        chosen |= {key: found[key] for key in left & found.keys()}
        left -= found.keys()
    return chosen


def _provisional(models: Iterable[keras.Model]) -> list[keras.Variable]:
    unique = {id(weight): weight for model in models for weight in model.weights}.values()
    return [w for w in unique if getattr(keras_private.storage(w), "is_provisional", False)]


def _traced(function: Callable[[Any], Any], batch: Any, model: keras.Model) -> Trace:
    """A trace that is only looked at, and so does not fix the weights where they lie."""
    waiting = _provisional([model])
    try:
        return trace(function, Arguments((batch,), {}))
    finally:
        for weight in waiting:
            keras_private.storage(weight).is_provisional = True


def _traced_on_example(model: keras.Model) -> Trace | None:
    for example in _examples(model):
        try:
            return _traced(model, example, model)
        except Exception:  # The example was a guess. A real batch will show any real error.
            continue
    return None


def _examples(model: keras.Model) -> Iterator[Any]:
    """Inputs that the model may take. One that knows only their shapes gets floats, as in Keras."""
    declared = keras_private.declared_inputs(model)
    for size in _EXAMPLE_SIZES if declared is not None else ():

        def example(tensor: keras.KerasTensor, size: int = size) -> tf.TensorSpec:
            sizes = [n or (size if dim else _EXAMPLE_BATCH) for dim, n in enumerate(tensor.shape)]
            return tf.TensorSpec(sizes, tensor.dtype)

        yield keras.tree.map_structure(example, declared)


def _choose(traced: Trace, model: keras.Model, distribution: Distribution) -> _Chosen:
    """A layout for each weight of the model that the trace uses."""
    places = {id(held): index for index, held in traced.captured_variables().items()}
    used = [places.get(id(keras_private.storage(weight))) for weight in model.weights]
    found = parallel_layouts(
        pipeline.simplify(traced.graph),
        {index for index in used if index is not None},
        distribution.mesh,
        distribution.kinds,
        inputs=range(len(traced.graph.params) - len(traced.captures)),
    )
    pairs = ((weight, index) for weight, index in zip(model.weights, used) if index is not None)
    return {id(w): distribution.as_held(found[index], tuple(w.shape)) for w, index in pairs}


def _move(
    models: Iterable[keras.Model], variables: Sequence[keras.Variable], chosen: _Chosen
) -> None:
    """Puts each variable in its chosen layout for good, or leaves it in its present one."""
    moved = [weight for weight in variables if id(weight) in chosen]
    weights.shard_in_place(moved, [chosen[id(weight)] for weight in moved])
    for weight in variables:
        keras_private.storage(weight).is_provisional = False
    for optimizer in (each for model in models if variables for each in weights.optimizers(model)):
        weights.shard_slots(optimizer, variables)
