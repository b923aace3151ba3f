"""Hands the search's decisions to the planner, so that the program is the one that it found.

Users get layouts from the search, and pass them to `shard`, `Variable` or `TensorSpec`. Those
layouts carry the decisions for every op with them. When a function is partitioned for parameters
that have them, and it has the same ops, the planner follows the decisions. For any other function
they are ordinary layouts.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule
from tf_dtensor_rewrite.layouts import Axes, Layout


class Decision(NamedTuple):
    """How one op is divided.

    Attributes:
        axes: The axes of each sharded factor.
        passing: The axes over which a sum stays pending, from the operands to the results.
        results: The layouts into which the results go as soon as they are made.
    """

    axes: Mapping[str, Axes]
    passing: Axes
    results: tuple[Layout, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Decisions:
    """The decisions for one graph, in a form that fits any trace of the same function.

    Attributes:
        params: How many sharded parameters have each layout.
        ops: The type and the factors of each of `_decidable_ops`, in order.
        by_op: The decision for each of those, or None where the planner is to choose.
        results: The layout of each result.
    """

    params: collections.Counter[Layout]
    ops: tuple[Hashable, ...]
    by_op: tuple[Decision | None, ...]
    results: tuple[Layout | None, ...]

    @staticmethod
    def of(
        graph: Graph,
        params: Iterable[Layout | None],
        decided: Mapping[Node, Decision],
        results: Iterable[Layout | None],
    ) -> Decisions:
        ops = _decidable_ops(graph)
        by_op = tuple(map(decided.get, ops))
        return Decisions(_sharded(params), tuple(ops.values()), by_op, tuple(results))

    @staticmethod
    def made_for(graph: Graph) -> Decisions | None:
        """The decisions that the graph's parameters bring with them, if they were made for it."""
        layouts = [param.layout for param in graph.params]
        brought = dict.fromkeys(k.decisions for k in layouts if isinstance(k, SearchedLayout))
        for decisions in brought:
            if (
                decisions.params == _sharded(layouts)
                and len(decisions.results) == len(graph.results)
                and decisions.ops == tuple(_decidable_ops(graph).values())
            ):
                return decisions
        return None

    def by_node(self, graph: Graph) -> dict[Node, Decision]:
        return {node: each for node, each in zip(_decidable_ops(graph), self.by_op) if each}


class SearchedLayout(Layout):
    """A layout with the decisions that go with it. It is equal to the plain layout."""

    __slots__ = ("decisions",)

    def __init__(self, layout: Layout, decisions: Decisions) -> None:
        self._set(layout.mesh, layout.dims, layout.pending)
        self.decisions = decisions


def _sharded(layouts: Iterable[Layout | None]) -> collections.Counter[Layout]:
    return collections.Counter(layout for layout in layouts if layout and layout.axes)


def _decidable_ops(graph: Graph) -> dict[Node, Hashable]:
    """The loops and branches, and the ops that could be divided, each with its type and factors.

    Sizes are left out, so that a last, shorter batch gets the same plan.
    """
    ops: dict[Node, Hashable] = {}
    for node in graph.walk():
        if node.regions:
            ops[node] = (node.op.removeprefix("Stateless"), len(node.outputs))
        elif (found := applicable_rule(node)) and found[1].sizes:
            ops[node] = (node.op, node.mesh, found[1].operands, found[1].results)
    return ops
