"""Computes each scalar once, however often the program asks for it.

    p = Pow(beta, step); q = Pow(beta, step)      ->      p = Pow(beta, step), and q is p

Keras's Adam works out the same rate for every variable, in ten ops, which on a CPU take as long as
the compiled update of a small variable. `fold_constants` cannot drop those repeats, since each
starts from its own read of the step until `forward_variables` has merged the reads.

Where sizes vary, each op that masks padding works out the block's length and positions anew. Those
are shared too: vectors that come from a `Range` and scalars alone. Other values are left, since
holding one may cost more memory than making it again is worth.
"""

from collections.abc import Hashable

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import BLOCK_INDEX
from tf_dtensor_rewrite.targets.cpu.fusion_policy import ELEMENTWISE
from tf_dtensor_rewrite.targets.cpu.placement import is_on_cpu

_SHARED_OPS = ELEMENTWISE | {BLOCK_INDEX, "FloorDiv", "Range", "Reshape"}


def share_scalars(graph: Graph) -> Graph:
    made: dict[Hashable, Node] = {}
    positions: set[Value] = set()

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op not in _SHARED_OPS or not is_on_cpu(node):
            return None
        if _makes_positions(node, positions):
            positions.add(node.output)
        elif node.output.shape != ():
            return None
        place = node.mesh, node.device, node.once, node.controls, node.output.layout
        work = node.op, *node.attrs.items(), *map(_operand, node.inputs)
        first = made.setdefault((place, work), node)
        return None if first is node else first.outputs

    for node in graph.nodes:
        for region in node.regions:
            share_scalars(region)
    return rewrite_nodes(graph, visit, regions=False)


def _makes_positions(node: Node, positions: set[Value]) -> bool:
    """Whether it is a range of varying length, or works on one such vector and scalars."""
    if node.op == "Range":
        return not node.output.is_static
    if not node.inputs or node.inputs[0] not in positions:
        return False
    return node.op == "Reshape" or all(value.shape == () for value in node.inputs[1:])


def _operand(value: Value) -> Hashable:
    """Constants count as one operand if they have the same bits."""
    if value.const is None or not value.dtype.is_numeric:
        return value
    return value.dtype, value.const.shape, value.const.tobytes()
