"""Gives a quantized kernel the layout that was asked for the kernel that it stands for.

Layouts are written for a layer's ordinary kernel, but Keras stores some quantized ones in another
form. int4 flattens a kernel to a matrix of inputs by outputs. So do GPTQ and AWQ, and before Keras
3.16 they transpose that:

    float  (width, heads, head size)        [None, "model", None]
    int4   (width, heads * head size / 2)   [None, "model"]
    GPTQ   (heads * head size / 2, width)   ["model", None]
"""

import itertools
import math

import keras

from tf_dtensor_rewrite.keras import keras_private
from tf_dtensor_rewrite.keras.distribution import Pattern
from tf_dtensor_rewrite.layouts import Layout, Shape


def is_quantized_kernel(weight: keras.Variable) -> bool:
    return weight.name == "kernel" and keras_private.declared_dtype(weight) in ("int8", "uint8")


def kernel_layout(
    pattern: Pattern, weight: keras.Variable, shape: Shape, layer: keras.Layer | None
) -> Layout:
    """The layout of a layer's quantized kernel, which is stored with this shape."""
    is_transposed = keras_private.is_stored_transposed(weight)
    original = tuple(keras_private.shape_before_flattening(layer) or shape)
    if len(original) == len(shape) or (pattern.layout.rank == 2 and not pattern.from_keras):
        layout = pattern.layout_for(weight.path, shape)
    else:
        input_size = shape[1] if is_transposed else shape[0]
        layout = _flattened(pattern.layout_for(weight.path, original), original, input_size)
    return Layout(layout.specs[::-1], layout.mesh) if is_transposed else layout


def _flattened(layout: Layout, shape: tuple[int, ...], rows: int | None) -> Layout:
    """The layout after a reshape to a matrix, whose two dimensions take the axes of their parts."""
    split = next((n for n in range(1, len(shape)) if math.prod(shape[:n]) == rows), 1)
    halves = layout.dims[:split], layout.dims[split:]
    return Layout([tuple(itertools.chain(*half)) or None for half in halves], layout.mesh)
