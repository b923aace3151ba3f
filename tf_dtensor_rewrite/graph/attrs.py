"""Converts attributes between protobufs and the hashable Python values that nodes carry."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.graph.ops import op_def
from tf_dtensor_rewrite.tf_private import AttrValue

_LIST_FIELDS = ("s", "i", "f", "b", "type", "shape")


@dataclasses.dataclass(frozen=True)
class Opaque:
    """A serialised attribute that no pass looks into: a tensor, or a function's name."""

    data: bytes

    def proto(self) -> AttrValue:
        return AttrValue.FromString(self.data)


def decode_all(op: str, protos: Mapping[str, AttrValue]) -> dict[str, Any]:
    """A node's attributes, with the defaults that its GraphDef may have left out."""
    return defaults(op) | {name: decode(protos[name]) for name in sorted(protos)}


@functools.cache
def defaults(op: str) -> dict[str, Any]:
    declared = op_def(op).attr
    return {a.name: decode(a.default_value) for a in declared if a.HasField("default_value")}


def decode(proto: AttrValue) -> Any:
    field = proto.WhichOneof("value")
    if field in _LIST_FIELDS:
        return _decode_item(field, getattr(proto, field))
    if field == "list" and not (proto.list.func or proto.list.tensor):
        lists = ((name, getattr(proto.list, name)) for name in _LIST_FIELDS)
        return tuple(_decode_item(name, item) for name, items in lists for item in items)
    return Opaque(proto.SerializeToString(deterministic=True))


def _decode_item(field: str, item: Any) -> Any:
    if field == "s":
        return item.decode(errors="surrogateescape")
    if field == "type":
        return tf.as_dtype(item) if item else Opaque(AttrValue(type=0).SerializeToString())
    return tf.TensorShape(item) if field == "shape" else item


def encode_all(op: str, attrs: Mapping[str, Any]) -> dict[str, AttrValue]:
    floats = {attr.name for attr in op_def(op).attr if attr.type == "float"}
    return {name: encode(float(v) if name in floats else v) for name, v in attrs.items()}


def encode(value: Any) -> AttrValue:
    if isinstance(value, Opaque):
        return value.proto()
    if not isinstance(value, tuple):
        field, item = _encode_item(value)
        return AttrValue(**{field: item})
    proto = AttrValue(list={})
    for field, item in map(_encode_item, value):
        getattr(proto.list, field).append(item)
    return proto


def _encode_item(value: Any) -> tuple[str, Any]:
    if isinstance(value, tf.DType):
        return "type", value.as_datatype_enum
    if isinstance(value, tf.TensorShape):
        return "shape", value.as_proto()
    if hasattr(value, "to_string"):  # A layout, a mesh or a routing.
        return "s", value.to_string().encode()
    if isinstance(value, str):
        return "s", value.encode(errors="surrogateescape")
    return {bool: "b", float: "f"}.get(type(value), "i"), value
