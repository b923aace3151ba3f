"""Tensor lists and optionals: how tensors enter and leave them, and what they hold.

TensorFlow keeps a TensorArray in a list, and saves tensors for a loop's gradient in lists and for
a branch's in optionals. During inference, a container's value has the `shape` and the `content`
of the tensors inside it, however deeply they are nested. Its `partial` has a list's length, and
then the entries on which all its elements agree: a loop saves shapes for its gradient too.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph.ir import Node, Value
from tf_dtensor_rewrite.graph.shapes import common_shape, merge_shapes
from tf_dtensor_rewrite.layouts import Shape

NOTHING = tf.variant
"""The content of a container that no tensor has entered. Its shape is then only a promise."""


class Access(NamedTuple):
    """How an op uses a container.

    Attributes:
        put: The operand that enters it.
        get: The output that leaves it.
        shape: The operand that declares the elements' shape.
        stacked: Whether that tensor has several elements along a new first dimension.
        joined: Whether it has them end to end along their own first dimension.
    """

    put: int | None = None
    get: int | None = None
    shape: int | None = None
    stacked: bool = False
    joined: bool = False

    @property
    def moves_tensor(self) -> bool:
        return self.put is not None or self.get is not None


ACCESSES = {
    "EmptyTensorList": Access(shape=0),
    "TensorListReserve": Access(shape=0),
    "TensorListPushBack": Access(put=1),
    "TensorListSetItem": Access(put=2),
    "TensorListFromTensor": Access(put=0, shape=1, stacked=True),
    "TensorListScatter": Access(put=0, shape=2, stacked=True),
    "TensorListScatterV2": Access(put=0, shape=2, stacked=True),
    "TensorListScatterIntoExistingList": Access(put=1, stacked=True),
    "TensorListSplit": Access(put=0, shape=1, joined=True),
    "TensorListPopBack": Access(get=1, shape=1),
    "TensorListGetItem": Access(get=0, shape=2),
    "TensorListStack": Access(get=0, shape=1, stacked=True),
    "TensorListGather": Access(get=0, shape=2, stacked=True),
    "TensorListConcatV2": Access(get=0, shape=1, joined=True),
    "TensorListResize": Access(),
    "TensorListLength": Access(),
    "TensorListElementShape": Access(),
    "OptionalFromValue": Access(put=0),
    "OptionalGetValue": Access(get=0),
    "OptionalHasValue": Access(),
    "OptionalNone": Access(),
}

_ARITHMETIC = frozenset({"AddN", "ZerosLike"})  # Gradients apply these to whole containers.
_ANY = (None, None)  # The `partial` of a container of any length, with any elements.
WITHOUT_GAPS = frozenset(
    {"EmptyTensorList", "TensorListPushBack", "TensorListPopBack"}
    | {op for op in ACCESSES if op.startswith("Optional")}
)
"""Other ops may leave gaps in a list, which read as zeros."""
KEEPS_LENGTH = _ARITHMETIC | {"TensorListSetItem"}


def is_container_op(op: str, inputs: Sequence[Value]) -> bool:
    return op in ACCESSES or (op in _ARITHMETIC and inputs[0].dtype is tf.variant)


def access_of(op: str) -> Access:
    return ACCESSES.get(op, Access())


def element_of(node: Node) -> Value | None:
    """The type of the tensors that an op puts in, takes out or makes room for, if any."""
    access = access_of(node.op)
    if access.put is not None:
        element = _element(access, node.inputs[access.put])
    elif access.get is not None:
        element = _element(access, node.outputs[access.get])
    elif access.shape is not None:
        element = Value(node.attrs["element_dtype"], _declared(node.inputs[access.shape]))
    else:
        return None
    return None if element.dtype is tf.variant else element


def either(first: Value, second: Value) -> Value:
    """What is sure of a container that holds what one or the other does."""
    if first.content is not NOTHING:
        first, second = second, first
    is_promise = first.content is NOTHING and second.content is not NOTHING
    shape = merge_shapes(first.shape, second.shape) if is_promise else first.shape
    (length, *entries), (other_length, *others) = first.partial or _ANY, second.partial or _ANY
    shared = common_shape(tuple(entries or others), tuple(others or entries))
    known = (length if length == other_length else None, *(_ANY[1:] if shared is None else shared))
    return Value(tf.variant, common_shape(shape, second.shape), second.content, partial=known)


def infer(
    op: str, inputs: Sequence[Value], attrs: Mapping[str, Any], outputs: list[Value]
) -> list[Value]:
    """Adds what the containers hold to the outputs that TensorFlow's shape function gave."""
    access = access_of(op)
    if op.startswith("Optional") and max(len(inputs), len(outputs)) > 1:
        return outputs
    declared = None
    if access.shape is not None and attrs["element_dtype"] is not tf.variant:
        declared = _declared(inputs[access.shape])
    held = Value(tf.variant, declared, NOTHING, partial=(None,) if op in WITHOUT_GAPS else _ANY)
    sources = [value for value in inputs if value.dtype is tf.variant]
    if access.put is not None and inputs[access.put].dtype is not tf.variant:
        element = _element(access, inputs[access.put])
        known = (None, *_entries(inputs[access.put]))
        sources.append(Value(tf.variant, element.shape, element.dtype, partial=known))
    if sources:
        held.shape = merge_shapes(declared, sources[0].shape)
    held, length = functools.reduce(either, sources, held), _length(op, inputs, attrs)
    entries = (held.partial or _ANY)[1:]
    for index, output in enumerate(outputs):
        if output.dtype is tf.variant:
            output.shape, output.content = held.shape, held.content
            output.partial = (None if index == access.get else length, *entries)
        elif index == access.get and held.shape is not None:
            count = length if op == "TensorListStack" else None
            shape = (count,) * access.stacked + held.shape
            output.shape = merge_shapes(output.shape, _unjoined(access, shape))
            _set_entries(output, entries)
    if op == "TensorListLength" and length is not None:
        outputs[0].const = np.array(length, np.int32)
    return outputs


