"""Shards the variables that other code makes with `tf.Variable`, as the layers of tf_keras do."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.slots import initial_shape
from tf_dtensor_rewrite.runtime.variable import Variable

LayoutOf = Callable[[str, tf.TensorShape], Layout | None]

_OPTIONS = ("dtype", "name", "trainable", "constraint", "synchronization", "aggregation")


def variable_scope(layout_of: LayoutOf) -> contextlib.AbstractContextManager[None]:
    """Inside it, `tf.Variable(...)` makes a `dr.Variable`. It stands where `strategy.scope()` did.

    Args:
        layout_of: Takes a variable's name, such as "dense/kernel", and its shape. Returns its
            layout, or None for a plain variable. Scalars, and variables whose shape may change,
            stay plain without asking.
    """
    if not callable(layout_of):
        raise ValueError(
            "dr.variable_scope takes a function from a variable's name and shape to its layout, "
            f"not {layout_of!r}."
        )
    return tf.variable_creator_scope(functools.partial(_create, layout_of))


def _create(
    layout_of: LayoutOf, create_plain: Callable[..., tf.Variable], **given: Any
) -> tf.Variable:
    value, shape = given["initial_value"], given.get("shape")
    if value is None:
        return create_plain(**given)  # TensorFlow says what is missing.
    if shape is None and (shape := initial_shape(value, None)).rank is None:
        with tf.init_scope(), blocks.on_host():  # Only the value itself can tell its shape.
            value = tf.convert_to_tensor(value() if callable(value) else value, given.get("dtype"))
        given["initial_value"], shape = value, value.shape
    shape = tf.TensorShape(shape)
    name = "/".join(filter(None, [tf.get_current_name_scope(), given.get("name") or "Variable"]))
    layout = layout_of(name, shape) if shape.rank and shape.is_fully_defined() else None
    if layout is None:
        return create_plain(**given)
    Layout.convert(layout).check_rank(tuple(shape), f"the variable {name!r}")
    return Variable(value, layout, **{key: given[key] for key in _OPTIONS if key in given})
