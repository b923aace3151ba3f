"""Reads and writes each sharded variable once, so that the arithmetic in between can be fused.

    AssignAdd(m, d); y = Read(m)      ->      y = AddV2(Read(m), d); Assign(m, y)

Any other op on the variable, and any op that could look at it from Python, sees it up to date.
A plain variable keeps its writes, but reads of it with no write in between become one.
"""

from collections.abc import Set

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import Effect, effect

_UPDATES = {"AssignVariableOp": "", "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}


def forward_variables(graph: Graph) -> Graph:
    return _forward(graph, {value for value in graph.params if value.is_resource and value.layout})


def _forward(graph: Graph, sharded: Set[Value]) -> Graph:
    current: dict[Value, Value] = {}
    unseen: dict[Value, Node] = {}  # The last write to each variable, if nothing has looked since.
    overwritten: set[Node] = set()
    plain_reads: dict[Value, Value] = {}  # Plain handles may alias, so any write ends them all.

    def read(b: Builder, handle: Value) -> Value:
        if handle not in current:
            current[handle] = b.ReadVariableOp(handle, dtype=handle.content)
        return current[handle]

    def visit(b: Builder, node: Node) -> list[Value] | None:
        handles = [value for value in node.inputs if value in sharded]
        if handles and node.op == "ReadVariableOp":
            return [read(b, handles[0])]
        if node.op == "ReadVariableOp":
            first = plain_reads.setdefault(node.inputs[0], node.output)
            return None if first is node.output else [first]
        if handles and node.op in _UPDATES and node.inputs[1].shape == handles[0].shape:
            handle, value = node.inputs
            if _UPDATES[node.op]:
                value = b.op(_UPDATES[node.op], read(b, handle), value)
            b.AssignVariableOp(handle, value)
            if handle in unseen:
                overwritten.add(unseen[handle])
            current[handle], unseen[handle] = value, b.nodes[-1]
            return []
        for region in node.regions:
            _forward(region, {p for p, v in zip(region.params, node.region_inputs) if v in sharded})
        strength = effect(node)
        uses_plain = any(value.is_resource and value not in sharded for value in node.inputs)
        if strength == Effect.WORLD or (strength > Effect.READ and uses_plain):
            plain_reads.clear()
        for handle in list(current) if strength == Effect.WORLD else handles:
            unseen.pop(handle, None)
            if strength > Effect.READ:
                current.pop(handle, None)
        return None

    rewrite_nodes(graph, visit, regions=False)
    graph.nodes = [node for node in graph.nodes if node not in overwritten]
    return graph