def _length(op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> int | None:
    """The length of the list that the op makes, or else of the one that it reads."""
    if op in ("TensorListReserve", "TensorListResize"):
        return inputs[1].tolist()
    if op == "TensorListFromTensor":
        return next(iter(inputs[0].sizes), None)
    if op in KEEPS_LENGTH | {"TensorListStack", "TensorListLength"}:
        lists = inputs if op in _ARITHMETIC else inputs[:1]
        lengths = (value.partial[0] for value in lists if value.partial and value.partial[0])
        return None if attrs.get("resize_if_index_out_of_bounds") else next(lengths, None)
    return None


def _entries(tensor: Value) -> tuple[int | None, ...]:
    """What is known of a tensor that may be a size or a shape."""
    if tensor.const is None or not tensor.dtype.is_integer or tensor.rank > 1:
        return tensor.partial or (None,)
    return tuple(tensor.const.ravel().tolist()) or (None,)


def _set_entries(tensor: Value, entries: tuple[int | None, ...]) -> None:
    if (
        tensor.dtype.is_integer
        and tensor.shape in ((), (len(entries),))
        and tensor.size == len(entries) > 0
    ):
        if None in entries:
            tensor.partial = entries
        else:
            tensor.const = np.array(entries, tensor.dtype.as_numpy_dtype).reshape(tensor.sizes)


def _element(access: Access, tensor: Value) -> Value:
    shape = tensor.shape and _unjoined(access, tensor.shape[access.stacked :])
    symbolic = tensor.symbolic and _unjoined(access, tensor.dims[access.stacked :])
    return Value(tensor.dtype, shape, symbolic=symbolic)


def _unjoined(access: Access, shape: Shape) -> Shape:
    """Elements that are joined end to end have a first dimension of any size."""
    return (None, *shape[1:]) if access.joined else shape


def _declared(sizes: Value) -> Shape | None:
    """The shape that an operand describes, in which -1 stands for anything unknown."""
    entries = sizes.partial if sizes.const is None else sizes.tolist()
    if sizes.rank != 1 or entries is None:
        return None
    return tuple([None if size is None or size < 0 else size for size in entries])
