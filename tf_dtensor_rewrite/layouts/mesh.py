"""A mesh: devices arranged along named axes."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts import devices as device_names
from tf_dtensor_rewrite.layouts.replicas import replica_devices

Axes = tuple[str, ...]
"""Mesh axes, major first."""

MAX_DEVICES = 1 << 20
UNSHARDED = "unsharded"
_AXIS_NAME = re.compile(r"[^\W\d][\w.-]*")


class Mesh:
    """Devices arranged along named axes, in row-major order.

    Args:
        axes: The size of each axis, by name.
        devices: Names ("CPU:3") or logical devices. By default, the first of the best kind.
        name: Tells meshes apart in plans and errors.
        strategy: A TPUStrategy, whose replicas are the devices.
    """

    def __init__(
        self,
        axes: Mapping[str, int],
        devices: Iterable[Any] | None = None,
        *,
        name: str = "",
        strategy: tf.distribute.Strategy | None = None,
    ) -> None:
        self.axes: Mapping[str, int] = MappingProxyType(_checked_axes(axes))
        self.size = math.prod(self.axes.values())
        if strategy is not None:
            devices = replica_devices(strategy, self.size, devices)
        elif devices is None:
            devices = device_names.default_devices(self.size)
        names = () if devices is _ABSTRACT else _checked_devices(devices, self.size)
        if re.search(r"[|\n]", name):
            raise MeshError(f"A mesh's name cannot hold '|' or a line break: {name!r}.")
        self.devices: tuple[str, ...] = names
        self.name = name
        self.strategy = strategy
        self._identity = (name, tuple(self.axes.items()), self.devices)
        self._hash = hash(self._identity)

    @classmethod
    def abstract(cls, axes: Mapping[str, int], *, name: str = "") -> Mesh:
        """A mesh without devices, for planning: a function on it can be lowered, not run."""
        return cls(axes, _ABSTRACT, name=name)

    @classmethod
    def convert(cls, mesh: Any) -> Mesh:
        """Accepts a Mesh or DTensor's."""
        if isinstance(mesh, Mesh):
            return mesh
        if hasattr(mesh, "dim_names") and hasattr(mesh, "to_string"):
            return cls.from_string(mesh.to_string())
        raise MeshError(f"Expected a Mesh, such as Mesh({{'x': 2}}), but got {mesh!r}.")

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def from_string(text: str) -> Mesh:
        """Reads DTensor's form: `name|x=2,y=2|global ids|local ids|local devices[|devices]`."""
        try:
            name, sizes, _, _, local, *rest = str(text).strip().split("|")
            pairs = [item.split("=") for item in sizes.split(",") if item]
            axes = [(axis, int(size)) for axis, size in pairs]
        except ValueError:
            raise MeshError(
                f"Cannot parse the mesh {text!r:.200}. It should look like "
                "'name|x=2|0,1|0,1|/device:CPU:0,/device:CPU:1'."
            ) from None
        listed = next((part for part in rest if "/" in part), local)
        return Mesh(_checked_axes(axes), listed.split(",") if listed else _ABSTRACT, name=name)

    def to_string(self) -> str:
        """DTensor's form of this mesh."""
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        parts: list[Iterable[object]] = [
            [self.name],
            [f"{axis}={size}" for axis, size in self.axes.items()],
            range(len(self.devices)),
            self.local,
            self.local_devices,
        ]
        if len(self.local) < len(self.devices):
            parts.append(self.devices)
        return "|".join(",".join(map(str, part)) for part in parts)

    @functools.cached_property
    def local(self) -> tuple[int, ...]:
        """The positions in `devices` that this process drives."""
        return tuple(i for i, device in enumerate(self.devices) if device_names.is_local(device))

    @functools.cached_property
    def local_devices(self) -> tuple[str, ...]:
        return tuple(self.devices[index] for index in self.local)

    @functools.cached_property
    def device_type(self) -> str:
        """One of "CPU", "GPU" and "TPU", or empty for an abstract mesh."""
        return tf.DeviceSpec.from_string(self.devices[0]).device_type if self.devices else ""

    @functools.cached_property
    def shares_memory(self) -> bool:
        """Whether the devices are CPUs of this process, which read each other's buffers freely."""
        return self.device_type == "CPU" and len(self.local) == self.size

    def check_runnable(self) -> None:
        """Refuses a mesh whose devices are not there."""
        if not self._present:
            raise MeshError(f"{self} is abstract: it can be planned with `lower`, but not run.")

    @functools.cached_property
    def _present(self) -> bool:
        device_names.check_present(self.devices)
        return bool(self.devices)

    def count(self, axes: Iterable[str]) -> int:
        """How many blocks the axes make together."""
        return math.prod([self.axes[axis] for axis in axes])

    def index(self, axes: Axes) -> np.ndarray:
        """For each device, its place along the axes taken together."""
        groups = self.groups(axes)
        places = np.empty(self.size, np.int64)
        places[groups] = np.arange(groups.shape[1])
        return places

    def groups(self, axes: Axes) -> np.ndarray:
        """The devices that differ only along the axes: one row a group, in block order."""
        names = list(self.axes)
        order = [names.index(axis) for axis in [*(a for a in names if a not in axes), *axes]]
        grid = np.arange(self.size, dtype=np.int32).reshape(tuple(self.axes.values()))
        return grid.transpose(order).reshape(-1, self.count(axes))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and self._identity == other._identity)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh.from_string, (self.to_string(),)

    def __deepcopy__(self, memo: object) -> Mesh:
        return self

    def __repr__(self) -> str:
        short = list(map(device_names.short_name, self.devices))
        shown = ",".join(short if len(short) <= 4 else [short[0], "...", short[-1]])
        axes = ", ".join(f"{axis}={size}" for axis, size in self.axes.items())
        return f"Mesh({f'{self.name!r}: ' if self.name else ''}{axes} on {shown or 'no devices'})"


