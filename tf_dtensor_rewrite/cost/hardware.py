"""Hardware: the rates that turn a plan's arithmetic and traffic into time."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Protocol

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.flops import flops, is_product
from tf_dtensor_rewrite.cost.pipelines.timetable import bubble_seconds
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.errors import MeshError, suggestion
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.layouts import Axes, Mesh


class _Program(Protocol):
    """What `Function.lower` returns, as far as the estimate needs it."""

    graph: Graph


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """How fast devices compute and communicate. The defaults are round figures for CPU cores.

    Attributes:
        flops: Floating-point operations a second, on one device.
        bandwidth: Bytes a second into one device: a number, or one for each mesh axis by name.
            A collective over several axes goes at the pace of the slowest.
        latency: Seconds for each collective: a number, or one for each mesh axis by name.
        flops_per_byte: The operations in which a device reads one byte of its memory. A product
            takes at least as long as reading its operands; cheaper ops are taken to be fused.
    """

    flops: float = 5e10
    bandwidth: float | Mapping[str, float] = 5e9
    latency: float | Mapping[str, float] = 1e-5
    flops_per_byte: float = 5

    def __post_init__(self) -> None:
        rates = [("flops", self.flops), *(("bandwidth", n) for n in _figures(self.bandwidth))]
        may_be_zero = [("latency", n) for n in _figures(self.latency)]
        may_be_zero.append(("flops_per_byte", self.flops_per_byte))
        for field, figure in rates + [(f, n) for f, n in may_be_zero if n != 0]:
            if not (isinstance(figure, numbers.Real) and 0 < float(figure) < math.inf):
                raise ValueError(f"Hardware.{field} holds {figure!r}; give a positive number.")

    def check_axes(self, mesh: Mesh) -> None:
        """Refuses figures for an axis that the mesh lacks."""
        for field in ("bandwidth", "latency"):
            given = getattr(self, field)
            for axis in given if isinstance(given, Mapping) else ():
                if axis not in mesh.axes:
                    raise MeshError(
                        f"Hardware.{field} names the axis {axis!r}, but the mesh has "
                        f"{list(mesh.axes)}.{suggestion(str(axis), mesh.axes)}"
                    )

    def seconds(self, program: _Program) -> float:
        """The estimated time of one call on the busiest device, with nothing overlapped."""
        return self.graph_seconds(program.graph, Devices(program.graph.meshes()))

    def graph_seconds(self, graph: Graph, devices: Devices) -> float:
        busy = devices.total(graph, self.node_seconds)
        return float((busy + bubble_seconds(graph, devices, self.node_seconds)).max(initial=0))

    def transfer_seconds(self, mesh: Mesh, axes: Axes, received: Any) -> Any:
        """The time of a collective, from the bytes that one device, or each device, receives."""
        links = [axis for axis in axes if mesh.axes.get(axis, 1) > 1] or list(mesh.axes) or [""]
        bandwidth = min(_along(self.bandwidth, axis, Hardware.bandwidth) for axis in links)
        latency = max(_along(self.latency, axis, Hardware.latency) for axis in links)
        return received / bandwidth + latency * (received > 0)

    def node_seconds(self, node: Node) -> Any:
        if node.op not in abstract.KINDS:
            return self._operations(node) / self.flops
        assert node.mesh is not None
        received = abstract.bytes_received(node)
        return self.transfer_seconds(node.mesh, abstract.axes_of(node), received)

    def _operations(self, node: Node) -> float:
        """An op's FLOPs, or for a product that is bound by memory, as many as take as long."""
        count = flops(node)
        if count and is_product(node):
            return max(count, self.flops_per_byte * sum(value.nbytes for value in node.inputs))
        return count


def _figures(given: Any) -> list[Any]:
    return list(given.values()) if isinstance(given, Mapping) else [given]


def _along(given: Any, axis: str, default: Any) -> Any:
    return given.get(axis, default) if isinstance(given, Mapping) else given
