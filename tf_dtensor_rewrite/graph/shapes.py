"""Combines shapes that are only partly known."""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph.ir import Value
from tf_dtensor_rewrite.layouts import Shape


def merge_shapes(first: Shape | None, second: Shape | None) -> Shape | None:
    """What two descriptions of one tensor's shape say together."""
    if first is None or second is None or len(first) != len(second):
        return second if first is None else first
    return tuple([b if a is None else a for a, b in zip(first, second)])


def common_shape(first: Shape | None, second: Shape | None) -> Shape | None:
    """What is sure of a tensor that has one of two shapes."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple([a if a == b else None for a, b in zip(first, second)])


def shape_of(shape: tf.TensorShape) -> Shape | None:
    return None if shape.rank is None else tuple(shape.as_list())


def are_compatible(first: Shape | None, second: Shape | None) -> bool:
    """Whether one tensor could have both shapes."""
    return merge_shapes(first, second) == merge_shapes(second, first)


def tensor_shapes(values: Sequence[Value]) -> tuple[tf.TensorShape, ...]:
    return tuple(tf.TensorShape(None if value.is_handle else value.shape) for value in values)
