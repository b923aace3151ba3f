"""Tells the ops that the CPU target's passes may change."""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Node


def is_on_cpu(node: Node) -> bool:
    """By its mesh, or in a graph that has none, by its device."""
    return node.mesh.device_type == "CPU" if node.mesh else "CPU" in node.device


def is_float32_on_cpu(node: Node) -> bool:
    """Whether it is among the ops whose kernels have been measured, and can be chosen."""
    return is_on_cpu(node) and node.output.dtype == tf.float32
