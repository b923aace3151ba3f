"""Turns a graph on whole tensors into the one program that every device runs on its blocks.

    y = MatMul(x: [-, model], w: [model, -]); z = Tanh(y)
    ->  p = MatMul(x, w); y = AllReduce(p, model); z = Tanh(y)

A value stays in the layout in which it was made, pending sums included, until a user needs it in
another. Each reshard is then made once, and shared.
"""

import collections
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract, planner
from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.inference import merge_shapes
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.tf_private import ANONYMOUS
from tf_dtensor_rewrite.grappler_like.assign_meshes import ANNOTATIONS, LIKES, assign_meshes
from tf_dtensor_rewrite.grappler_like.propagate_layouts import merged, propagate_layouts
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh
from tf_dtensor_rewrite.rules import RULES, Rule, Site, rule_for
from tf_dtensor_rewrite.rules.assignment import Assignment, Port, choose
from tf_dtensor_rewrite.rules.notation import Factors
from tf_dtensor_rewrite.rules.rule import build
from tf_dtensor_rewrite.rules.site import run_on_blocks

FALLBACK = "_fallback"
"""Marks an op that ran on whole tensors for want of a rule, with the bytes gathered for it."""


def expand(graph: Graph) -> Graph:
    """The per-device program. Its parameters and results keep their layouts, with local shapes."""
    return _expand(graph, [value.layout for value in graph.params], [None] * len(graph.results))


def _expand(graph: Graph, given: Sequence[Layout | None], wanted: Sequence[Layout | None]) -> Graph:
    local = Graph(list(map(_local, graph.params, given)), name=graph.name, library=graph.library)
    expander = _Expander(graph, Builder(local.nodes), local.params)
    for value, layout in zip(graph.results, wanted):
        layout = layout or expander.settled(value)
        result = expander.read(value, layout, "a result must have this layout")
        local.results.append(expander.labelled(result, layout))
    return local


def _local(value: Value, layout: Layout | None) -> Value:
    shape = value.shape and (layout.local_shape(value.shape) if layout else value.shape)
    return Value(value.dtype, shape, value.content, layout=layout, name=value.name)


