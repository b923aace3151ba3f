"""Shards an optimizer's slots like their variable, outside `dr.keras` too.

The optimizers of `tf_keras` make each slot as a `tf.Variable` inside
`colocate_vars_with(variable)`. For a sharded variable, that scope is given a variable creator.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.runtime.patching import Method, wrap
from tf_dtensor_rewrite.runtime.pieces import pieces_behind


def shard_slots_of(sharded_type: Any) -> None:
    """Hooks into TensorFlow's default strategy, once. Another strategy makes its own slots."""
    if not tf.distribute.has_strategy():
        default: Any = type(tf.distribute.get_strategy().extended)
        _hook(default, sharded_type)


@functools.cache
def _hook(extended_type: Any, sharded_type: Any) -> None:
    @contextlib.contextmanager
    def colocate(original: Method, extended: Any, variable: Any) -> Iterator[None]:
        # Under mixed precision, the variable comes in a wrapper that has the same handle.
        if pieces := pieces_behind(getattr(variable, "handle", None)):
            like = pieces.variable()
            scope = tf.variable_creator_scope(functools.partial(_create, sharded_type, like))
        else:
            scope = original(extended, variable)
        with scope:
            yield

    wrap(extended_type, "colocate_vars_with", colocate)


def _create(
    sharded_type: type, like: Any, create_plain: Callable[..., tf.Variable], **given: Any
) -> tf.Variable:
    """A slot that is not trained, and has its variable's shape, gets its layout too."""
    value, dtype = given["initial_value"], given.get("dtype")
    if given.get("trainable") is False and initial_shape(value, given.get("shape")) == like.shape:
        return sharded_type(
            value, like.layout, dtype=dtype, name=given.get("name"), trainable=False
        )
    return create_plain(**given)


def initial_shape(value: Any, declared: Any) -> tf.TensorShape:
    """That of an initial value. An initializer is not run for it: it may make a huge table."""
    if isinstance(value, functools.partial):
        declared = value.keywords.get("shape", declared)
    return tf.TensorShape(getattr(value, "shape", declared))
