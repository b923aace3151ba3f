"""Tells the ops that the CPU target's passes may change."""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Node


def is_on_cpu(node: Node) -> bool:
    """By its device, or while it has none, by its mesh."""
    if node.device:
        return "CPU" in node.device.upper()
    return node.mesh is not None and node.mesh.device_type == "CPU"


def is_float32_on_cpu(node: Node) -> bool:
    """Whether it is among the ops whose kernels have been measured, and can be chosen."""
    return is_on_cpu(node) and node.output.dtype == tf.float32
