"""Gives collectives the order that their kernels count on.

    a = CollectiveReduceV2(x); b = CollectiveGatherV2(y)  on a GPU      ->      b waits for a

NCCL needs all devices to start their collectives in one order, so each GPU runs its own in the
order of the node list. A loop or a branch that has collectives takes its turn as one of them.

In a loop, TensorFlow matches collectives by the name of the loop's frame. That name differs between
processes, since each builds its own graph. So in a cluster a collective in a loop moves into a
function, which has no frame, and the iterations run one after the other.

A pipeline is the exception. Its tokens already keep each collective apart from its next run, and
its trips must overlap, so none of them waits for the effects of the one before.
"""

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import Builder, Graph, Node
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, is_gpu

TRIPS_OVERLAP = "_trips_overlap"
"""Marks a loop that orders its collectives by itself."""


def order_collectives(graph: Graph, in_loop: bool = False) -> Graph:
    latest: dict[str, Node] = {}
    for node in graph.nodes:
        if overlaps := TRIPS_OVERLAP in node.attrs:
            node.regions[1].targets = []
        collectives = [n for n in Graph(nodes=[node]).walk() if n.op.startswith("Collective")]
        if not collectives:
            continue
        gpus = list(dict.fromkeys(n.device for n in collectives if is_gpu(n.device)))
        waits = [latest[gpu] for gpu in gpus if gpu in latest]
        node.controls = tuple(dict.fromkeys([*node.controls, *waits]))
        latest.update(dict.fromkeys(gpus, node))
        if node.op in LOOPS and (gpus or cluster_hosts()) and not overlaps:
            node.attrs = node.attrs | {"parallel_iterations": 1}
        for region in node.regions:
            order_collectives(region, in_loop or node.op in LOOPS)
        if in_loop and cluster_hosts() and not node.regions:
            _move_into_function(node)
    return graph


def _move_into_function(node: Node) -> None:
    function = Graph(
        [v.like() for v in node.inputs], name="collective", attrs=dict(tf_private.NOT_INLINED)
    )
    b = Builder(function.nodes).at(node)
    function.targets = [b.add(node.op, function.params, node.attrs, [node.output.like()])]
    function.results = function.targets[0].outputs
    node.op, node.attrs, node.regions = "StatefulPartitionedCall", {}, (function,)
