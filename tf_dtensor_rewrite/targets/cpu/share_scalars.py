"""Computes each scalar once, however often the program asks for it.

    p = Pow(beta, step); q = Pow(beta, step)      ->      p = Pow(beta, step), and q is p

Keras's Adam works out the same rate for every variable, in ten ops, which on a CPU take as long as
the compiled update of a small variable. `fold_constants` cannot drop those repeats, since each
starts from its own read of the step until `forward_variables` has merged the reads. Larger values
are left: holding one may cost more memory than making it again is worth.
"""

from collections.abc import Hashable

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.targets.cpu.fusion_policy import ELEMENTWISE
from tf_dtensor_rewrite.targets.cpu.placement import is_on_cpu


def share_scalars(graph: Graph) -> Graph:
    made: dict[Hashable, Node] = {}

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op not in ELEMENTWISE or node.output.shape != () or not is_on_cpu(node):
            return None
        place = node.mesh, node.device, node.once, node.controls, node.output.layout
        work = node.op, *node.attrs.items(), *map(_operand, node.inputs)
        first = made.setdefault((place, work), node)
        return None if first is node else first.outputs

    for node in graph.nodes:
        for region in node.regions:
            share_scalars(region)
    return rewrite_nodes(graph, visit, regions=False)


def _operand(value: Value) -> Hashable:
    """Constants count as one operand if they have the same bits."""
    if value.const is None or not value.dtype.is_numeric:
        return value
    return value.dtype, value.const.tobytes()
