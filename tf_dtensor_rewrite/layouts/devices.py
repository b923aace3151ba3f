"""Names the devices that a mesh is made of, and finds those of this process."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError

_SINGLE_PROCESS = tf.DeviceSpec(job="localhost", replica=0, task=0, device_index=0)


def configure_cpu_devices(count: int) -> None:
    """Splits the CPU into `count` logical devices. Call it before any other use of TensorFlow."""
    if not isinstance(count, int) or count < 1:
        raise MeshError(f"The number of CPU devices must be a positive integer, not {count!r}.")
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError:
        present = len(tf.config.list_logical_devices("CPU"))
        if present != count:
            raise MeshError(
                f"TensorFlow has already started with {present} CPU device(s), which cannot "
                f"change. Call configure_cpu_devices({count}) right after the imports, before "
                "any tensor, variable or mesh is made."
            ) from None


def full_name(device: Any) -> str:
    """The canonical name of a device given as "CPU:3", a DeviceSpec or a LogicalDevice."""
    name = device.to_string() if isinstance(device, tf.DeviceSpec) else device
    try:
        spec = tf.DeviceSpec.from_string(getattr(name, "name", name))
    except (ValueError, AttributeError):
        spec = tf.DeviceSpec()
    if spec.device_type is None:
        raise MeshError(f"{device!r} is not a device. Name one like 'CPU:0' or 'GPU:1'.")
    return str(_SINGLE_PROCESS.make_merged_spec(spec).to_string())


def is_local(device: str) -> bool:
    """Whether this process drives the device. It drives all TPU cores, also remote ones."""
    return ":TPU:" in device or device.startswith("/job:localhost/")


def default_devices(count: int) -> list[str]:
    """The first `count` devices of the best kind present."""
    present = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(present) < count:
        kind = present[0].device_type
        raise MeshError(
            f"The mesh needs {count} devices, but there are only {len(present)} of type {kind}. "
            f"Use a smaller mesh, or {_more_cpus(count)}."
        )
    return [device.name for device in present[:count]]


def check_present(devices: Iterable[str]) -> None:
    """Refuses devices that this process should drive but does not have."""
    wanted = [device for device in devices if is_local(device) and ":TPU:" not in device]
    present = {full_name(device) for device in tf.config.list_logical_devices()}
    if missing := [device for device in wanted if device not in present]:
        raise MeshError(
            f"The mesh names {missing[0]}, which is not among the {len(present)} device(s) "
            f"present. Name devices that exist, or {_more_cpus(len(wanted))}."
        )


def _more_cpus(count: int) -> str:
    return f"call configure_cpu_devices({count}) before TensorFlow starts to get logical CPUs"
