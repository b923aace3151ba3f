"""Keeps the backward pass from running ahead of its reduce-scatters.

TensorFlow runs every op as soon as its operands are there. On a slow network the products would
therefore make whole gradients faster than the reduce-scatters free them. So the op that makes a
gradient waits for all reduce-scatters before it but the latest, which it may overlap with:

    g3 = MatMul(...); r3 = ReduceScatter(g3)
    g2 = MatMul(...); r2 = ReduceScatter(g2)
    g1 = MatMul(...), once r3 is done

The gathers of weights that follow wait for the same, or the other half of the backward pass would
go on alone and pile up activations instead.
"""

import collections
from collections.abc import Sequence, Set

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.grappler_like.schedule.buckets import SMALL_BYTES
from tf_dtensor_rewrite.layouts import Mesh


def limit_gradients(nodes: Sequence[Node], gradient_makers: Set[Node], gathers: Set[Node]) -> None:
    """Adds control edges to ops that are in their final order."""
    large = [
        node
        for node in nodes
        if node.op == abstract.REDUCE_SCATTER and node.inputs[0].nbytes > SMALL_BYTES
    ]
    bits = {node: 1 << index for index, node in enumerate(large)}
    # For each op, the set of large reduce-scatters that are done before it starts, as bits.
    done: dict[Node, int] = {}
    running: dict[Mesh | None, list[Node]] = collections.defaultdict(list)
    awaited: dict[Mesh | None, list[Node]] = collections.defaultdict(list)
    for node in nodes if len(large) > 2 else ():
        before = 0
        for need in node.needs:
            before |= done[need] | bits.get(need, 0)
        if node in gradient_makers:
            unfinished = [other for other in running[node.mesh] if not before & bits[other]]
            running[node.mesh] = unfinished[-1:]
            awaited[node.mesh] = unfinished[:-1] or awaited[node.mesh]
        if node in gradient_makers or node in gathers:
            waits = [other for other in awaited[node.mesh] if not before & bits[other]]
            node.controls += tuple(waits)
            before |= sum(bits[other] for other in waits)
        if node in bits:
            running[node.mesh].append(node)
        done[node] = before
