"""Makes the processes of a cluster agree on whatever runs once, and on every branch and loop.

    t = PyFunc() once; y = Mul(x, t)    ->    t = PyFunc() on each host; y = Mul(x, leader's t)

Each process has its own plain variables and its own Python, so each runs the ops that run once,
even a process that has no device in the op's mesh. A result that could differ is the leader's.
Data from a tf.data pipeline must not differ, since taking the leader's would drop the others'.
"""

import dataclasses

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.collectives.routing import Routing
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.components import container_families
from tf_dtensor_rewrite.graph.ir import BRANCHES, LOOPS
from tf_dtensor_rewrite.graph.ops import ON_EACH_DEVICE, Effect, effect
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, host_of, spans_processes

_READS_DATA = frozenset(
    {"IteratorGetNext", "IteratorGetNextSync", "ReduceDataset", "DatasetToSingleElement"}
)
_OPENS_OPTIONAL = frozenset({"OptionalHasValue", "OptionalGetValue"})
_DATA_DIFFERS = (
    "A plain tf.data pipeline gives this process other data than the leader. To give each process "
    "its own data, use dr.distribute_datasets_from_function or dr.from_local. For one pipeline "
    "that is shuffled without a seed, use dr.distribute_dataset."
)


def is_shared(program: Graph) -> bool:
    """Whether all processes run the program together. Otherwise it is one process's own."""
    return bool(cluster_hosts()) and spans_processes(
        device for mesh in program.meshes() for device in mesh.devices
    )


def span_processes(program: Graph) -> Graph:
    if is_shared(program):
        return _span(program, _data_reads(program))
    if cluster_hosts() and not any(mesh.local for mesh in program.meshes()):
        return dataclasses.replace(program, nodes=[], targets=[])
    return program


def all_hosts() -> Mesh:
    """The mesh of one device a process."""
    return Mesh({"process": len(cluster_hosts())}, cluster_hosts())


def copy_block(b: Builder, block: Block, layout: Layout) -> Value:
    """A device's block of the same tensor in a layout on another mesh."""
    pieces = Routing.whole(block.layout, layout, block.shape).pieces
    copied = exchange(b, [block], pieces, layout, block.shape).value
    copied.shape, copied.layout = block.value.shape and copied.shape, layout
    return copied


def _data_reads(program: Graph) -> set[Node]:
    """The ops that give data from a tf.data pipeline, which each process runs for itself."""
    optionals: set[Value] = set()
    for family in container_families(program):
        if any(value.node and value.node.op == "IteratorGetNextAsOptional" for value in family):
            optionals.update(family)
    return {
        node
        for node in program.walk()
        if node.op in _READS_DATA or (node.op in _OPENS_OPTIONAL and node.inputs[0] in optionals)
    }


def _span(graph: Graph, data_reads: set[Node]) -> Graph:
    b, hosts = Builder(), all_hosts()
    leader = Mesh({"process": 1}, hosts.devices[:1])
    agreed: dict[Value, Value] = {}
    everywhere = {value for value in graph.params if value.layout is None}
    for node in graph.nodes:
        assert node.mesh is not None
        b.at(node)
        node.inputs = [agreed.get(value, value) for value in node.inputs]
        if ON_EACH_DEVICE in node.attrs:
            b.nodes.append(node)
            continue
        node.regions = tuple(_span(region, data_reads) for region in node.regions)
        node.once |= node in data_reads
        if node.op in BRANCHES:
            node.inputs[0] = _to_all(b, node.inputs[0])
        elif node.op in LOOPS:
            _span_loop(b, node)
        elif node.once and not _reaches_all(node.mesh):
            node.inputs = [v if v in everywhere else _to_all(b, v, node.mesh) for v in node.inputs]
            node.mesh = hosts
        b.nodes.append(node)
        for value in node.outputs if node.once else ():
            if (_may_differ(node) or node in data_reads) and not value.is_handle:
                agreed[value] = _for_every_device(b, _to_all(b, value, leader), value)
                if node in data_reads:
                    _assert_equal(b, value, agreed[value])
            everywhere.add(agreed.get(value, value))
    graph.nodes, graph.results = b.nodes, [agreed.get(value, value) for value in graph.results]
    return graph


def _may_differ(node: Node) -> bool:
    """Plain variables are kept in step, and a random op that has seeds follows them."""
    is_seeded = node.attrs.get("seed") or node.attrs.get("seed2")
    return effect(node) == Effect.WORLD or (effect(node) == Effect.DRAW and not is_seeded)


def _assert_equal(b: Builder, own: Value, leaders: Value) -> None:
    """Fails in a process whose data is not the leader's. By fingerprints, NaN equals NaN."""
    start = len(b.nodes)
    first, second = (b.Fingerprint(b.Reshape(v, [1, -1]), b"farmhash64") for v in (own, leaders))
    b.Assert(b.All(b.Equal(first, second), [0, 1]), [b.const(_DATA_DIFFERS.encode(), tf.string)])
    for node in b.nodes[start:]:
        node.mesh, node.once = all_hosts(), True


def _reaches_all(mesh: Mesh) -> bool:
    return set(map(host_of, mesh.devices)) == set(cluster_hosts())


def _to_all(b: Builder, value: Value, mesh: Mesh | None = None) -> Value:
    """A replicated value of a mesh, by default its own, for every process."""
    mesh = mesh or (value.layout.mesh if value.layout else None)
    if mesh is None or _reaches_all(mesh):
        return value
    block = Block(value, Layout.replicated(mesh, value.rank), value.sizes)
    return copy_block(b, block, Layout.replicated(all_hosts(), value.rank))


def _for_every_device(b: Builder, value: Value, like: Value) -> Value:
    """Any local device may read what an op makes once."""
    node = b.add("Identity", [value], {"T": value.dtype}, [dataclasses.replace(like)])
    node.mesh, node.once = all_hosts(), True
    return node.output


def _span_loop(b: Builder, node: Node) -> None:
    """Gives every process the loop's condition, and a value to carry, without which none runs."""
    (cond, body), scalar = node.regions, Layout.replicated(all_hosts(), 0)
    b.mesh = scalar.mesh
    node.inputs.append(b.const(True))
    node.outputs.append(Value(tf.bool, (), layout=scalar, node=node, index=len(node.outputs)))
    for region in node.regions:
        region.params.append(Value(tf.bool, (), layout=scalar))
    body.results.append(body.params[-1])
    inner = Builder(cond.nodes, scalar.mesh)
    goes_on = cond.results[0]
    assert goes_on.layout is not None
    on_hosts = Layout.replicated(scalar.mesh, goes_on.rank)
    if goes_on.layout != on_hosts:
        goes_on = copy_block(inner, Block(goes_on, goes_on.layout, goes_on.sizes), on_hosts)
    cond.results[0] = inner.SelectV2(cond.params[-1], goes_on, goes_on)
    cond.results[0].layout = on_hosts
