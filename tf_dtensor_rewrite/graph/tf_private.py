"""Every private name of TensorFlow that the package uses, so that an upgrade touches one file."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.eager import context, execute, record
from tensorflow.python.framework import op_def_registry, ops
from tensorflow.python.framework.composite_tensor_gradient import CompositeTensorGradient
from tensorflow.python.ops import handle_data_util
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, variable_accessed

__all__ = [
    "AttrValue",
    "BaseResourceVariable",
    "CompositeTensorGradient",
    "EagerTensor",
    "FunctionDef",
    "GraphDef",
    "NodeDef",
    "OpDef",
    "record",
    "variable_accessed",
]

EagerTensor = ops.EagerTensor
ANONYMOUS: str = context.anonymous_name()
"""The shared name that gives a resource to its handle alone, and frees it with that handle."""

registered_op: Callable[[str], Any] = op_def_registry.get


def run_op(op: str, inputs: Sequence[Any], attrs: tuple[Any, ...], outputs: int) -> list[tf.Tensor]:
    """Runs an op or a registered function now, even in the middle of a trace."""
    return execute.quick_execute(op, outputs, inputs, attrs, context.context()) or []


def host_tensor(array: Any, dtype: tf.DType) -> tf.Tensor:
    """An eager tensor on the host, even in the middle of a trace."""
    context.ensure_initialized()
    return EagerTensor(array, "/device:CPU:0", dtype.as_datatype_enum)


def add_function(function: FunctionDef) -> None:
    """Registers a function with the eager runtime."""
    context.ensure_initialized()
    context.context().add_function_def(function)


def has_function(name: str) -> bool:
    return bool(context.context().has_function(name))


def remove_function(name: str) -> None:
    context.context().remove_function(name)


def session_config() -> tf.compat.v1.ConfigProto:
    """A copy of the options that the eager runtime runs functions with."""
    return context.context().config


def handle_content(handle: tf.Tensor) -> tuple[tf.DType, tf.TensorShape] | None:
    """The dtype and shape of the one tensor that a handle holds, if TensorFlow knows them."""
    data = handle_data_util.get_resource_handle_data(handle)
    if data is None or not data.is_set or len(data.shape_and_type) != 1:
        return None
    held = data.shape_and_type[0]
    return (tf.as_dtype(held.dtype), tf.TensorShape(held.shape)) if held.dtype else None


def set_handle_content(handle: tf.Tensor, dtype: tf.DType, shape: Any) -> None:
    handle_data_util.set_handle_data(handle, handle_data_util.create_handle_data(shape, dtype))


def function_graph(graph: tf.Graph, name: str) -> tf.Graph | None:
    """The traced graph of a function that `graph` calls."""
    return getattr(graph._functions.get(name), "graph", None)


def set_attr(tensor: tf.Tensor, name: str, value: AttrValue) -> None:
    """Sets an attribute on the op that makes a symbolic tensor."""
    tensor.op._set_attr(name, value)


def call_time_captures(graph: tf.Graph) -> list[Any]:
    """The keys given to `capture_call_time_value`, in the order of the graph's last inputs."""
    return list(graph._function_captures.by_ref_internal)
