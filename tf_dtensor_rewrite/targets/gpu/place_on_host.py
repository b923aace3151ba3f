"""Moves each op that has no GPU kernel for its dtypes to that GPU's host.

    y = AsString(x) on GPU:1      ->      y = AsString(x) on CPU:0

A host cannot reach into a GPU's variable, so such an op works on a copy, which is written back.
In a function with `jit_compile=True`, an op that XLA can compile stays on its GPU instead.
"""

import functools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, kernels, lookup_ops, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import COMPILED, Effect, effect
from tf_dtensor_rewrite.layouts.devices import host_of, is_gpu
from tf_dtensor_rewrite.targets.gpu.compilable import compiling_gpu, fits_gpu


def place_on_host(graph: Graph, *, portable: bool) -> Graph:
    if not any(is_gpu(node.device) for node in graph.walk()):
        return graph
    return rewrite_nodes(graph, functools.partial(_place, portable=portable))


def has_gpu_kernel(op: str, attrs: Mapping[str, Any]) -> bool:
    """Whether the installed TensorFlow can run the op with these attributes on a GPU."""
    return not all(kernels.misfits(op, attrs, "GPU", "DEFAULT"))


def _place(b: Builder, node: Node, *, portable: bool) -> Sequence[Value] | None:
    if not is_gpu(node.device) or node.regions or has_gpu_kernel(node.op, node.attrs):
        return None
    if node.op in lookup_ops.SIGNATURES:  # It will be written with ops that a GPU has.
        return None
    if compiling_gpu(node) and all(v.dtype != tf.variant for v in (*node.inputs, *node.outputs)):
        node.attrs = node.attrs | {COMPILED: True}
        return None
    gpu, node.device = node.device, host_of(node.device)
    handles = [v for v in dict.fromkeys(node.inputs) if v.is_resource and fits_gpu(v)]
    if not handles:
        return None
    copies = {}
    for handle in handles:
        value = b.on(gpu).ReadVariableOp(handle, dtype=handle.content)
        # Loading a SavedModel turns the anonymous name into an ordinary one, which all would share.
        name = f"host_copy_{uuid.uuid4().hex}" if portable else tf_private.ANONYMOUS
        copies[handle] = b.on(node.device).VarHandleOp(
            dtype=value.dtype, shape=tf.TensorShape(handle.shape), shared_name=name
        )
        b.AssignVariableOp(copies[handle], value)
    inputs = [copies.get(value, value) for value in node.inputs]
    outputs = b.add(node.op, inputs, node.attrs, [value.like() for value in node.outputs]).outputs
    for handle in handles if effect(node) > Effect.READ else ():
        value = b.on(node.device).ReadVariableOp(copies[handle], dtype=handle.content)
        b.on(gpu).AssignVariableOp(handle, value)
    return outputs
