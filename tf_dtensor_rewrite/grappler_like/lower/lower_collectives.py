"""Unrolls the per-device program over this process's devices, and lowers its collectives.

    p = MatMul(x, w); y = AllReduce(p)
    ->  p0 = MatMul(x0, w0) on CPU:0; p1 = MatMul(x1, w1) on CPU:1; y = AddN(p0, p1) on CPU:0

Each parameter and result becomes several, one for each of its *ports*: the devices that have a copy
of their own. The CPUs of one process can read each other's memory, so there the replicas of a block
share one copy, and an op whose operands are the same on several devices runs only on the first. A
vector that is sharded over x, on a mesh of x=2 and y=2, then has the ports CPU:0 and CPU:2.

A loop or a branch stays one node that spans the devices. With one such node for each device, the
transfers inside it would hang. One that is marked as having none is copied like any other op.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.backend import Backend, Group, PerDevice
from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.collectives.exchange import assemble
from tf_dtensor_rewrite.collectives.raw_ops import RawOpsBackend
from tf_dtensor_rewrite.collectives.routing import Piece, Routing, everything
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import BRANCHES
from tf_dtensor_rewrite.graph.ops import BLOCK_INDEX, EXCHANGE, ON_EACH_DEVICE, Effect, effect
from tf_dtensor_rewrite.grappler_like.lower.control_flow_placement import (
    lacks_device,
    pin,
    place_results,
)
from tf_dtensor_rewrite.grappler_like.lower.lower_controls import Controls
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh
from tf_dtensor_rewrite.layouts.devices import is_local

HOST = ""
"""Stands for the device of a value that lies outside every mesh."""


def lower_collectives(program: Graph, backend: Backend) -> Graph:
    unroller = _Unroller(backend)
    controls = Controls(program)
    graph = Graph(nodes=unroller.b.nodes, name=program.name, library=program.library)
    graph.params = unroller.spread(program.params)
    for node in program.nodes:
        start = len(graph.nodes)
        unroller.visit(node)
        results = unroller.copies.get(node.output, {}) if node.outputs else {}
        controls.carry_over(node, graph.nodes[start:], results)
    graph.results = unroller.results(program.results)
    _place_constants(graph)
    return graph


def holders(value: Value, backend: Backend) -> dict[str, str]:
    """For each local device, the one whose copy of a parameter or a result it uses."""
    if value.is_resource and value.layout:
        return _holders(value.layout, value.layout.mesh.shares_memory)
    return _holders(value.layout, backend.shares_replicas)


def ports(value: Value, backend: Backend) -> list[str]:
    """The devices that each have their own copy of a parameter or a result."""
    return list(dict.fromkeys(holders(value, backend).values()))


@functools.lru_cache(maxsize=1024)
def _holders(layout: Layout | None, shared: bool) -> dict[str, str]:
    if layout is None:
        return {HOST: HOST}
    devices = layout.mesh.local_devices
    return {d: devices[first] if shared else d for d, first in zip(devices, layout.first_holders())}


@functools.lru_cache(maxsize=1024)
def _places(mesh: Mesh, axes: Axes) -> dict[str, int]:
    """Each device's place along the axes."""
    return dict(zip(mesh.devices, mesh.index(axes).tolist()))


class _Need(NamedTuple):
    """A piece of a block, and the device that holds the block."""

    holder: str
    block: Value
    piece: Piece


