"""Marks each unsorted top k from which a sample is drawn, so that its rule keeps the order.

    p, tokens = TopKV2(probabilities, 5, sorted=False)
    token = Gather(tokens, Multinomial(Log(p)))

TensorFlow promises no order there, and devices that exchange candidates end up with another one.
The draw picks a place, however, so the same seed would then give another token.
"""

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.ops import KEEPS_ORDER


def keep_sampled_order(graph: Graph) -> Graph:
    sampled: set[Node | None] = set()  # The ops whose results lead to a draw.
    for node in reversed(graph.nodes):
        for region in node.regions:
            keep_sampled_order(region)
        if node in sampled or _draws(node):
            sampled.update(value.node for value in node.inputs)
        if node in sampled and node.op == "TopKV2" and not node.attrs["sorted"]:
            node.attrs = node.attrs | {KEEPS_ORDER: True}
    return graph


def _draws(node: Node) -> bool:
    inner = (each for region in node.regions for each in region.nodes)
    return node.op.endswith("Multinomial") or any(map(_draws, inner))
