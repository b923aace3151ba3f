"""Tells how an op would change the memory in use, if it were scheduled next."""

import collections
from collections.abc import Set

from tf_dtensor_rewrite.cost.memory import ALIASING_OPS
from tf_dtensor_rewrite.graph import Graph, Node, Value

NEVER_FREED = ("Const", "ReadVariableOp")
"""Like those of parameters, their buffers outlive the call."""


class LiveBuffers:
    """Keeps the ops that have yet to read each buffer. A buffer goes by its first value."""

    def __init__(self, graph: Graph) -> None:
        self._buffer_of: dict[Value, Value] = {}
        self._readers: dict[Value, set[Node]] = collections.defaultdict(set)
        for node in graph.nodes:
            for buffer in self._read_by(node):
                self._readers[buffer].add(node)
            if node.op in ALIASING_OPS and node.inputs[0] in self._buffer_of:
                self._buffer_of[node.output] = self._buffer_of[node.inputs[0]]
            elif node.op not in ALIASING_OPS and node.op not in NEVER_FREED:
                self._buffer_of.update((value, value) for value in node.outputs)
        self._returned = {self._buffer_of.get(value) for value in graph.results}

    def release(self, node: Node) -> list[Node]:
        """Notes that an op has run. Returns those that are now the last reader of a buffer."""
        last: list[Node] = []
        for buffer in self._read_by(node):
            self._readers[buffer].discard(node)
            if len(self._readers[buffer]) == 1:
                last += self._readers[buffer]
        return last

    def growth(self, node: Node, placed: Set[Node]) -> float:
        """The bytes that an op and its unplaced operands make, less those that it frees."""
        if any(value.is_handle or not value.is_static for value in node.outputs):
            return float("inf")
        if node.op in ALIASING_OPS:
            return 0
        unmade = [v for v in node.inputs if v.node and v.const is None and v.node not in placed]
        freed = [
            buffer
            for buffer in self._read_by(node)
            if len(self._readers[buffer]) == 1 and buffer not in self._returned
        ]
        return sum(v.nbytes for v in (*node.outputs, *unmade)) - sum(v.nbytes for v in freed)

    def _read_by(self, node: Node) -> list[Value]:
        buffers = (self._buffer_of.get(value) for value in node.inputs)
        return [buffer for buffer in dict.fromkeys(buffers) if buffer]
