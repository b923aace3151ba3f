"""What users call: `distribute` and `scope`, and the functions that show what they did."""

import collections
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import LayoutError, UnsupportedError
from tf_dtensor_rewrite.keras import (
    direct_calls,
    files,
    graph_layouts,
    hooks,
    keras_private,
    parallel,
    weights,
)
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.keras.parallel import AxisNames
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.report import Program
from tf_dtensor_rewrite.runtime.patching import setting
from tf_dtensor_rewrite.runtime.tensor import TensorSpec
from tf_dtensor_rewrite.search import Plan

_KINDS = ("train", "test", "predict", "generate")
_COMPILED = (*(f"{kind}_function" for kind in _KINDS), direct_calls.CACHE)


def distribute(
    model: keras.Model,
    mesh: Mesh,
    layouts: Any,
    *,
    batch_axis: AxisNames = None,
    sequence_axis: AxisNames = None,
    config: Config | None = None,
) -> keras.Model:
    """Shards a built model in place, with its optimizer's state, and returns it.

    Args:
        layouts: A `Parallel`, which says what each axis is for. Or a mapping from a regex on the
            end of a weight's path to specs, in which the first match wins and other weights are
            replicated; a keras.distribution.LayoutMap; or "fsdp", which shards every weight of
            rank 2 or more over `batch_axis` and `sequence_axis`. With "auto", or an `Auto` for its
            options, a search chooses when the model sees its first batch.
        batch_axis: The mesh axis, or the axes, along which batches are split.
        sequence_axis: Those along which the second dimension of a batch is split.
        config: How the model's steps are partitioned.
    """
    _check_model(model)
    distribution = parallel.parse(mesh, layouts, batch_axis, config, sequence_axis)
    variables = model.weights
    distribution.check_patterns([weight.path for weight in variables])
    layers = keras_private.layers(model)
    holders = {id(w): layer for layer in layers for w in keras_private.own_weights(layer)}
    waiting = [weight for weight in variables if distribution.awaits_graph(weight.path)]
    chosen = graph_layouts.from_declared_inputs([model], waiting, distribution)
    wanted = [
        chosen.get(id(w))
        or weights.wanted_layout(distribution, w, tuple(w.shape), holders.get(id(w)))
        for w in variables
    ]
    for layer in keras_private.layers(model):
        for name in _COMPILED:  # They hold on to the unsharded weights.
            if getattr(layer, name, None) is not None:
                setattr(layer, name, None)
    weights.shard_in_place(variables, wanted)
    for weight in variables:
        weights.mark_distributed(weight, holders.get(id(weight)), distribution)
    for weight in waiting:
        keras_private.storage(weight).is_provisional = id(weight) not in chosen
    for optimizer in weights.optimizers(model):
        weights.shard_slots(optimizer, variables)
    files.install_in_keras_hub()
    return model


@contextlib.contextmanager
def scope(
    mesh: Mesh,
    layouts: Any,
    *,
    batch_axis: AxisNames = None,
    sequence_axis: AxisNames = None,
    config: Config | None = None,
) -> Iterator[None]:
    """Weights created inside are born sharded, with the values that they would have had anyway.

    A model that has such weights is distributed. The arguments are those of `distribute`.
    """
    opened = hooks.Scope(parallel.parse(mesh, layouts, batch_axis, config, sequence_axis))
    with setting(hooks.open_scope, opened):
        yield
    if not opened.paths:
        raise LayoutError(
            "No weight was created in dr.keras.scope, so nothing was sharded. Build the model "
            "inside the scope: give it a keras.Input, or call model.build(input_shape)."
        )
    opened.distribution.check_patterns(opened.paths)
    graph_layouts.settle_by_declared_inputs(opened.models, opened.distribution)
    files.install_in_keras_hub()


def lower(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Program:
    """The plan for one training step of a compiled, distributed model on this batch.

    The batch may be given as tf.TensorSpecs. It is not preprocessed.
    """
    distribution = weights.distribution_of(model)
    if distribution is None or not model.compiled:
        raise UnsupportedError(
            f"The model {model.name!r} has no training step to plan. Call dr.keras.distribute and "
            "model.compile first."
        )
    batch = tf.nest.map_structure(lambda t: _split_spec(t, distribution), (x, y, sample_weight))
    return hooks.partitioned_step(model, "train", distribution).lower(batch)


def _split_spec(leaf: Any, distribution: Distribution) -> Any:
    """One tensor of a batch as the step receives it: each device has only its own rows."""
    if not isinstance(leaf, tf.Tensor | tf.TensorSpec | np.ndarray):
        return leaf
    layout = distribution.batch_layout(tuple(leaf.shape))
    return TensorSpec(leaf.shape, leaf.dtype, layout) if layout else leaf


def plan(model: keras.Model) -> Plan:
    """What the search chose for a model with `layouts="auto"`. `to_keras()` gives the mapping."""
    distribution = weights.distribution_of(model)
    if not (distribution and distribution.search and distribution.search.plan):
        raise UnsupportedError(
            f"No layouts have been searched for {model.name!r}. Distribute it with "
            'layouts="auto", and then run a step or call dr.keras.lower.'
        )
    return distribution.search.plan


def layout_map(model: keras.Model) -> dict[str, list[Any]]:
    """How the sharded weights lie now, as a mapping that `distribute` or `overrides` can take.

    Paths that differ only in their numbers share one entry, if their layouts are the same.
    """
    families: dict[str, dict[str, list[Any]]] = collections.defaultdict(dict)
    for weight in model.weights:
        layout = weights.layout_of(weight)
        pattern = f"^{re.escape(weight.path)}"
        family = r"\d+".join(map(re.escape, re.split(r"\d+", weight.path)))
        families[f"^{family}"][pattern] = list(layout.specs) if layout else []
    mapping: dict[str, list[Any]] = {}
    for family, members in families.items():
        first, *others = members.values()
        mapping |= {family: first} if others and others == [first] * len(others) else members
    return {pattern: specs for pattern, specs in mapping.items() if any(specs)}


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise UnsupportedError(f"dr.keras.distribute takes a Keras 3 model, not {model!r}.")
    if not model.weights or any(keras_private.storage(w) is None for w in model.weights):
        raise UnsupportedError(
            f"The model {model.name!r} is not built, or has no weights. Call it on a batch or call "
            "model.build(input_shape) first, or build it under dr.keras.scope."
        )
    if keras_private.has_strategy(model):
        raise UnsupportedError(
            f"The model {model.name!r} was made in a strategy's scope, which mirrors its weights. "
            "Make it outside, and pass a TPUStrategy to the mesh: Mesh(axes, strategy=strategy)."
        )
