"""Follows the buffers of a per-device program from the op that makes each to its last reader.

Arguments, variables and constants stay for the whole call. Ops count in program order, and the
regions of a loop or a branch come just before it. A collective runs beside the ops that follow it,
so if the schedule makes a later op wait for it, its operand counts until then.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.trips import regions_that_run, repeats
from tf_dtensor_rewrite.layouts import Mesh

ALIASING_OPS = frozenset(
    """Bitcast EnsureShape ExpandDims Identity Reshape Squeeze TensorListPushBack
    TensorListSetItem""".split()
)
"""Ops whose result is their first operand's buffer under another name."""


class Timeline(NamedTuple):
    """The bytes that the fullest device holds: before the first op, and then during each."""

    bytes: np.ndarray
    nodes: list[Node]


@dataclasses.dataclass(slots=True)
class _Buffer:
    mesh: Mesh | None
    bytes: int
    first: int
    last: int


def timeline(graph: Graph, devices: Devices) -> Timeline:
    tracker = _Tracker()
    default = next(iter(devices.places), None)
    for value in graph.params:
        if value.layout or not value.is_resource:  # A plain variable counts where it is read.
            tracker.keep(value, value.layout.mesh if value.layout else default)
    tracker.follow(graph)

    end = len(tracker.nodes)
    rows = {mesh: row for row, mesh in enumerate(devices.places)}
    changes = [[0] * (end + 2) for _ in rows]
    for buffer in tracker.kept:
        buffer.last = end
    for buffer in tracker.buffers:
        if buffer.mesh:
            changes[rows[buffer.mesh]][buffer.first] += buffer.bytes
            changes[rows[buffer.mesh]][buffer.last + 1] -= buffer.bytes
    by_mesh = np.array(changes, float).reshape(len(rows), end + 2).cumsum(axis=1)[:, :-1]
    return Timeline((devices.memberships() @ by_mesh).max(axis=0, initial=0), tracker.nodes)


class _Tracker:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.buffers: list[_Buffer] = []
        self.kept: list[_Buffer] = []
        self.holding: dict[Value, _Buffer] = {}

    def keep(self, value: Value, mesh: Mesh | None) -> None:
        self.kept.append(self.allocate(value, mesh, value.nbytes, 0))

    def allocate(self, value: Value, mesh: Mesh | None, size: int, step: int) -> _Buffer:
        buffer = self.holding[value] = _Buffer(mesh, size, step, step)
        self.buffers.append(buffer)
        return buffer

    def use(self, values: list[Value]) -> None:
        for value in values:
            if buffer := self.holding.get(value):
                buffer.last = len(self.nodes)

    def follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            for region in regions_that_run(node) if node.regions else ():
                pairs = zip(region.params, node.region_inputs)
                self.holding.update((p, self.holding[v]) for p, v in pairs if v in self.holding)
                self.follow(region)
            for awaited in node.controls:
                self.use(awaited.inputs if awaited.op in abstract.KINDS else [])
            self.nodes.append(node)
            self.use(node.inputs)
            self.make_outputs(node)
        self.use(graph.results)

    def make_outputs(self, node: Node) -> None:
        is_alias = node.op in ALIASING_OPS or node.op == "ReadVariableOp"
        if node.op == "Const":
            self.keep(node.output, node.mesh)
        elif is_alias and node.inputs[0] in self.holding:
            self.holding[node.output] = self.holding[node.inputs[0]]
        else:
            for value in node.outputs:
                if not value.is_resource:
                    # A tensor list has the shape of one item, and a loop adds an item a trip.
                    size = value.nbytes * (repeats(node) if value.is_handle else 1)
                    mesh = value.layout.mesh if value.layout else node.mesh
                    self.allocate(value, mesh, size, len(self.nodes))
