"""Finds the shapes of an op's outputs, and their values where the operands are constants.

TensorFlow's own shape functions and kernels give the answers. They are remembered by op, attributes
and operand types, so that the repeated layers of a model cost a lookup each.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import attrs as attr_values
from tf_dtensor_rewrite.graph import containers, ops
from tf_dtensor_rewrite.graph.ir import Value
from tf_dtensor_rewrite.graph.per_device import MARKER
from tf_dtensor_rewrite.graph.selection import sliced_shape
from tf_dtensor_rewrite.graph.shapes import merge_shapes, shape_of
from tf_dtensor_rewrite.layouts import Shape

FOLD_LIMIT = 1024
"""The most elements of a constant that is computed ahead of time."""

ITEM_FOR_ITEM = "_item_for_item"
"""Marks a lookup in a hash table whose result has the shape of its keys."""

# Ops that only rearrange the entries of a vector, with how many of their first operands hold
# entries. An unknown size rides through them as a number that no real size has.
_REARRANGING = {"Pack": None, "ConcatV2": -1} | dict.fromkeys(
    ["StridedSlice", "Slice", "GatherV2", "Unpack", "Reshape", "Squeeze", "ExpandDims", "Cast"], 1
)
_UNKNOWN = -(2**31) + 7

# Ops that are marked stateless, but whose meaning lies in where or when they run.
_NEVER_FOLDED = ("DTensor", "Relayout", "CopyToMesh", "Placeholder", "Xla", "PyFunc", "FakeParam")


class _Type(NamedTuple):
    dtype: tf.DType
    shape: Shape | None
    content: tf.DType | None = None
    data: bytes | None = None
    partial: tuple[int | None, ...] | None = None


def infer(op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> list[Value]:
    """New values for the outputs of an op. Raises ValueError if the operands do not fit it."""
    if op == ops.PER_DEVICE:
        return [Value(attrs["T"], attrs[MARKER].result_shape(inputs[0].shape if inputs else ()))]
    public = tuple([item for item in attrs.items() if item[0][0] != "_"])
    is_foldable = all(value.const is not None for value in inputs)
    outputs = _infer(op, tuple([_type_of(value, is_foldable) for value in inputs]), public)
    if ops.COMPILED in attrs:  # TensorFlow's own kernel would give other values.
        return [value.like() for value in outputs]
    if containers.is_container_op(op, inputs):
        return containers.infer(op, inputs, attrs, [value.like() for value in outputs])
    outputs = [Value(v.dtype, v.shape, v.content, v.const, v.partial) for v in outputs]
    # TensorFlow forgets every size of a slice if one of its bounds is not a constant.
    if outputs and not outputs[0].is_static:
        outputs[0].shape = merge_shapes(outputs[0].shape, sliced_shape(op, inputs, attrs))
    if ITEM_FOR_ITEM in attrs:
        outputs[0].shape = inputs[1].shape
    if op == "DenseBincount" and inputs[0].rank == 2:  # Likewise the rows, for want of the bins.
        outputs[0].shape = merge_shapes(outputs[0].shape, (inputs[0].sizes[0], None))
    return outputs


def _type_of(value: Value, is_foldable: bool) -> _Type:
    if value.dtype is tf.variant:  # What it holds is no business of a shape function.
        return _Type(value.dtype, None)
    # No shape depends on just one float, and each new one would cost a lookup of its own.
    const = value.const if is_foldable or not value.dtype.is_floating else None
    small = const is not None and const.size <= FOLD_LIMIT and const.dtype != object
    data = const.tobytes() if small and const is not None else None
    return _Type(value.dtype, value.shape, value.content, data, value.partial)


def describe(tensor: tf.Tensor) -> Value:
    """A value with the type of a symbolic tensor."""
    if tensor.dtype not in (tf.resource, tf.variant):
        return Value(tensor.dtype, shape_of(tensor.shape))
    held = tf_private.handle_content(tensor) if tensor.dtype == tf.resource else None
    return Value(tensor.dtype, shape_of(held[1]), held[0]) if held else Value(tensor.dtype, None)


@functools.lru_cache(maxsize=1 << 15)
def _infer(op: str, types: tuple[_Type, ...], items: tuple[tuple[str, Any], ...]) -> list[Value]:
    attrs = dict(items)
    if tf_private.registered_op(op) is None or _names_function(op):
        return [Value(dtype, None) for dtype in ops.output_dtypes(op, attrs)]
    scratch = tf.Graph()
    operands = [_stand_in(scratch, type_) for type_ in types]
    outputs = [describe(tensor) for tensor in _trace(scratch, op, operands, **attrs)]
    for output, array in zip(outputs, _evaluate(op, types, attrs, outputs)):
        if array is None:
            continue
        output.shape = array.shape
        if array.dtype.kind == "i" and array.ndim <= 1 and _UNKNOWN in array:
            output.partial = tuple(None if n == _UNKNOWN else n for n in array.ravel().tolist())
        else:
            output.const = array
    return outputs


def _names_function(op: str) -> bool:
    return any("func" in attr.type for attr in ops.op_def(op).attr)


def _trace(
    scratch: tf.Graph, op: str, operands: list[tf.Tensor], /, **attrs: Any
) -> list[tf.Tensor]:
    return scratch.create_op(op, operands, attrs=attr_values.encode_all(op, attrs)).outputs


def _stand_in(scratch: tf.Graph, type_: _Type) -> tf.Tensor:
    """A tensor in the scratch graph that tells a shape function all that is known."""
    dtype, shape, content, data, partial = type_
    if data is not None:
        proto = tf_private.AttrValue(tensor=tf.make_tensor_proto(_array(type_), dtype))
        value = attr_values.Opaque(proto.SerializeToString())
        return _trace(scratch, "Const", [], dtype=dtype, value=value)[0]
    if partial is not None and shape:
        sizes = [None if n is None else _with_unknowns([n], dtype).tobytes() for n in partial]
        entries = [_stand_in(scratch, _Type(dtype, (), data=size)) for size in sizes]
        return _trace(scratch, "Pack", entries, T=dtype, N=len(entries))[0]
    own_shape = shape if dtype != tf.resource else () if content else None
    (tensor,) = _trace(scratch, "Placeholder", [], dtype=dtype, shape=tf.TensorShape(own_shape))
    if content and dtype == tf.resource:
        tf_private.set_handle_content(tensor, content, tf.TensorShape(shape))
    return tensor


def _array(type_: _Type) -> np.ndarray:
    if type_.data is None:
        return _with_unknowns(type_.partial or (), type_.dtype).reshape(type_.shape or ())
    return np.frombuffer(type_.data, type_.dtype.as_numpy_dtype).reshape(type_.shape or ())


def _with_unknowns(entries: Sequence[int | None], dtype: tf.DType) -> np.ndarray:
    return np.array([_UNKNOWN if n is None else n for n in entries], dtype.as_numpy_dtype)


def _evaluate(
    op: str, types: tuple[_Type, ...], attrs: dict[str, Any], outputs: list[Value]
) -> Sequence[np.ndarray | None]:
    """The outputs that can be computed now."""
    if op in ("Shape", "ShapeN", "VariableShape", "Size", "Rank"):
        return [_measure(op, type_, output.dtype) for type_, output in zip(types, outputs)]
    if not (types and outputs) or ops.op_def(op).is_stateful or op.startswith(_NEVER_FOLDED):
        return []
    if any(v.is_handle or v.size > FOLD_LIMIT or v.dtype == tf.string for v in outputs):
        return []
    if op in _REARRANGING and outputs[0].dtype in (tf.int32, tf.int64) and outputs[0].rank <= 1:
        entries = len(types[: _REARRANGING[op]])
        types = tuple(map(_as_partial, types[:entries])) + types[entries:]
    else:
        entries = 0
    if any(t.data is None and (t.partial is None or i >= entries) for i, t in enumerate(types)):
        return []
    operands = [tf_private.host_tensor(_array(type_), type_.dtype) for type_ in types]
    try:
        results = tf_private.run_op(op, operands, _eager_attrs(attrs), len(outputs))
    except (tf.errors.OpError, TypeError, ValueError):
        return []  # Whatever is wrong will be raised when, and if, the op runs.
    arrays = [np.asarray(result.numpy()) for result in results]
    return arrays if all(array.size <= FOLD_LIMIT for array in arrays) else []


def _as_partial(type_: _Type) -> _Type:
    """Describes an unknown integer scalar as a shape entry."""
    unknown = type_.data is None and type_.partial is None and type_.shape in ((), (1,))
    is_size = type_.dtype in (tf.int32, tf.int64)
    return type_._replace(partial=(None,)) if unknown and is_size else type_


def _measure(op: str, type_: _Type, dtype: tf.DType) -> np.ndarray | None:
    shape = type_.shape
    if shape is None or (type_.dtype in (tf.resource, tf.variant) and op != "VariableShape"):
        return None
    if op == "Rank":
        return np.array(len(shape), dtype.as_numpy_dtype)
    if op == "Size":
        return None if None in shape else np.prod(shape, dtype=dtype.as_numpy_dtype)[...]
    return _with_unknowns(shape, dtype)


def _eager_attrs(attrs: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(x for k, v in attrs.items() for x in (k, list(v) if type(v) is tuple else v))
