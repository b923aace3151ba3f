"""Names the devices that a mesh is made of, and finds those of this process."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError


@dataclasses.dataclass
class _Identity:
    """Which process this is. Like TensorFlow's own devices, it is settled once, at the start."""

    host: str = "/job:localhost/replica:0/task:0/device:CPU:0"
    hosts: tuple[str, ...] = ()


_IDENTITY = _Identity()


def join_cluster(host: str, hosts: Sequence[str]) -> None:
    """Records which of a cluster's hosts this process is."""
    _IDENTITY.host, _IDENTITY.hosts = host, tuple(hosts)


def own_host() -> str:
    """This process's host: its first CPU device, which stands for the process."""
    return _IDENTITY.host


def cluster_hosts() -> tuple[str, ...]:
    """The host of every process, the leader's first. Empty outside a cluster."""
    return _IDENTITY.hosts


def host_of(device: str) -> str:
    """The host of the process that has the device."""
    return device.rpartition("device:")[0] + "device:CPU:0"


def spans_processes(devices: Iterable[str]) -> bool:
    """Whether work on these devices takes several processes of this cluster."""
    return bool(cluster_hosts()) and len(set(map(host_of, devices))) > 1


@functools.lru_cache(maxsize=1 << 12)
def sort_key(device: str) -> tuple[Any, ...]:
    """Sorts devices by job, task and index, with numbers in their natural order."""
    spec = tf.DeviceSpec.from_string(device)
    return spec.job, spec.replica, spec.task, spec.device_index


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
    return str(tf.DeviceSpec.from_string(own_host()).make_merged_spec(spec).to_string())


def short_name(device: str) -> str:
    """For people: "CPU:3", or in a cluster "worker:1/CPU:3"."""
    job, _, task, _ = sort_key(device)
    return ("" if job == "localhost" else f"{job}:{task}/") + device.rpartition("device:")[2]


def is_gpu(device: str) -> bool:
    return ":GPU:" in device


def is_local(device: str) -> bool:
    """Whether this process drives the device. It drives all TPU cores, also remote ones."""
    return ":TPU:" in device or host_of(device) == own_host()


def share_a_card(devices: Iterable[str]) -> bool:
    """Whether two of this process's GPUs among the devices are parts of one physical GPU."""
    indices = [sort_key(device)[-1] for device in devices if is_gpu(device) and is_local(device)]
    if len(indices) < 2:
        return False
    card_of = []  # TensorFlow numbers the logical GPUs card by card.
    for card in tf.config.get_visible_devices("GPU"):
        card_of += [card] * len(tf.config.get_logical_device_configuration(card) or [None])
    cards = [card_of[index] for index in indices if index < len(card_of)]
    return len(set(cards)) < len(cards)


def default_devices(count: int) -> list[str]:
    """The first `count` devices of the best kind present, spread evenly over the processes."""
    present = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(present) < count:
        kind = present[0].device_type
        raise MeshError(
            f"The mesh needs {count} devices, but there are only {len(present)} of type {kind}. "
            f"Use a smaller mesh, or {_more_cpus(count)}."
        )
    names = sorted(map(full_name, present), key=sort_key)
    # Every process's first device is chosen before any process's second, and so on.
    by_process = (own for _, own in itertools.groupby(names, host_of))
    place_in_process = {device: place for own in by_process for place, device in enumerate(own)}
    chosen = sorted(names, key=place_in_process.__getitem__)[:count]
    return sorted(chosen, key=sort_key)


def check_present(devices: Iterable[str]) -> None:
    """Refuses devices that neither this process nor its cluster has."""
    wanted = [device for device in devices if ":TPU:" not in device]
    present = {full_name(device) for device in tf.config.list_logical_devices()}
    if missing := [device for device in wanted if device not in present]:
        is_known = is_local(missing[0]) or cluster_hosts()
        remedy = _more_cpus(len(wanted)) if is_known else "join their cluster with dr.initialize()"
        raise MeshError(
            f"The mesh names {missing[0]}, which is not among the {len(present)} device(s) "
            f"present. Name devices that exist, or {remedy}."
        )


def _more_cpus(count: int) -> str:
    return f"call configure_cpu_devices({count}) before TensorFlow starts to get logical CPUs"
