"""What a back end is: the object that turns one program's collectives into ordinary ops."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from tf_dtensor_rewrite.graph import Builder, Graph, Value

PerDevice = Mapping[str, Value]
"""One value for each of some devices, by the device's name."""


class Group(NamedTuple):
    """The devices of one collective, in block order, and the operands of those in this process."""

    devices: tuple[str, ...]
    values: PerDevice

    @property
    def operand(self) -> Value:
        """Any one of the operands. They all have the same dtype and shape."""
        return next(iter(self.values.values()))

    def map(self, b: Builder, build: Callable[[Value], Value]) -> "Group":
        """Replaces each operand by what `build` makes of it, with `b` set to its device."""
        results = {}
        for device, value in self.values.items():
            b.on(device)
            results[device] = build(value)
        return Group(self.devices, results)


class Backend(Protocol):
    """Lowers the collectives of one program. Each returns the result of every local device.

    Attributes:
        shares_replicas: Whether a value that is the same on several devices is computed once.
    """

    shares_replicas: bool

    def query_devices(self, program: Graph) -> None:
        """Asks this process's runtime whatever helps to lower the program for this process alone.

        It comes before lowering. Without it, the lowered graph suits any process that runs it.
        """

    def all_reduce(self, b: Builder, group: Group, reduction: str) -> PerDevice:
        """Combines the operands by "Add", "Mul", "Max", "Min", "Any" or "All"."""

    def all_gather(self, b: Builder, group: Group, join: int) -> PerDevice:
        """Concatenates the operands along dimension `join`."""

    def reduce_scatter(self, b: Builder, group: Group, split: int) -> PerDevice:
        """Sums the operands, and gives the i-th device the i-th part of dimension `split`."""

    def all_to_all(self, b: Builder, group: Group, join: int, split: int) -> PerDevice:
        """Gives the i-th device the i-th part of each operand, concatenated along `join`."""

    def move(
        self, b: Builder, value: Value, sender: str, receiver: str, between_meshes: bool
    ) -> Value:
        """Makes one device's value available on another, for an exchange."""

    def prepare(self) -> None:
        """Does what must happen once before the program's first run."""
