"""Which ops of a per-device program are ready to be scheduled, and which are in a hurry."""

import collections

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.graph.ops import EXCHANGE, Effect, effect
from tf_dtensor_rewrite.grappler_like.expand.spmd_program import SpmdProgram
from tf_dtensor_rewrite.grappler_like.schedule.weights import Weights


class Dependencies:
    """Follows the edges of a program while its ops are placed one by one.

    An op that follows from constants alone never keeps another from being ready. It is placed on
    the spot when it is needed.

    Attributes:
        needs: For each op, those that make its operands, and those that its effects wait for.
        places: The index of each op in the program as it was written.
        urgent: The reductions, and the ops that only prepare the operand of a reduction or of the
            gather of a weight.
        gradient_makers: The ops that make what a reduce-scatter then frees.
    """

    def __init__(self, program: SpmdProgram, weights: Weights, prefetches: bool) -> None:
        nodes = program.graph.nodes
        self.places = {node: place for place, node in enumerate(nodes)}
        self.placed: set[Node] = set()
        self.needs: dict[Node, list[Node]] = {}
        self._constants: set[Node] = set()
        self._successors: dict[Node, list[Node]] = collections.defaultdict(list)
        self._missing: dict[Node, int] = {}
        for node in nodes:
            needs = [*node.needs, *program.effects.get(node, ())]
            self.needs[node] = list(dict.fromkeys(needs))
            awaited = [need for need in self.needs[node] if need not in self._constants]
            if not awaited and _is_plain(node) and all(value.node for value in node.inputs):
                self._constants.add(node)
            self._missing[node] = len(awaited)
            for need in awaited:
                self._successors[need].append(node)
        self.urgent: set[Node] = set()
        self.gradient_makers: set[Node] = set()
        for node, collective in program.collectives.items():
            if collective.reduction:
                self._hurry_reduction(node)
        for node in nodes if prefetches else ():
            if node.op in (abstract.ALL_GATHER, EXCHANGE) and node.output in weights.values:
                self._hurry_operand_of_gather(node)

    def is_ready(self, node: Node) -> bool:
        return not self._missing[node] and node not in self.placed

    def mark_placed(self, node: Node) -> list[Node]:
        """Returns the ops that have become ready."""
        self.placed.add(node)
        successors = self._successors.get(node, [])
        for successor in successors:
            self._missing[successor] -= 1
        return [successor for successor in successors if not self._missing[successor]]

    def unplaced_needs(self, node: Node) -> list[Node]:
        """What an op still waits for, apart from constants."""
        needs = self.needs[node] if self._missing[node] else []
        return [need for need in needs if need not in self.placed and need not in self._constants]

    def unplaced_constants(self, node: Node) -> list[Node]:
        """The ops on constants that a ready op still needs, in order."""
        found: set[Node] = set()
        stack = [node]
        while stack:
            new = [n for n in self.needs[stack.pop()] if n not in self.placed and n not in found]
            found.update(new)
            stack += new
        return sorted(found, key=self.places.__getitem__)

    def _hurry_reduction(self, reduction: Node) -> None:
        """Follows the operand back through ops with one operand and one user, such as a cast."""
        node = reduction
        while True:
            self.urgent.add(node)
            sources = [need for need in self.needs[node] if need not in self._constants]
            if len(sources) != 1:
                return
            (node,) = sources
            operands = {value for value in node.inputs if value.node not in self._constants}
            if len(operands) > 1 or len(self._successors[node]) > 1 or not _is_plain(node):
                if reduction.op == abstract.REDUCE_SCATTER:
                    self.gradient_makers.add(node)
                return

    def _hurry_operand_of_gather(self, gather: Node) -> None:
        """Reads and casts of a weight's block go first, so that its gather is ready at any time."""
        stack = [gather]
        while stack:
            for value in stack.pop().inputs:
                node = value.node
                if node and node not in self.urgent and node.op not in abstract.KINDS:
                    self.urgent.add(node)
                    stack.append(node)


def _is_plain(node: Node) -> bool:
    """Whether an op only computes, on its own device."""
    is_special = node.regions or node.once or node.op in abstract.KINDS
    return not is_special and effect(node) == Effect.NONE
