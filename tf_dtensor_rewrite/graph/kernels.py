"""What the kernels of the installed TensorFlow accept."""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph.attrs import decode, defaults


@functools.cache
def kernel_constraints(op: str, *device_types: str) -> list[dict[str, set[Any]]]:
    """For each of an op's kernels on these types of device, the values allowed by attribute."""
    return [
        {c.name: set(tf.nest.flatten(decode(c.allowed_values))) for c in kernel.constraint}
        for kernel in tf_private.kernels_of(op)
        if kernel.device_type in device_types and not kernel.label
    ]


def misfits(op: str, attrs: Mapping[str, Any], *device_types: str) -> list[list[Any]]:
    """For each of an op's kernels on these types of device, the attribute values that it refuses.

    So the op can run there if any of the lists is empty.
    """
    attrs = defaults(op) | dict(attrs)
    return [
        [
            v
            for name, allowed in each.items()
            for v in tf.nest.flatten(attrs.get(name, ()))
            if v not in allowed
        ]
        for each in kernel_constraints(op, *device_types)
    ]


def is_tpu_build() -> bool:
    """Whether the installed TensorFlow is tensorflow-tpu."""
    return bool(kernel_constraints("Const", "XLA_TPU_JIT"))