class _Expander:
    """Expands the nodes of one graph.

    Attributes:
        versions: Each value's local forms by layout, the one that it was made in first. A value
            that lies outside every mesh has one, under None.
    """

    def __init__(
        self,
        graph: Graph,
        b: Builder,
        operands: Sequence[Value],
        given: Sequence[Layout | None] = (),
    ) -> None:
        self.b = b
        self.versions: dict[Value, dict[Layout | None, Value]] = {
            param: {layout: local}
            for param, local, layout in zip(
                graph.params, operands, given or [v.layout for v in operands]
            )
        }
        self.uses = collections.Counter(v for node in graph.nodes for v in node.inputs)
        self.uses.update(graph.results)
        for node in graph.nodes:
            b.at(node)
            for value, (local, layout) in zip(node.outputs, self.visit(node), strict=True):
                self.versions[value] = {layout: local}
                local.layout = local.layout or layout

    def layout(self, value: Value) -> Layout | None:
        return next(iter(self.versions[value]))

    def settled(self, value: Value) -> Layout | None:
        """The layout in which a value is cheapest to have with nothing pending."""
        layout = self.layout(value)
        return (
            merged(layout.with_pending(()), value.layout) if layout and layout.pending else layout
        )

    def labelled(self, local: Value, layout: Layout | None) -> Value:
        """A local value that tells its layout. One may serve for several, as a constant does."""
        if local.layout not in (None, layout) or (local.node is None and local.layout != layout):
            self.b.mesh = layout.mesh if layout else self.b.mesh
            local = self.b.add("Identity", [local], {"T": local.dtype}, [local.like()]).output
        local.layout = layout
        return local

    def read(self, value: Value, layout: Layout | None, why: str) -> Value:
        """The local form of a value in a layout, made from the version that is nearest to it."""
        b, versions = self.b, self.versions[value]
        if layout in versions or layout is None:
            return versions[layout]
        mesh, origin, start = b.mesh, b.origin, len(b.nodes)
        sources = {held or layout.whole(): local for held, local in versions.items()}
        if value.const is not None:  # Cloned rather than sent.
            b.mesh = layout.mesh
            sources = {layout.whole(): b.const(value.const, value.dtype)}
        source = min(sources, key=lambda held: planner.cost(held, layout, value.sizes))
        if source.mesh != layout.mesh and not value.is_static:
            raise UnsupportedError(
                f"{origin} copies a value of unknown shape {value.shape} to another mesh. Give it "
                "a static shape with tf.ensure_shape."
            )
        if summed := set(source.pending) - set(layout.pending):
            b.origin, why = (
                value.node.origin if value.node else origin,
                "its result is a partial sum",
            )
        local = planner.reshard(b, Block(sources[source], source, value.sizes), layout).value
        abstract.explain(b.nodes[start:], why)
        b.mesh, b.origin = mesh, origin
        if summed:  # So that the sum is never taken twice.
            versions.clear()
        versions[layout] = local
        return local

    def visit(self, node: Node) -> Sequence[tuple[Value, Layout | None]]:
        assert node.mesh is not None
        if node.regions:
            return self.control_flow(node)
        if node.op in ANNOTATIONS:
            like = self.settled(node.inputs[1]) if node.op in LIKES else None
            layout = like if like and like.rank == node.output.rank else node.output.layout
            return [(self.read(node.inputs[0], layout, "this layout was asked for"), layout)]
        on_host = any(v.is_resource and not self.layout(v) for v in node.inputs)
        if not on_host and node.op != "Const" and (found := rule_for(node)):
            rule, factors = found
            pending = self.passing(node, rule)
            operands = tuple([Port.of(value, self.layout(value)) for value in node.inputs])
            results = tuple([Port.of(value, value.layout) for value in node.outputs])
            if choice := choose(factors, node.mesh, operands, results, pending):
                return self.by_rule(node, rule, factors, choice, pending)
        return self.on_whole_tensors(node, node.mesh, once=on_host or effect(node) > Effect.NONE)

    def passing(self, node: Node, rule: Rule) -> Axes:
        """The pending sums that are cheaper to take after a linear op than before it."""
        terms = [node.inputs[index] for index in rule.linear]
        layouts = {v: self.layout(v) for v in terms if self.uses[v] == terms.count(v)}
        partial = {v: layout for v, layout in layouts.items() if layout and layout.pending}
        if not partial or node.output.size > sum(value.size for value in partial):
            return ()
        counts = collections.Counter(axis for layout in partial.values() for axis in layout.pending)
        sharding = {axis for v in node.inputs if (layout := self.layout(v)) for axis in layout.axes}
        return tuple(a for a, n in counts.items() if n >= min(2, len(terms)) and a not in sharding)

    def by_rule(
        self, node: Node, rule: Rule, factors: Factors, choice: Assignment, pending: Axes
    ) -> Sequence[tuple[Value, Layout | None]]:
        b, blocks = self.b, []
        for index, (value, layout) in enumerate(zip(node.inputs, choice.operands)):
            layout = layout.with_pending(pending if index in rule.linear else ())
            local = self.read(value, layout, f"{node.op} needs operand {index} in another layout")
            blocks.append(Block(local, layout, value.sizes))
        if rule.decompose and any(factor in choice.axes for factor in rule.awkward):
            return self.decomposed(node, rule, blocks)
        site = Site(b, node, rule, factors, blocks, choice.results, choice.axes)
        start = len(b.nodes)
        outputs = (
            build(rule.lower or run_on_blocks, site)
            if choice.axes
            else self.clone(node, site.inputs).outputs
        )
        placed = []
        for value, local, layout in zip(node.outputs, outputs, choice.results, strict=True):
            _verify_local_shape(node, local, _local(value, layout))
            summed = layout.pending if rule.reduction == "Add" else ()
            if layout.pending and rule.reduction not in ("Add", None):
                local = abstract.all_reduce(b, local, layout.pending, rule.reduction or "")
            placed.append((local, layout.with_pending(summed + pending)))
        abstract.explain(b.nodes[start:], f"{node.op} works along a sharded dimension")
        return placed

    def clone(self, node: Node, inputs: Sequence[Value]) -> Node:
        outputs = [dataclasses.replace(value, layout=None) for value in node.outputs]
        return self.b.add(node.op, inputs, node.attrs, outputs)

    def decomposed(
        self, node: Node, rule: Rule, blocks: Sequence[Block]
    ) -> Sequence[tuple[Value, Layout | None]]:
        assert rule.decompose is not None
        params = [
            dataclasses.replace(v, node=None, layout=k.layout) for v, k in zip(node.inputs, blocks)
        ]
        parts = Graph(params)
        parts.results = build(rule.decompose, Builder(parts.nodes).at(node), node, *params)
        propagate_layouts(assign_meshes(parts, node.mesh), [v.layout for v in node.outputs])
        inner = _Expander(parts, self.b, [k.value for k in blocks], [k.layout for k in blocks])
        return [(inner.versions[v][inner.layout(v)], inner.layout(v)) for v in parts.results]

    def on_whole_tensors(
        self, node: Node, mesh: Mesh, *, once: bool
    ) -> Sequence[tuple[Value, Layout | None]]:
        """Runs an op on gathered operands: on every device, or if it has effects, on one."""
        inputs, gathered = [], 0
        copies: dict[Value, Value] = {}
        why = f"{node.op} runs once" if once else f"{node.op} has no rule for these operands"
        for value in node.inputs:
            layout = self.layout(value)
            gathered += value.nbytes if layout and layout.axes else 0
            if not value.is_resource:
                inputs.append(self.read(value, Layout.replicated(mesh, value.rank), why))
            elif layout:
                inputs.append(copies.setdefault(value, self.whole_variable(value, layout, why)))
            else:
                inputs.append(self.versions[value][None])
        local = self.clone(node, inputs)
        local.once = once
        if gathered or not (once or node.op == "Const" or node.op in RULES):
            local.attrs = local.attrs | {FALLBACK: gathered}
        for value, copy in copies.items() if effect(node) > Effect.READ else ():
            self.write_back(value, copy)
        return [
            (v, None if v.is_resource else Layout.replicated(mesh, v.rank)) for v in local.outputs
        ]

    def whole_variable(self, handle: Value, layout: Layout, why: str) -> Value:
        """A temporary plain variable with the value of a sharded one."""
        b, start = self.b, len(self.b.nodes)
        block = Block(
            b.ReadVariableOp(self.versions[handle][layout], dtype=handle.content),
            layout,
            handle.sizes,
        )
        whole = planner.reshard(b, block, layout.whole()).value
        abstract.explain(b.nodes[start:], why)
        copy = b.VarHandleOp(
            dtype=handle.content, shape=tf.TensorShape(handle.shape), shared_name=ANONYMOUS
        )
        b.AssignVariableOp(copy, whole)
        b.nodes[-1].once = b.nodes[-2].once = True
        return copy

    def write_back(self, handle: Value, copy: Value) -> None:
        b, ((layout, local),) = self.b, self.versions[handle].items()
        assert layout is not None
        whole = b.ReadVariableOp(copy, dtype=handle.content)
        b.nodes[-1].once = True
        b.AssignVariableOp(
            local, planner.reshard(b, Block(whole, layout.whole(), handle.sizes), layout).value
        )

    def control_flow(self, node: Node) -> Sequence[tuple[Value, Layout | None]]:
        """Every device takes the same path: predicates are replicated."""
        operands = node.region_inputs
        regions: tuple[Graph, ...]
        if node.op in LOOPS:
            cond, body = node.regions
            given = made = [
                self.layout(v) if v.is_resource else p.layout for v, p in zip(operands, body.params)
            ]
            verdict = cond.results[0].layout
            regions = (
                _expand(cond, given, [verdict and verdict.whole()]),
                _expand(body, given, given),
            )
            inputs = []
        else:
            given, made = [self.settled(v) for v in operands], [v.layout for v in node.outputs]
            regions = tuple(_expand(region, given, made) for region in node.regions)
            choice = self.layout(node.inputs[0])
            inputs = [
                self.labelled(
                    self.read(node.inputs[0], choice and choice.whole(), "all take one branch"),
                    choice and choice.whole(),
                )
            ]
        inputs += [
            self.read(v, layout, "a loop keeps each value in one layout")
            for v, layout in zip(operands, given)
        ]
        local = self.b.add(
            node.op, inputs, node.attrs, list(map(_local, node.outputs, made)), regions
        )
        return list(zip(local.outputs, made))


def _verify_local_shape(node: Node, local: Value, expected: Value) -> None:
    if local.shape != expected.shape:
        if merge_shapes(local.shape, expected.shape) != merge_shapes(expected.shape, local.shape):
            raise UnsupportedError(
                f"The rule for {node.origin} made a block of shape {local.shape}, where its "
                f"mapping calls for {expected.shape}. Mark the factors that it cannot shard."
            )
        local.shape = merge_shapes(local.shape, expected.shape)
