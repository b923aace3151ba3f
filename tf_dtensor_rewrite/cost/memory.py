"""Follows the buffers of a per-device program from the op that makes each to its last reader.

Arguments, variables and constants stay for the whole call. Ops count in program order, and the
regions of a loop or a branch come just before it. A collective runs beside the ops that follow it,
so if the schedule makes a later op wait for it, its operand counts until then. An elementwise op
writes its result over an operand that nothing else will read, as TensorFlow's kernels do.
"""

import dataclasses
import functools
from collections.abc import Iterable, Set

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.pipelines.timetable import in_flight_bytes
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.trips import regions_that_run, repeats
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.rules.elementwise import BINARY, UNARY

ALIASING_OPS = frozenset(
    """Bitcast EnsureShape ExpandDims Identity Reshape Squeeze TensorListPushBack
    TensorListSetItem""".split()
)
"""Ops whose result is their first operand's buffer under another name."""


_IN_PLACE_OPS = frozenset(
    f"""{UNARY} {BINARY} Add AddN AddV2 BiasAdd Div Mul Neg Pow RealDiv SelectV2 Softmax Sub
    TensorScatterAdd TensorScatterUpdate""".split()
)


@dataclasses.dataclass(slots=True, eq=False)
class Buffer:
    """The memory of a value, and of its aliases, from one step of the program to another."""

    value: Value
    mesh: Mesh | None
    bytes: int
    first: int
    last: int


@dataclasses.dataclass(frozen=True)
class Timeline:
    """What the devices hold at each step: before the first op, and then during each of `nodes`."""

    nodes: list[Node]
    buffers: list[Buffer]
    devices: Devices

    @functools.cached_property
    def bytes(self) -> np.ndarray:
        """The bytes on the fullest device."""
        return self._by_device(self.buffers).max(axis=0, initial=0)

    def part(self, buffers: Iterable[Buffer]) -> np.ndarray:
        """How much of `bytes` these buffers are."""
        fullest = self._by_device(self.buffers).argmax(axis=0)
        return self._by_device(buffers)[fullest, np.arange(len(fullest))]

    def at_peak(self) -> list[Buffer]:
        """The buffers that are alive at the fullest step, from the largest."""
        step = self.bytes.argmax()
        alive = [buffer for buffer in self.buffers if buffer.first <= step <= buffer.last]
        return sorted(alive, key=lambda buffer: -buffer.bytes)

    def _by_device(self, buffers: Iterable[Buffer]) -> np.ndarray:
        rows, steps = (
            {mesh: row for row, mesh in enumerate(self.devices.places)},
            len(self.nodes) + 2,
        )
        changes = [[0] * steps for _ in rows]
        for buffer in buffers:
            if buffer.mesh:
                changes[rows[buffer.mesh]][buffer.first] += buffer.bytes
                changes[rows[buffer.mesh]][buffer.last + 1] -= buffer.bytes
        by_mesh = np.array(changes, float).reshape(len(rows), steps).cumsum(axis=1)[:, :-1]
        return self.devices.memberships() @ by_mesh


def timeline(graph: Graph, devices: Devices) -> Timeline:
    tracker = _Tracker()
    default = next(iter(devices.places), None)
    for value in graph.params:
        if value.layout or not value.is_resource:  # A plain variable counts where it is read.
            tracker.keep(value, value.layout.mesh if value.layout else default)
    tracker.follow(graph)
    for buffer in tracker.kept:
        buffer.last = len(tracker.nodes)
    tracker.overwrite_operands({*tracker.kept, *map(tracker.holding.get, graph.results)})
    return Timeline(tracker.nodes, tracker.buffers, devices)


class _Tracker:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.buffers: list[Buffer] = []
        self.kept: list[Buffer] = []
        self.holding: dict[Value, Buffer] = {}

    def keep(self, value: Value, mesh: Mesh | None) -> None:
        self.kept.append(self.allocate(value, mesh, value.nbytes, 0))

    def allocate(self, value: Value, mesh: Mesh | None, size: int, step: int) -> Buffer:
        buffer = self.holding[value] = Buffer(value, mesh, size, step, step)
        self.buffers.append(buffer)
        return buffer

    def use(self, values: list[Value]) -> None:
        for value in values:
            if buffer := self.holding.get(value):
                buffer.last = len(self.nodes)

    def follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            first = len(self.nodes) + 1
            for region in regions_that_run(node) if node.regions else ():
                pairs = zip(region.params, node.region_inputs)
                self.holding.update((p, self.holding[v]) for p, v in pairs if v in self.holding)
                self.follow(region)
            for awaited in node.controls:
                self.use(awaited.inputs if awaited.op in abstract.KINDS else [])
            self.nodes.append(node)
            self.use(_needed_throughout(node))
            self.make_outputs(node)
            for mesh, size in in_flight_bytes(node).items():
                saved = Value(tf.uint8, (size,), node=node)  # For the other micro-batches.
                self.buffers.append(Buffer(saved, mesh, size, first, len(self.nodes)))
        self.use(graph.results)

    def overwrite_operands(self, kept: Set[Buffer | None]) -> None:
        for step, node in enumerate(self.nodes, 1):
            for value in node.inputs if node.op in _IN_PLACE_OPS else ():
                buffer, result = self.holding.get(value), node.output
                is_alike = (value.dtype, value.shape) == (result.dtype, result.shape)
                if is_alike and buffer and buffer.last == step and buffer not in kept:
                    buffer.last -= 1
                    break

    def make_outputs(self, node: Node) -> None:
        is_alias = node.op in ALIASING_OPS or node.op == "ReadVariableOp"
        if node.op == "Const":
            self.keep(node.output, node.mesh)
        elif is_alias and node.inputs[0] in self.holding:
            self.holding[node.output] = self.holding[node.inputs[0]]
        else:
            passed_on = _passed_on(node)
            for value in node.outputs:
                if passed_on.get(value) in self.holding:
                    self.holding[value] = self.holding[passed_on[value]]
                elif not value.is_resource:
                    # A tensor list has the shape of one item, and a loop adds an item a trip.
                    size = value.nbytes * (repeats(node) if value.is_handle else 1)
                    mesh = value.layout.mesh if value.layout else node.mesh
                    self.allocate(value, mesh, size, len(self.nodes))


def _passed_on(node: Node) -> dict[Value, Value]:
    """For the outputs of a loop whose carries never change, the operands that they are."""
    if node.op not in LOOPS:
        return {}
    carries = zip(node.outputs, node.inputs, node.regions[1].params, node.regions[1].results)
    return {output: operand for output, operand, param, result in carries if param is result}


def _needed_throughout(node: Node) -> list[Value]:
    """A loop needs the first value of a carry that changes only in its first trip."""
    if node.op not in LOOPS:
        return node.inputs
    return [*_passed_on(node).values(), *(value for value in node.inputs if value.is_handle)]
