"""Keeps the gradients of replicated weights in parts until the optimizer needs them.

    g = AllReduce(p); ...; AssignSub(w, g)
    ->  part = ReduceScatter(p); ...; AssignSub(w, AllGather(part))

The two collectives move what the one did. The scheduler runs the first as soon as it can, and the
second waits for the update before its own. So a device holds only a few gradients whole. The
weights and the optimizer's state stay in the layouts that the user gave them.
"""

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.abstract import Collective
from tf_dtensor_rewrite.cost.flops import reaching_products
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.schedule.buckets import SMALL_BYTES


def shard_gradients(graph: Graph) -> Graph:
    """A gradient is a large sum over devices that goes only into updates of variables."""
    needed = reaching_products(graph)
    updates: list[Node] = []

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if effect(node) == Effect.WRITE:
            updates.append(node)
        summed = Collective.of(node) if node.op == abstract.ALL_REDUCE else None
        if not summed or summed.reduction != "Add" or node.output in needed:
            return None
        assert node.mesh is not None
        gradient, count = node.output, node.mesh.count(summed.axes)
        if not gradient.is_static or gradient.nbytes <= SMALL_BYTES or gradient.size % count:
            return None
        start = len(b.nodes)
        part = abstract.reduce_scatter(
            b, b.reshape(node.inputs[0], [gradient.size]), summed.axes, 0
        )
        flat = abstract.all_gather(b, part, summed.axes, 0)
        b.nodes[-1].controls = tuple(updates[-1:])
        abstract.explain(b.nodes[start:], "a gradient is kept in parts, to fit the memory limit")
        whole = b.reshape(flat, gradient.sizes)
        whole.layout = gradient.layout
        return [whole]

    return rewrite_nodes(graph, visit, regions=False)
