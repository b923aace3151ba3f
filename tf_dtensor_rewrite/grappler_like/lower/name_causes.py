"""Notes why each collective and each repeated op is there, so that its name in a profile says so.

    AllReduce(dense/MatMul, data)      ->      dense/MatMul/all_reduce_over_data

Lowering hands an op's origin to all that it builds in its place, and `graph/names.py` spells it.
"""

import dataclasses
import re

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.ops import RECOMPUTED


def name_causes(graph: Graph) -> Graph:
    for node in graph.walk():
        steps = ["recomputed"] if RECOMPUTED in node.attrs else []
        if node.op in abstract.KINDS:
            steps.append(_describe(node))
        if steps:
            step = "/".join(filter(None, [node.origin.step, *steps]))
            node.origin = dataclasses.replace(node.origin, step=step)
    return graph


def _describe(collective: Node) -> str:
    kind, axes = abstract.KINDS[collective.op], abstract.axes_of(collective)
    text = f"{kind}_over_{'_'.join(axes)}" if axes else kind
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)  # An axis may have letters that an op cannot.
