"""Tells which ops of a function with `jit_compile=True` XLA is to compile for a GPU."""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Node, Value, kernels
from tf_dtensor_rewrite.graph.ir import CALLS
from tf_dtensor_rewrite.graph.ops import COMPILED, Effect, effect, is_stateless_random
from tf_dtensor_rewrite.layouts.devices import is_gpu


def compiling_gpu(node: Node) -> str | None:
    """The GPU on which XLA is to run a node, or None if the node stays outside XLA.

    A call, a loop or a branch is compiled as a whole if all that it holds is, on one GPU.
    """
    if not node.regions:
        return node.device if is_gpu(node.device) and _is_compilable(node) else None
    inner = [each for region in node.regions for each in region.walk()]
    ops = [each for each in inner if not each.regions and each.op != "Const"]
    # The ops of an outlined cluster have no device of their own.
    devices = {each.device or (node.device if node.op in CALLS else "") for each in ops}
    if len(devices) == 1 and is_gpu(device := devices.pop()) and all(map(_is_compilable, ops)):
        return device
    return None


def fits_gpu(handle: Value) -> bool:
    """Whether a GPU can hold the variable. If not, TensorFlow has made it on the host."""
    return not all(kernels.misfits("VarHandleOp", {"dtype": handle.content}, "GPU", "DEFAULT"))


def _is_compilable(node: Node) -> bool:
    if not node.origin.jit_compile or node.op in ("Const", "NoOp"):
        return False
    if effect(node) not in (Effect.NONE, Effect.READ, Effect.WRITE):
        return False  # A collective, a transfer, a stateful draw, or an op that reaches outside.
    if is_stateless_random(node.op) and COMPILED not in node.attrs:
        return False  # A rule made this op, and counts on the numbers of TensorFlow's kernel.
    if not all(map(_can_hold, (*node.inputs, *node.outputs))):
        return False
    return not all(kernels.misfits(node.op, node.attrs, "XLA_GPU_JIT"))


def _can_hold(value: Value) -> bool:
    """XLA would compile anew for each shape, so a shape that depends on data keeps an op out."""
    if value.is_resource:
        return value.content is not None and fits_gpu(value)
    return value.is_handle or (value.is_static and value.dtype != tf.string)
