"""Turns the parts of a tensor into the rows of a matrix, one row for each device, and back."""

import math

from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.layouts import Shape


def split_into_rows(b: Builder, value: Value, count: int, dim: int) -> Value:
    """A matrix whose rows are the `count` parts of a value along a dimension, flattened."""
    before, part_size = math.prod(value.sizes[:dim]), value.size // count
    if before > 1:
        value = b.Transpose(b.reshape(value, [before, count, part_size // before]), [1, 0, 2])
    return b.reshape(value, [count, part_size])


def join_rows(b: Builder, rows: Value, part: Shape, dim: int) -> Value:
    """Concatenates along a dimension the parts that are the rows of a matrix, flattened."""
    (count, part_size), before = rows.sizes, math.prod(part[:dim])
    if before > 1:
        rows = b.Transpose(b.reshape(rows, [count, before, part_size // before]), [1, 0, 2])
    return b.reshape(rows, [*part[:dim], count * part[dim], *part[dim + 1 :]])
