"""Unrolls the per-device program over this process's devices, and lowers its collectives.

    p = MatMul(x, w); y = AllReduce(p)
    ->  p0 = MatMul(x0, w0) on CPU:0; p1 = MatMul(x1, w1) on CPU:1; y = AddN(p0, p1) on CPU:0

Each parameter and result becomes several, in the order of `ports`. A loop or a branch stays one
node that spans the devices: with one a device, transfers inside it would hang. A control edge
becomes one for each device, from that device's copy of the one node to its copy of the other.
"""

import functools
from collections.abc import Hashable, Sequence

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.backend import Backend, Group, PerDevice
from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.collectives.exchange import assemble
from tf_dtensor_rewrite.collectives.routing import Piece, Routing, everything
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import BRANCHES
from tf_dtensor_rewrite.graph.ops import BLOCK_INDEX, EXCHANGE, Effect, effect
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh
from tf_dtensor_rewrite.layouts.devices import is_local

HOST = ""
"""Stands for the device of a value that lies outside every mesh."""


def lower_collectives(program: Graph, backend: Backend) -> Graph:
    unroller = _Unroller(backend)
    controls = _Controls(program)
    graph = Graph(nodes=unroller.b.nodes, name=program.name, library=program.library)
    graph.params = unroller.spread(program.params)
    for node in program.nodes:
        start = len(graph.nodes)
        unroller.visit(node)
        results = unroller.copies.get(node.output, {}) if node.outputs else {}
        controls.carry_over(node, graph.nodes[start:], results)
    graph.results = unroller.collect(program.results, program.results)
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
    return dict(zip(mesh.devices, mesh.index(axes).tolist()))


class _Controls:
    """Repeats the program's control edges for each device."""

    def __init__(self, program: Graph) -> None:
        self.awaited = {control for node in program.nodes for control in node.controls}
        # For each awaited node and each device, the lowered nodes that finish its work there.
        self.finishers: dict[Node, dict[str, list[Node]]] = {}

    def carry_over(self, node: Node, lowered: Sequence[Node], results: PerDevice) -> None:
        """Gives a node's controls to the nodes that it was lowered to, which made `results`."""
        if not node.controls and node not in self.awaited:
            return
        working = dict.fromkeys(new for new in lowered if new.op != "Const")
        for new in working:
            if not any(need in working and need.device == new.device for need in new.needs):
                new.controls = tuple(dict.fromkeys([*new.controls, *self.waits(node, new.device)]))
        finishers = self.finishers[node] = {}
        for device, value in results.items():
            # A result may be a constant or an operand. Then the node's own controls are passed on.
            passed_on = [] if value.node in working else self.waits(node, device)
            makers = [value.node] if value.node and value.const is None else []
            finishers[device] = makers + passed_on
        for new in () if results else working:
            finishers[new.device] = [new]

    def waits(self, node: Node, device: str) -> list[Node]:
        """What a node waits for on a device. If a control has no copy there, all of its copies."""
        found: list[Node] = []
        for control in node.controls:
            finishers = self.finishers[control]
            for each in [device] if device in finishers else finishers:
                found += finishers[each]
        return found


