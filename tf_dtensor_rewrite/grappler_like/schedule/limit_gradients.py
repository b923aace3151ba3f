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
    if len(large) <= 2:
        return
    # A set of reduce-scatters is an integer with one bit for each, since every op needs one.
    bits = {node: 1 << index for index, node in enumerate(large)}
    done_before: dict[Node, int] = {}
    # For each mesh, those that may still be running, and those that later ops must wait for.
    running: dict[Mesh | None, list[Node]] = collections.defaultdict(list)
    overdue: dict[Mesh | None, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        done = 0
        for need in node.needs:
            done |= done_before[need] | bits.get(need, 0)
        if node in gradient_makers:
            # One whose result this op needs anyway, as of an activation, is not running any more.
            unfinished = [other for other in running[node.mesh] if not done & bits[other]]
            running[node.mesh] = unfinished[-1:]
            if len(unfinished) > 1:
                overdue[node.mesh] = unfinished[:-1]
        if node in gradient_makers or node in gathers:
            waits = [other for other in overdue[node.mesh] if not done & bits[other]]
            node.controls += tuple(waits)
            done |= sum(bits[other] for other in waits)
        if node in bits:
            running[node.mesh].append(node)
        done_before[node] = done
