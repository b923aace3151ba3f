"""Meshes, layouts and the blocks that they give each device. Knows no graph."""

from tf_dtensor_rewrite.layouts.devices import configure_cpu_devices
from tf_dtensor_rewrite.layouts.layout import Layout, Shape, block_size
from tf_dtensor_rewrite.layouts.mesh import Axes, Mesh

__all__ = ["Axes", "Layout", "Mesh", "Shape", "block_size", "configure_cpu_devices"]
