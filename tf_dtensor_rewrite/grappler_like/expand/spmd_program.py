"""SpmdProgram: the one program that every device runs on its blocks."""

import dataclasses
import functools
from collections.abc import Mapping

from tf_dtensor_rewrite.collectives.abstract import Collective
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.effects import effect_edges


@dataclasses.dataclass(frozen=True)
class SpmdProgram:
    """A graph whose values are blocks, and whose collectives are still abstract.

    Its size does not depend on the number of devices. Any order of its ops that respects their
    operands and `effects` computes the same, and the scheduler picks one. Both mappings cover the
    graph's own nodes: each region is a program of its own.
    """

    graph: Graph

    @functools.cached_property
    def collectives(self) -> Mapping[Node, Collective]:
        """What each collective op does."""
        return {node: found for node in self.graph.nodes if (found := Collective.of(node))}

    @functools.cached_property
    def effects(self) -> Mapping[Node, tuple[Node, ...]]:
        """The ops that each op must wait for because of a variable or another effect."""
        return effect_edges(self.graph.nodes)


def verify_program(program: SpmdProgram) -> SpmdProgram:
    """Raises an AssertionError if the program is malformed, which is never the user's fault."""
    made = set(program.graph.params)
    for node in program.graph.nodes:
        collective = program.collectives.get(node)
        if not made.issuperset(node.inputs):
            problem = "an operand is not made before it"
        elif node.mesh is None or node.op in ANNOTATIONS:
            problem = "it has no mesh, or still asks for a layout"
        elif collective and not _fits(node, collective):
            problem = "its result does not have the shape that its groups give"
        else:
            for region in node.regions:
                verify_program(SpmdProgram(region))
            made.update(node.outputs)
            continue
        raise AssertionError(f"The per-device program is not sound at {node.origin}: {problem}.")
    if not made.issuperset(program.graph.results):
        raise AssertionError("The per-device program is not sound: a result is not made.")
    return program


def _fits(node: Node, collective: Collective) -> bool:
    assert node.mesh is not None
    expected = collective.result(node.inputs[0], node.mesh)
    return not node.inputs[0].is_static or expected.shape == node.output.shape
