"""Keeps ops that may fail from running while the blocks of a variable are being written.

    g0 = Gather(t, i0); g1 = Gather(t, i1); Assign(w0, g0); Assign(w1, g1)
    ->  each Assign waits for both Gathers

A failure stops every device wherever it happens to be. Without these edges, a bad index in `i1`
could leave `w0` updated and `w1` not. The node list is therefore cut into groups, each holding
either ops that may fail or writes, and every group waits for the whole group before it. A usual
training step has two groups: its lookups and its loss, and then the optimizer's updates.

Control edges end at the border of a process. In a cluster, `order_failures_across_processes` also
puts an all-reduce of one number between the groups, which a process that has failed never joins.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence, Set

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Origin, Value
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.lookup_ops import POOL_ROWS, UPDATE_ROWS
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.trips import RARE
from tf_dtensor_rewrite.layouts.devices import cluster_hosts

# Most ops that refuse a value do so for an index, a size or a text. These take any integer.
_TAKE_ANY_INTEGER = frozenset(
    """Abs Add AddN AddV2 AssignAddVariableOp AssignSubVariableOp AssignVariableOp Bitcast
    BitwiseAnd BitwiseOr BitwiseXor BroadcastTo Cast ConcatV2 Equal ExpandDims Fill Greater
    GreaterEqual Identity LeftShift Less LessEqual Max Maximum Min Minimum Mul Neg NotEqual OneHot
    Pack Reshape RightShift Select SelectV2 Split Square Squeeze Sub Sum Tile Transpose Unpack
    ZerosLike""".split()
)
_DIVISIONS = frozenset({"Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod"})
_SLICES = frozenset({"Slice", "StridedSlice"})
_RANDOM = ("StatelessRandomGetKey", "StatelessRandomNormal", "StatelessTruncatedNormal")
_UNIFORM = frozenset({"StatelessRandomUniform", "StatelessRandomUniformV2"})

# Parts of the names of ops that refuse some floating-point values, such as a singular matrix.
_REFUSE_SOME_FLOATS = (
    *("Check", "Cholesky", "Crop", "Eig", "Histogram", "Inverse", "Lu"),
    *("MatrixSquareRoot", "NonMax", "Quant", "Range", "Solve", "Svd", "BoundingBox"),
)


def order_failures(graph: Graph) -> Graph:
    """Orders one flat list of nodes. A loop or a branch counts as all that is in it."""
    split_writes = _writes_on_several_devices(graph)
    if not split_writes:
        return graph
    # `order_effects` already keeps every write apart from the ops that reach outside the graph.
    inside = [node for node in graph.nodes if node.regions or effect(node) != Effect.WORLD]
    groups = _groups(inside, split_writes)
    gates: dict[Node, list[Node]] = {}  # The nodes that go before the first node of each group.
    for before, group in itertools.pairwise(groups):
        gate = gates[group[0]] = _wait_for_all(before, group[0])
        for node in group:
            node.controls += (gate[-1],)
    graph.nodes = [each for node in graph.nodes for each in (*gates.get(node, ()), node)]
    # Whatever follows this graph, such as a loop's next iteration, may write too.
    graph.targets = list(dict.fromkeys([*graph.targets, *groups[-1]]))
    return graph


def order_failures_across_processes(program: Graph, in_loop: bool = False) -> Graph:
    """Adds the all-reduces to a per-device program, and to its regions. In place."""
    for node in program.nodes:
        for region in node.regions:
            order_failures_across_processes(region, node.op in LOOPS)
    # Replicas need none of this: after a failure, they all take the value of the first.
    split_writes = {
        node: handle.layout.mesh
        for node in program.walk()
        if not node.regions and effect(node) == Effect.WRITE
        for handle in node.inputs
        if handle.is_resource and handle.layout and handle.layout.axes
    }
    gates: dict[Node, list[Node]] = {}
    groups = _groups(program.nodes, split_writes.keys())
    if in_loop and len(groups) > 1:  # The first group follows the last of the iteration before.
        groups.insert(0, [])
    for before, group in itertools.pairwise(groups):
        writes = [node for node in Graph(nodes=before + group).walk() if node in split_writes]
        b, barriers = Builder().at(group[0]), []
        for mesh in dict.fromkeys(split_writes[node] for node in writes):
            b.mesh = mesh
            arrived = b.add("Identity", [b.const(0.0)], {"T": tf.float32}, [Value(tf.float32, ())])
            arrived.controls = tuple(before)
            abstract.all_reduce(b, arrived.output, tuple(mesh.axes))
            barriers.append(b.nodes[-1])
        gates[group[0]] = b.nodes
        for node in group:
            node.controls += tuple(barriers)
    program.nodes = [each for node in program.nodes for each in (*gates.get(node, ()), node)]
    return program


def _groups(nodes: Sequence[Node], split_writes: Set[Node]) -> list[list[Node]]:
    kinds = {node: kind for node in nodes if (kind := _kind(node, split_writes))}
    return [list(group) for _, group in itertools.groupby(kinds, kinds.__getitem__)]


def _writes_on_several_devices(graph: Graph) -> set[Node]:
    """The writes that each do one device's part of an op of the user's."""
    copies: dict[Origin, list[Node]] = collections.defaultdict(list)
    for node in graph.walk():
        if not node.regions and effect(node) == Effect.WRITE:
            copies[node.origin].append(node)
    local_parts = 1 if cluster_hosts() else 2  # The other parts may be in other processes.
    split = [
        nodes for nodes in copies.values() if len({n.device for n in nodes} - {""}) >= local_parts
    ]
    return {node for nodes in split for node in nodes}


def _kind(node: Node, split_writes: Set[Node]) -> Hashable:
    """Neighbours of one kind form a group. A node that needs no order has none."""
    parts = [part for part in Graph(nodes=[node]).walk() if not part.regions]
    writes, fails = not split_writes.isdisjoint(parts), any(map(may_fail, parts))
    if writes and RARE in node.attrs:  # The rest of a sparse update, whose ids have been checked.
        return "writes"
    if writes and fails:  # Such as a scatter. It runs only beside its copies on other devices.
        return node if node.regions else node.origin
    return "writes" if writes else "may fail" if fails else None


def _wait_for_all(nodes: Sequence[Node], user: Node) -> list[Node]:
    """NoOps, of which the last waits for all the nodes. Only one edge leaves each device."""
    by_device = collections.defaultdict(list)
    for node in nodes:
        by_device[node.device].append(node)
    b = Builder().at(user)
    for device, own in by_device.items():
        b.on(device).add("NoOp", [], {}, []).controls = tuple(own)
    waits = tuple(b.nodes)
    b.at(user).add("NoOp", [], {}, []).controls = waits
    return b.nodes


def may_fail(node: Node) -> bool:
    """Whether an op could refuse the values that it is given. In doubt, it could."""
    if effect(node) == Effect.MEET or node.op in abstract.KINDS:
        return False  # Communication fails only after another op has.
    if effect(node) == Effect.WORLD:
        return True
    if node.op in (POOL_ROWS, UPDATE_ROWS):
        return False  # They skip what `CHECK_IDS` has not refused.
    if any(part in node.op for part in _REFUSE_SOME_FLOATS):
        return True
    if not all(value.is_static or value.is_handle for value in (*node.inputs, *node.outputs)):
        return node.op != "ReadVariableOp"  # The shapes may turn out not to fit.
    if node.op in _TAKE_ANY_INTEGER or node.op in _UNIFORM or node.op.startswith(_RANDOM):
        return False
    if node.op in _SLICES:
        return any(value.const is None for value in node.inputs[1:])
    if node.op in _DIVISIONS and (divisor := node.inputs[1].const) is not None:
        return node.output.dtype.is_integer and not divisor.all()
    if any(part in node.op for part in ("Gather", "Scatter", "Segment", "Sparse")):
        return True  # Constant indices may be bad too.
    return any(map(_is_unknown_index_or_text, node.inputs))


def _is_unknown_index_or_text(value: Value) -> bool:
    dtype = value.dtype
    is_plain = dtype.is_floating or dtype.is_complex or dtype.is_bool or value.is_resource
    return value.const is None and not is_plain