class _Unroller:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.b = backend, Builder()
        self.copies: dict[Value, PerDevice] = {}

    def on(self, value: Value, device: str) -> Value:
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

    def collect(self, values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        """The copies of the values that fill the ports of others."""
        return [self.on(v, d) for v, port in zip(values, like) for d in ports(port, self.backend)]

    def visit(self, node: Node) -> None:
        assert node.mesh is not None
        self.b.at(node)
        if node.regions:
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
        devices, shares = mesh.local_devices, self.backend.shares_replicas
        layout = node.output.layout if node.outputs else None
        axes = layout.axes + layout.pending if layout else ()
        blocks = _places(mesh, node.attrs["_axes"] if node.op == abstract.ALL_SCATTER else axes)
        handle = next((v for v in node.inputs if v.is_resource and not node.once), None)
        homes = holders(handle, self.backend) if handle else {}
        writes = effect(node) == Effect.WRITE
        made: dict[Hashable, list[Value]] = {}
        results = []
        for device in devices[:1] if node.once else devices:
            inputs = [self.on(value, device) for value in node.inputs]
            home = homes.get(device, device)  # Replicas of a variable may share one piece.
            key: Hashable = device
            if writes:
                key = home
            elif shares or handle or node.op == "Const":
                key = (blocks[device], *inputs)
            if key not in made:
                made[key] = self.emit(node, inputs, home, blocks[device])
            results.append(made[key])
        for value, copies in zip(node.outputs, zip(*results)):
            self.copies[value] = {HOST: copies[0]} if node.once else dict(zip(devices, copies))

    def emit(self, node: Node, inputs: list[Value], device: str, block: int) -> list[Value]:
        b = self.b.on(device)
        if node.op == abstract.ALL_SCATTER:
            size = node.output.sizes[dim := node.attrs["_split"]]
            return [cut(b, inputs[0], {dim: range(block * size, (block + 1) * size)})]
        if node.once and any(value.is_resource for value in node.inputs):
            b.on(HOST)  # It runs wherever the resource is.
        elif _may_fold(node, inputs):
            return b.emit(node.op, inputs, node.attrs)
        outputs = [Value(v.dtype, v.shape, v.content, v.const) for v in node.outputs]
        return b.add(node.op, inputs, node.attrs, outputs).outputs

    def collective(self, node: Node, mesh: Mesh) -> PerDevice:
        lower = getattr(self.backend, abstract.KINDS[node.op])
        args = [node.attrs[name] for name in ("_join", "_split") if name in node.attrs]
        local = set(mesh.local_devices)
        made: dict[Hashable, list[Value | None]] = {}
        results: dict[str, Value] = {}
        for members in mesh.groups(node.attrs["_axes"]).tolist():
            devices = tuple(mesh.devices[member] for member in members)
            values = {d: self.on(node.inputs[0], d) for d in devices if d in local}
            key = tuple(values.values()) if self.backend.shares_replicas else devices
            if values and key not in made:
                lowered = lower(self.b, Group(devices, values), *args or [node.attrs["reduce_op"]])
                made[key] = [lowered.get(device) for device in devices]
            results.update((d, v) for d, v in zip(devices, made.get(key, ())) if v)
        return results

    def exchange(self, node: Node, routing: Routing) -> PerDevice:
        mesh = routing.layout.mesh
        made: dict[Hashable, Value] = {}
        results = {}
        for receiver, device in enumerate(mesh.devices):
            needs = []
            for sender, piece in routing.transfers(receiver):
                holder = routing.sources[piece.operand][0].mesh.devices[sender]
                operand = node.inputs[piece.operand]
                if is_local(holder):
                    needs.append((holder, self.on(operand, holder), piece))
                elif is_local(device):
                    needs.append((holder, operand, piece))  # Only its type is known here.
            key = tuple(need[1:] for need in needs) if self.backend.shares_replicas else device
            if not is_local(device):
                for need in needs:
                    self.fetch(*need, device, routing)
                continue
            if key not in made:
                parts = [(self.fetch(*need, device, routing), need[2].target) for need in needs]
                like = node.output if routing.crosses_meshes else self.on(node.inputs[0], device)
                box = everything(node.output.sizes)
                made[key] = assemble(self.b.on(device), parts, box, like, routing.fill)
            results[device] = made[key]
        return results

    def fetch(
        self, holder: str, block: Value, piece: Piece, device: str, routing: Routing
    ) -> Value:
        """Brings a piece of one device's block to another. Either may be in another process."""
        b = self.b.on(holder) if is_local(holder) else Builder()
        value = cut(b, block, {d: r for d, r in enumerate(piece.source) if r is not None})
        if holder == device:
            return value
        return self.backend.move(self.b, value, holder, device, routing.crosses_meshes)

    def control_flow(self, node: Node) -> None:
        regions = tuple(lower_collectives(region, self.backend) for region in node.regions)
        inputs = self.collect(node.region_inputs, node.regions[0].params)
        if node.op in BRANCHES:
            inputs.insert(0, next(iter(self.copies[node.inputs[0]].values())))
        else:
            del regions[0].results[1:]
        attrs = node.attrs | {"_lower_using_switch_merge": True}
        op = node.op.removeprefix("Stateless")  # Collectives and transfers count as state.
        self.b.on(HOST).add(op, inputs, attrs, self.spread(node.outputs), regions)


def _may_fold(node: Node, inputs: Sequence[Value]) -> bool:
    """A block's index is a constant by now. TensorFlow's private ops cannot be run on their own."""
    is_known = bool(inputs) and all(value.const is not None for value in inputs)
    return is_known and not node.once and not node.op.startswith("_")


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
