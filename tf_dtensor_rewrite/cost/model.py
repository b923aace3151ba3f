"""The cost model by which every layout is chosen, in propagation and in the search alike."""

import dataclasses
import functools

import tensorflow as tf

from tf_dtensor_rewrite.collectives import planner
from tf_dtensor_rewrite.collectives.abstract import ALL_REDUCE, REDUCE_SCATTER
from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.graph.ir import item_size
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.devices import spans_processes
from tf_dtensor_rewrite.targets.traits import traits_of

_ROUND_TRIP_BYTES = 1 << 17
"""What a network carries in the time of a round trip, such as 100 microseconds at 10 Gbit/s."""


@dataclasses.dataclass(frozen=True, eq=False)
class CostModel:
    """Gives the time of a reshard, as `Hardware.seconds` will find it in the finished program.

    Attributes:
        bf16_max_group_size: A larger group adds bfloat16 values in float32, at twice the bytes.
        round_trip_seconds: The latency between processes, if the hardware's leaves it out.
    """

    hardware: Hardware
    bf16_max_group_size: int
    round_trip_seconds: float = 0

    def wait_seconds(self, mesh: Mesh) -> float:
        """What a reshard costs in addition if it can neither start early nor share a bucket."""
        return self.round_trip_seconds if spans_processes(mesh.devices) else 0

    def reshard_seconds(
        self, source: Layout, target: Layout, shape: Shape, dtype: tf.DType
    ) -> float:
        """The time of the collectives that take a tensor from one layout to another."""
        seconds, mesh = 0.0, target.mesh
        for step in planner.plan(source, target, shape) if source != target else ():
            if step.op in (ALL_REDUCE, REDUCE_SCATTER):
                seconds += self.sum_seconds(source.mesh, step.axes, step.items, dtype)
            else:
                axes = step.axes or source.axes  # An exchange may use any of the source's axes.
                seconds += self.hardware.transfer_seconds(mesh, axes, step.items * item_size(dtype))
        return seconds

    def sum_seconds(self, mesh: Mesh, axes: Axes, items: float, dtype: tf.DType) -> float:
        """The time of a reduction in which each device receives this many elements."""
        if dtype == tf.bfloat16 and is_widened(mesh, mesh.count(axes), self.bf16_max_group_size):
            dtype = tf.float32
        return self.hardware.transfer_seconds(mesh, axes, items * item_size(dtype))


def is_widened(mesh: Mesh | None, group_size: int, max_group_size: int) -> bool:
    """Whether a group adds bfloat16 values in float32: if it is large, or has no other way."""
    return group_size > max_group_size or not traits_of(mesh).adds_bfloat16


@functools.cache
def traffic_model(bf16_max_group_size: int) -> CostModel:
    """The model for hardware that is unknown: a byte takes a second.

    A function that is partitioned without a search uses it, and so moves the fewest bytes, except
    that in a cluster it would rather gather a small weight than wait for an activation.
    """
    return CostModel(Hardware(bandwidth=1, latency=0), bf16_max_group_size, _ROUND_TRIP_BYTES)
