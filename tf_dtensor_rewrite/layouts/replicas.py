"""The replicas of a TPUStrategy as the devices of a mesh."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts.devices import full_name

# A layout crosses a traced graph as text, which names the devices but not their strategy.
_strategies: dict[tuple[str, ...], tf.distribute.TPUStrategy] = {}


def replica_devices(strategy: Any, size: int, given: Iterable[Any] | None) -> tuple[str, ...]:
    """The core of each replica, in the order by which XLA's collectives number them."""
    if not isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy):
        raise MeshError(
            f"A mesh's strategy must be a TPUStrategy, not {type(strategy).__name__}. For CPUs "
            "and GPUs, name the devices: Mesh(axes, devices)."
        )
    # Left to itself, XLA numbers the cores of one board 0 1 2 3 6 7 4 5, and TPUStrategy in order.
    assignment = tf_private.device_assignment(strategy)
    if assignment is None or assignment.num_cores_per_replica != 1:
        raise MeshError(
            "The TPUStrategy needs a DeviceAssignment with one core for each replica: without one, "
            "XLA's replica ids need not follow the strategy's. Make it with TPUStrategy(resolver, "
            "experimental_device_assignment=tf.tpu.experimental.DeviceAssignment.build(topology, "
            f"num_replicas={size})), where `topology` is what initialize_tpu_system returns."
        )
    devices = tuple(map(full_name, strategy.extended.worker_devices))
    if len(devices) != size:
        raise MeshError(
            f"The mesh's axes need {size} devices, but the strategy has {len(devices)} replicas. "
            f"Change the axes, or build its DeviceAssignment with num_replicas={size}."
        )
    if given is not None and tuple(map(full_name, given)) != devices:
        raise MeshError(
            "A mesh's devices are its strategy's replicas, in their order. Leave `devices` out, "
            "and order the cores in the strategy's DeviceAssignment."
        )
    _strategies[devices] = strategy
    return devices


def strategy_of(devices: tuple[str, ...]) -> tf.distribute.TPUStrategy:
    """The strategy whose replicas are these devices."""
    if devices not in _strategies:
        raise MeshError(
            f"No TPUStrategy is known for the mesh on {devices[0]} and on. Make a mesh of TPU "
            "cores with Mesh(axes, strategy=tpu_strategy)."
        )
    return _strategies[devices]
