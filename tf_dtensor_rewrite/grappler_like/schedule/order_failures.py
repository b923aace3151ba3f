"""Keeps ops that may fail from running while the blocks of a variable are being written.

    g0 = Gather(t, i0); g1 = Gather(t, i1); Assign(w0, g0); Assign(w1, g1)
    ->  each Assign waits for both Gathers

A failure stops every device wherever it happens to be. Without these edges, a bad index in `i1`
could leave `w0` updated and `w1` not. The node list is therefore cut into groups, each holding
either ops that may fail or writes, and every group waits for the whole group before it. A usual
training step has two groups: its lookups and its loss, and then the optimizer's updates.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Origin, Value
from tf_dtensor_rewrite.graph.ops import Effect, effect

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
    kinds = {node: kind for node in graph.nodes if (kind := _kind(node, split_writes))}
    groups = [list(group) for _, group in itertools.groupby(kinds, kinds.__getitem__)]
    gates: dict[Node, list[Node]] = {}  # The nodes that go before the first node of each group.
    for before, group in itertools.pairwise(groups):
        gate = gates[group[0]] = _wait_for_all(before, group[0])
        for node in group:
            node.controls += (gate[-1],)
    graph.nodes = [each for node in graph.nodes for each in (*gates.get(node, ()), node)]
    # Whatever follows this graph, such as a loop's next iteration, may write too.
    graph.targets = list(dict.fromkeys([*graph.targets, *groups[-1]]))
    return graph


def _writes_on_several_devices(graph: Graph) -> set[Node]:
    """The writes that each do one device's part of an op of the user's."""
    copies: dict[Origin, list[Node]] = collections.defaultdict(list)
    for node in graph.walk():
        if not node.regions and effect(node) == Effect.WRITE:
            copies[node.origin].append(node)
    split = [nodes for nodes in copies.values() if len({node.device for node in nodes}) > 1]
    return {node for nodes in split for node in nodes}


def _kind(node: Node, split_writes: set[Node]) -> Hashable:
    """Neighbours of one kind form a group. A node that needs no order has none."""
    parts = [part for part in Graph(nodes=[node]).walk() if not part.regions]
    writes, fails = not split_writes.isdisjoint(parts), any(map(may_fail, parts))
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
    if effect(node) in (Effect.MEET, Effect.WORLD):
        return False  # The first fail only after another op has. The second have their edges.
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