class _Unroller:
    """Lowers the nodes of one graph, in order.

    Attributes:
        copies: For each value of the program, the lowered value that each local device uses.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.b = backend, Builder()
        self.copies: dict[Value, PerDevice] = {}

    def on(self, value: Value, device: str) -> Value:
        """The copy of a value that a device uses."""
        copies = self.copies[value]
        return copies.get(device) or copies[HOST]

    def spread(self, values: Sequence[Value]) -> list[Value]:
        """New values for each port of these."""
        flat: list[Value] = []
        for value in values:
            own = {device: value.like() for device in ports(value, self.backend)}
            self.copies[value] = {d: own[h] for d, h in holders(value, self.backend).items()}
            flat += own.values()
        return flat

    def ports(self, values: Sequence[Value]) -> list[str]:
        return [device for value in values for device in ports(value, self.backend)]

    def collect(self, values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        """The copies of the values that fill the ports of others."""
        return [self.on(v, d) for v, port in zip(values, like) for d in ports(port, self.backend)]

    def results(self, values: Sequence[Value]) -> list[Value]:
        """The copies of a graph's results. With raw_ops, each is made on the device of its port."""
        copies = self.collect(values, values)
        if not isinstance(self.backend, RawOpsBackend):
            return copies
        pairs = zip(copies, self.ports(values))
        return [pin(self.b, copy, port) if lacks_device(copy) else copy for copy, port in pairs]

    def visit(self, node: Node) -> None:
        assert node.mesh is not None
        self.b.at(node)
        if node.regions and ON_EACH_DEVICE not in node.attrs:
            self.control_flow(node)
        elif node.op == EXCHANGE:
            self.copies[node.output] = self.exchange(node, Routing.of(node))
        elif node.op == BLOCK_INDEX:
            places = _places(node.mesh, node.attrs["_axes"])
            index = functools.cache(self.b.const)
            self.copies[node.output] = {d: index(places[d]) for d in node.mesh.local_devices}
        elif node.op in abstract.KINDS:
            self.copies[node.output] = self.collective(node, node.mesh)
        else:
            self.compute(node, node.mesh)

    def compute(self, node: Node, mesh: Mesh) -> None:
        """Copies an ordinary op to each device, unless another has made the same result."""
        devices, shares = mesh.local_devices, self.backend.shares_replicas
        layout = node.output.layout if node.outputs else None
        axes = layout.axes + layout.pending if layout else ()
        blocks = _places(mesh, node.attrs["_axes"] if node.op == abstract.ALL_SCATTER else axes)
        handle = next((v for v in node.inputs if v.is_resource and not node.once), None)
        owners = holders(handle, self.backend) if handle else {}
        writes = effect(node) == Effect.WRITE
        made: dict[Hashable, list[Value]] = {}
        results = []
        for device in devices[:1] if node.once else devices:
            inputs = [self.on(value, device) for value in node.inputs]
            owner = owners.get(device, device)  # Replicas of a variable may share one piece.
            key: Hashable = device  # Devices with the same key share one copy of the op.
            if writes:
                key = owner
            elif shares or handle or node.op == "Const":
                key = (blocks[device], *inputs)
            if key not in made:
                made[key] = self.emit(node, inputs, owner, blocks[device])
            results.append(made[key])
        for value, copies in zip(node.outputs, zip(*results)):
            self.copies[value] = {HOST: copies[0]} if node.once else dict(zip(devices, copies))

    def emit(self, node: Node, inputs: list[Value], device: str, block: int) -> list[Value]:
        """One device's copy of an op, for the block of the result that has this index."""
        b = self.b.on(device)
        if node.op == abstract.ALL_SCATTER:
            size = node.output.sizes[dim := node.attrs["_split"]]
            return [cut(b, inputs[0], {dim: range(block * size, (block + 1) * size)})]
        if node.once and any(value.is_resource for value in node.inputs):
            b.on(HOST)  # It runs wherever the resource is.
        elif _may_fold(node, inputs):
            return b.emit(node.op, inputs, node.attrs)
        outputs = [Value(v.dtype, v.shape, v.content, v.const) for v in node.outputs]
        copy = b.add(node.op, inputs, node.attrs, outputs, tuple(r.copy() for r in node.regions))
        for each in Graph(nodes=[copy]).walk() if node.regions else ():
            each.device = device
            each.attrs = each.attrs | tf_private.RUN_ACROSS_DEVICES if each.regions else each.attrs
        return outputs

    def collective(self, node: Node, mesh: Mesh) -> PerDevice:
        """Lowers a collective in each group, or once for groups that have the same operands."""
        lower = getattr(self.backend, abstract.KINDS[node.op])
        names = ["reduce_op"] if node.op == abstract.ALL_REDUCE else ["_join", "_split"]
        args = [node.attrs[name] for name in names if name in node.attrs]
        local = set(mesh.local_devices)
        made: dict[Hashable, list[Value | None]] = {}
        results: dict[str, Value] = {}
        for members in mesh.groups(node.attrs["_axes"]).tolist():
            devices = tuple(mesh.devices[member] for member in members)
            values = {d: self.on(node.inputs[0], d) for d in devices if d in local}
            key = tuple(values.values()) if self.backend.shares_replicas else devices
            if values and key not in made:
                lowered = lower(self.b, Group(devices, values), *args)
                made[key] = [lowered.get(device) for device in devices]
            results.update((d, v) for d, v in zip(devices, made.get(key, ())) if v)
        return results

    def exchange(self, node: Node, routing: Routing) -> PerDevice:
        """Brings each device the pieces of its block, and puts them together there."""
        made: dict[Hashable, Value] = {}
        results = {}
        for receiver, device in enumerate(routing.layout.mesh.devices):
            needs = self.needs(node, routing, receiver)
            if not is_local(device):
                for need in needs:
                    self.fetch(need, device, routing)
                continue
            key: Hashable = device
            if self.backend.shares_replicas:
                key = tuple((need.block, need.piece) for need in needs)
            if key not in made:
                parts = [(self.fetch(need, device, routing), need.piece.target) for need in needs]
                like = node.output if routing.crosses_meshes else self.on(node.inputs[0], device)
                box = everything(node.output.sizes)
                made[key] = assemble(self.b.on(device), parts, box, like, routing.fill)
            results[device] = made[key]
        return results

    def needs(self, node: Node, routing: Routing, receiver: int) -> list[_Need]:
        """The pieces that a device needs, as far as this process sends or receives them."""
        needs = []
        for sender, piece in routing.transfers(receiver):
            holder = routing.sources[piece.operand][0].mesh.devices[sender]
            operand = node.inputs[piece.operand]
            if is_local(holder):
                needs.append(_Need(holder, self.on(operand, holder), piece))
            elif is_local(routing.layout.mesh.devices[receiver]):
                needs.append(_Need(holder, operand, piece))  # Only its type is known here.
        return needs

    def fetch(self, need: _Need, device: str, routing: Routing) -> Value:
        """Brings a piece of one device's block to another. Either may be in another process."""
        holder, block, piece = need
        b = self.b.on(holder) if is_local(holder) else Builder()
        value = cut(b, block, {d: r for d, r in enumerate(piece.source) if r is not None})
        if holder == device:
            return value
        return self.backend.move(self.b, value, holder, device, routing.crosses_meshes)

    def control_flow(self, node: Node) -> None:
        """Lowers a loop or a branch. The first local device's copy of the predicate decides."""
        regions = tuple(lower_collectives(region, self.backend) for region in node.regions)
        params = node.regions[0].params
        inputs = self.collect(node.region_inputs, params)
        if isinstance(self.backend, RawOpsBackend):
            inputs = [pin(self.b, value, port) for value, port in zip(inputs, self.ports(params))]
        if node.op in BRANCHES:
            inputs.insert(0, next(iter(self.copies[node.inputs[0]].values())))
        else:
            del regions[0].results[1:]
        attrs = node.attrs | tf_private.RUN_ACROSS_DEVICES
        op = node.op.removeprefix("Stateless")  # Collectives and transfers count as state.
        lowered = self.b.on(HOST).add(op, inputs, attrs, self.spread(node.outputs), regions)
        assert len(lowered.outputs) == len(regions[-1].results), (
            "Layouts differ inside and outside."
        )
        if isinstance(self.backend, RawOpsBackend):
            place_results(self.b, lowered, self.ports(node.outputs), self.backend.send_recv)


def _may_fold(node: Node, inputs: Sequence[Value]) -> bool:
    """Whether the op can be computed now, as those on a block's index can once it is a constant.

    TensorFlow's private ops, whose names start with an underscore, cannot be run on their own.
    """
    is_known = bool(inputs) and all(value.const is not None for value in inputs)
    return is_known and not (node.once or node.regions or node.op.startswith("_"))


def _place_constants(graph: Graph) -> None:
    """Gives each device its own copy of the constants that it uses, so that none is sent."""
    b = Builder()
    clones: dict[tuple[Value, str], Value] = {}

    def placed(value: Value, device: str) -> Value:
        if value.node is None or value.const is None or value.node.device == device:
            return value
        if (value, device) not in clones:
            clones[value, device] = b.at(value.node).on(device).const(value.const, value.dtype)
        return clones[value, device]

    for node in graph.nodes:
        node.inputs = [placed(value, node.device) for value in node.inputs]
    graph.nodes[:0] = b.nodes
