"""The versions of one graph's values, while its plan is being made.

A value stays in the layout in which it was made, pending sums included, until a user needs it in
another. That reshard is then made once, from the version that is nearest, and later users share it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Node, Origin, Value
from tf_dtensor_rewrite.grappler_like.plan.decisions import Decision
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import fitted, merged, returnable
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import Reshard, ShardingPlan, Step, Version
from tf_dtensor_rewrite.layouts import Layout

PARTIAL_SUM = "its result is a partial sum"
"""The reason that is given for every reshard that takes a sum."""


@dataclasses.dataclass(frozen=True)
class Planner:
    """What the scopes of a graph and of its regions have in common.

    Attributes:
        plan_node: Adds the steps for one node, and returns the versions of its outputs.
        decisions: Those that a search has already made.
    """

    plan_node: Callable[[Scope, Node], Sequence[Version]]
    cost: CostModel
    decisions: Mapping[Node, Decision]


class Scope:
    """Makes the plan of one graph.

    Attributes:
        uses: How many operands and results each value fills.
        made: The layout in which each value was made.
        origin: That of the node being planned.
        fixed_results: The results that must end in a given layout, as those of a region do.
        may_stay_sharded: What `lookahead.py` has found so far, by axis.
    """

    def __init__(self, graph: Graph, planner: Planner) -> None:
        self.graph, self.planner = graph, planner
        self.steps: list[Step] = []
        self.uses = graph.uses()
        self.made: dict[Value, Layout | None] = {}
        self.origin = Origin()
        self.fixed_results: set[Value] = set()
        self.may_stay_sharded: dict[str, set[Value]] = {}
        # For each value, its versions by layout. The first entry is always the current one.
        self._versions: dict[Value, dict[Layout | None, Version]] = {}

    @functools.cached_property
    def users(self) -> dict[Value, list[Node]]:
        return self.graph.users()

    def plan(self, given: Sequence[Layout | None], wanted: Sequence[Layout | None]) -> ShardingPlan:
        """The plan from the parameters' layouts to the results'. A result given None stays put."""
        results = self.graph.results
        self.fixed_results = {value for value, layout in zip(results, wanted) if layout}
        plan = self.plan_nodes(given)
        plan.results = [self._result(value, layout) for value, layout in zip(results, wanted)]
        return plan

    def plan_nodes(self, given: Sequence[Layout | None]) -> ShardingPlan:
        """The plan that leaves the results as they are made, with their sums still pending."""
        params = list(map(Version, self.graph.params, given))
        self._define(self.graph.params, params, given)
        for node in self.graph.nodes:
            self.origin = node.origin
            versions = self.planner.plan_node(self, node)
            self._define(node.outputs, versions, [version.layout for version in versions])
            if decision := self.planner.decisions.get(node):
                for value, layout in zip(node.outputs, decision.results):
                    self.read(value, layout, "the search keeps its result in this layout")
        results = [self.current(value) for value in self.graph.results]
        return ShardingPlan(self.graph, params, self.steps, results)

    def _define(
        self, values: Sequence[Value], versions: Sequence[Version], layouts: Sequence[Layout | None]
    ) -> None:
        for value, version, layout in zip(values, versions, layouts, strict=True):
            self.made[value], self._versions[value] = layout, {layout: version}

    def _result(self, value: Value, layout: Layout | None) -> Version:
        layout = layout or self.settled(value)
        if layout and value not in self.fixed_results:
            layout = returnable(layout, value)
        version = self.read(value, layout, "a result must have this layout")
        if value.is_handle and version.layout != layout:  # Nothing moves: only its label changes.
            self.steps.append(Reshard([version], [Version(value, layout)], self.origin, ""))
            return self.steps[-1].results[0]
        return version

    def current(self, value: Value) -> Version:
        """The version that users start from: the one that was made, or that took its sum."""
        return next(iter(self._versions[value].values()))

    def layout(self, value: Value) -> Layout | None:
        """The layout of the current version."""
        return next(iter(self._versions[value]))

    def settled(self, value: Value) -> Layout | None:
        """The layout in which a value is cheapest to have with no sum pending."""
        layout = self.layout(value)
        if layout is None or not layout.pending:
            return layout
        return merged(layout.with_pending(()), value.layout)

    def read(self, value: Value, layout: Layout | None, why: str) -> Version:
        """The version of a value in a layout, after a reshard if there is none yet.

        Args:
            why: What the report says of any collective that this takes.
        """
        versions = self._versions[value]
        if layout in versions:
            return versions[layout]
        if layout is None or value.is_handle:
            return self.current(value)
        layout = fitted(layout, value)  # Its user may know less of its shape.
        if layout not in versions:
            versions[layout] = self.reshard(value, layout, why)
        return versions[layout]

    def reshard(self, value: Value, layout: Layout, why: str) -> Version:
        """Adds the step that makes a new version of a value."""
        result, origin = Version(value, layout), self.origin
        if value.const is not None:
            self.steps.append(Reshard([], [result], origin, why))
            return result
        versions, whole = self._versions[value], layout.whole()

        def seconds(held: Layout | None) -> float:
            cost = self.planner.cost
            return cost.reshard_seconds(held or whole, layout, value.typical_sizes, value.dtype)

        nearest = min(versions, key=seconds) if len(versions) > 1 else next(iter(versions))
        operand = versions[nearest]
        if nearest and nearest.mesh != layout.mesh and not value.is_static:
            raise UnsupportedError(
                f"{origin} copies a value of unknown shape {value.shape} to another mesh. Give it "
                "a static shape with tf.ensure_shape."
            )
        if nearest and set(nearest.pending) - set(layout.pending):
            versions.clear()  # The result becomes the current version, so no sum is taken twice.
            origin, why = value.node.origin if value.node else origin, PARTIAL_SUM
        self.steps.append(Reshard([operand], [result], origin, why))
        return result
