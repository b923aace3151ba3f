"""The local forms of one graph's values, during its expansion.

A value stays in the layout in which it was made, pending sums included, until a user needs it in
another. Each reshard is then made once, and shared.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tf_dtensor_rewrite.collectives import abstract, planner
from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import fitted, merged
from tf_dtensor_rewrite.layouts import Layout


class Placed(NamedTuple):
    """A value of the per-device program and its layout, which is None outside every mesh."""

    local: Value
    layout: Layout | None


def local_value(value: Value, layout: Layout | None) -> Value:
    """A new value with the type of one block."""
    shape = value.shape and (layout.local_shape(value.shape) if layout else value.shape)
    return Value(value.dtype, shape, value.content, layout=layout, name=value.name)


class Scope:
    """Expands one graph.

    Attributes:
        visit: Expands one node.
        b: Builds the per-device program.
        uses: How many operands and results each value fills.
        made: The layout in which each value was made.
        versions: Each value's local forms by layout. The first is the one to plan with.
    """

    def __init__(
        self,
        graph: Graph,
        visit: Callable[[Scope, Node], Sequence[Placed]],
        b: Builder | None = None,
    ) -> None:
        self.graph, self.visit, self.b = graph, visit, b or Builder()
        self.uses = graph.uses()
        self.made: dict[Value, Layout | None] = {}
        self.versions: dict[Value, dict[Layout | None, Value]] = {}

    @functools.cached_property
    def users(self) -> dict[Value, list[Node]]:
        return self.graph.users()

    def inline(self, operands: Sequence[Placed]) -> list[Placed]:
        """Expands the nodes on these operands, and returns the results as they lie."""
        self._define(self.graph.params, operands)
        for node in self.graph.nodes:
            self.b.at(node)
            self._define(node.outputs, self.visit(self, node))
        return [self.placed(value) for value in self.graph.results]

    def function(self, given: Sequence[Layout | None], wanted: Sequence[Layout | None]) -> Graph:
        """Expands the graph between two sets of layouts. A result without one stays as it lies."""
        graph, params = self.graph, list(map(local_value, self.graph.params, given))
        self.inline(list(map(Placed, params, given)))
        results = [
            self.labelled(value, layout or self.settled(value), "a result must have this layout")
            for value, layout in zip(graph.results, wanted)
        ]
        return Graph(params, self.b.nodes, results, name=graph.name, library=graph.library)

    def _define(self, values: Sequence[Value], forms: Sequence[Placed]) -> None:
        for value, (local, layout) in zip(values, forms, strict=True):
            self.made[value], self.versions[value] = layout, {layout: local}
            if local.node:  # A parameter without a layout must stay an ordinary tensor.
                local.layout = local.layout or layout

    def layout(self, value: Value) -> Layout | None:
        return next(iter(self.versions[value]))

    def placed(self, value: Value) -> Placed:
        layout = self.layout(value)
        return Placed(self.versions[value][layout], layout)

    def settled(self, value: Value) -> Layout | None:
        """The layout in which a value is cheapest to have with nothing pending."""
        layout = self.layout(value)
        if layout is None or not layout.pending:
            return layout
        return merged(layout.with_pending(()), value.layout)

    def read(self, value: Value, layout: Layout | None, why: str) -> Value:
        """The local form of a value in a layout.

        Args:
            why: What the plan says of any collective that this takes.
        """
        versions = self.versions[value]
        if layout in versions:
            return versions[layout]
        if layout is None or value.is_handle:
            return self.placed(value).local
        layout = fitted(layout, value)  # Its user may know less of its shape.
        if layout not in versions:
            versions[layout] = self.reshard(value, layout, why)
        return versions[layout]

    def labelled(self, value: Value, layout: Layout | None, why: str) -> Value:
        """As `read`, but the local value tells its layout, as a graph's results must."""
        if layout and not value.is_handle:
            layout = fitted(layout, value)
        local = self.read(value, layout, why)
        # One local value may serve for several layouts, as a constant does.
        if local.layout != layout and (local.layout or local.node is None):
            self.b.mesh = layout.mesh if layout else self.b.mesh
            local = self.b.add("Identity", [local], {"T": local.dtype}, [local.like()]).output
        local.layout = layout
        return local

    def reshard(self, value: Value, layout: Layout, why: str) -> Value:
        """Makes a new version of a value, from the one that is nearest to it."""
        b, versions = self.b, self.versions[value]
        mesh, origin, start = b.mesh, b.origin, len(b.nodes)
        whole = Layout.replicated(layout.mesh, value.rank)
        sources = {held or whole: local for held, local in versions.items()}
        if value.const is not None:  # Cloned rather than sent.
            b.mesh = layout.mesh
            sources = {whole: b.const(value.const, value.dtype)}
        source = min(sources, key=lambda held: planner.cost(held, layout, value.sizes))
        if source.mesh != layout.mesh and not value.is_static:
            raise UnsupportedError(
                f"{origin} copies a value of unknown shape {value.shape} to another mesh. Give it "
                "a static shape with tf.ensure_shape."
            )
        if set(source.pending) - set(layout.pending):
            versions.clear()  # So that the sum is never taken twice.
            b.origin = value.node.origin if value.node else origin
            why = "its result is a partial sum"
        local = planner.reshard(b, Block(sources[source], source, value.sizes), layout).value
        abstract.explain(b.nodes[start:], why)
        b.mesh, b.origin = mesh, origin
        return local

    def clone(self, node: Node, inputs: Sequence[Value]) -> Node:
        """The node as it is, on whole operands."""
        outputs = [dataclasses.replace(value, layout=None) for value in node.outputs]
        return self.b.add(node.op, inputs, node.attrs, outputs)