_ABSTRACT: list[str] = []
"""Given as the devices of a mesh that has none. It is recognised by its identity."""


def _checked_axes(axes: Any) -> dict[str, int]:
    try:
        pairs = [(a, n) for a, n in (axes.items() if isinstance(axes, Mapping) else axes)]
    except (TypeError, ValueError):
        raise MeshError(f"A mesh's axes map names to sizes, as {{'x': 2}}; got {axes!r}.") from None
    checked: dict[str, int] = {}
    for axis, size in pairs:
        if not isinstance(axis, str) or not _AXIS_NAME.fullmatch(axis) or axis == UNSHARDED:
            raise MeshError(f"{axis!r} cannot name a mesh axis. Use a word, such as 'data'.")
        if axis in checked:
            raise MeshError(f"The mesh axis {axis!r} is repeated. Give each axis its own name.")
        if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < 1:
            raise MeshError(f"The size of axis {axis!r} must be a positive integer, not {size!r}.")
        checked[axis] = int(size)
    if math.prod(checked.values()) > MAX_DEVICES or len(checked) > 32:
        raise MeshError(f"A mesh has at most {MAX_DEVICES:,} devices and 32 axes.")
    return checked


def _checked_devices(devices: Iterable[Any], size: int) -> tuple[str, ...]:
    names = tuple(map(device_names.full_name, [devices] if isinstance(devices, str) else devices))
    if len(names) != size:
        raise MeshError(
            f"The mesh's axes need {size} devices, but {len(names)} were given. "
            "Give one device for each position, in row-major order."
        )
    (commonest, times), *_ = collections.Counter(names).most_common(1)
    if times > 1:
        raise MeshError(f"The device {commonest} is repeated. A mesh uses each device once.")
    if len(kinds := {name.split(":")[-2] for name in names}) > 1:
        raise MeshError(f"A mesh has devices of one type, not {sorted(kinds)}. Use two meshes.")
    return names
