"""Shows Python what every op gives, inside loops and branches too. `dr.check` compares such logs.

y = Tanh(x)      ->      y = Tanh(x); PyFunc[record](7, y)
"""

import numpy as np

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime.callbacks import Callback


class Taps:
    """A log of values. It is in program order, because calls to Python keep their order."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._log: list[tuple[Node, np.ndarray]] = []
        self._callback = Callback(self._record)

    def _record(self, index: np.ndarray, value: np.ndarray) -> None:
        self._log.append((self._nodes[index], np.array(value)))

    def drain(self) -> list[tuple[Node, np.ndarray]]:
        """Each value since the last call, with the op that made it."""
        log, self._log = self._log, []
        return log

    def insert(self, graph: Graph) -> Graph:
        """Taps a graph whose layouts have been propagated."""
        return rewrite_nodes(graph, self._tap)

    def _tap(self, b: Builder, node: Node) -> list[Value] | None:
        if node.op == "Const" or node.mesh is None:
            return None
        b.nodes.append(node)
        start = len(b.nodes)
        # Inside `per_device` the devices would report in any order. Its results are seen whole.
        values = [value for value in node.outputs if not value.is_handle and not value.variation]
        if effect(node) == Effect.WRITE and not node.regions:
            variables = [value for value in node.inputs if value.is_resource and value.content]
            values += [b.ReadVariableOp(value, dtype=value.content) for value in variables]
        for value in values:
            self._callback.call(b, [b.const(len(self._nodes)), value])
        for added in b.nodes[start:]:
            for value in added.outputs:
                value.layout = Layout.replicated(node.mesh, value.rank)
        self._nodes.append(node)
        return node.outputs


def without_layouts(graph: Graph) -> Graph:
    """The graph with no mesh, layout or annotation left in it."""

    def visit(b: Builder, node: Node) -> list[Value] | None:
        node.mesh = None
        for value in (*node.outputs, *(p for region in node.regions for p in region.params)):
            value.layout = None
        return node.inputs[:1] if node.op in ANNOTATIONS else None

    for value in graph.params:
        value.layout = None
    return rewrite_nodes(graph, visit)
