"""States the choice of layouts as decisions, and costs that each depend on one or two of them.

    h = MatMul(x, w); y = Tanh(h)      ->      decisions: x, w, the MatMul, where h is summed to

An op follows an operand that has all its factors, as the Tanh does, and adds no decision.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES, pinned_layout
from tf_dtensor_rewrite.graph.containers import is_container_op
from tf_dtensor_rewrite.graph.ir import LOOPS, item_size
from tf_dtensor_rewrite.graph.trips import repeats
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import fitted
from tf_dtensor_rewrite.grappler_like.plan.propagate_layouts import applicable_rule
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.rules import Rule
from tf_dtensor_rewrite.rules.notation import Factors, bind


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """An op or a tensor at rest, whose layouts follow from one decision. Layers share stages.

    Attributes:
        node: None for a tensor at rest: a parameter, a loop's carry, a sum that is to be taken.
        pinned: The layout of such a tensor, if it is not open to choice.
        follows: The stage and the result of it that this one follows, and as which operand.
        may_pend: Whether a tensor at rest may stay a pending sum, or an op passes one on.
    """

    factors: Factors
    node: Node | None = None
    rule: Rule | None = None
    pinned: Layout | None = None
    follows: tuple[Stage, int, int] | None = None
    may_pend: bool = False


class Work(NamedTuple):
    """The time of an op on its blocks."""

    stage: Stage


class Move(NamedTuple):
    """The time of a reshard from a result of one stage to an operand of another."""

    source: Stage
    result: int
    target: Stage
    operand: int
    shape: Shape
    item_size: int


class Hold(NamedTuple):
    """The memory of a result."""

    stage: Stage
    result: int
    shape: Shape
    item_size: int


Cost = Work | Move | Hold


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the solver minimises.

    Attributes:
        decisions: For each, the stage whose factors are to be given axes.
        costs: How much each cost counts, with the decisions on which it depends.
        params: The decision of each parameter of the graph.
    """

    decisions: Sequence[Stage]
    costs: Mapping[tuple[Cost, tuple[int, ...]], float]
    params: Sequence[int]


def state_problem(
    graph: Graph, mesh: Mesh, free: Mapping[int, int], state: Mapping[int, int]
) -> Problem:
    """The problem of a graph that is ready for propagation.

    Args:
        free: For each parameter whose layout is open, the one that decides it.
        state: For each parameter that comes back as a result, the index of that result.
    """
    reader = _Reader(mesh)
    for index, param in enumerate(graph.params):
        if free.get(index, index) == index:
            pinned = None if index in free else reader.on_mesh(param.layout, param)
            reader.origins[param] = reader.at_rest(param, pinned)
    for index, leader in free.items():
        reader.origins[graph.params[index]] = reader.origins[graph.params[leader]]
        reader.hold(graph.params[index], 1)
    reader.read(graph, 1)
    returned = {result: graph.params[param] for param, result in state.items()}
    for index, value in enumerate(graph.results):
        home = reader.origins[returned[index]] if index in returned else reader.at_rest(value)
        reader.move(value, home, 0, 1)
    params = [reader.origins[param].decision for param in graph.params]
    return Problem(reader.decisions, reader.costs, params)


class _Origin(NamedTuple):
    """What a value's layout follows from."""

    decision: int
    stage: Stage
    result: int = 0


class _Reader:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.decisions: list[Stage] = []
        self.costs: dict[tuple[Cost, tuple[int, ...]], float] = collections.defaultdict(float)
        self.origins: dict[Value, _Origin] = {}
        self._stages: dict[Hashable, Stage] = {}
        self._pins: dict[Stage, _Origin] = {}
        self._examples: dict[Hashable, Node] = {}
        self._depths: dict[Value, int] = collections.defaultdict(int)

    def read(self, graph: Graph, times: int) -> None:
        uses = collections.Counter(value for node in graph.nodes for value in node.inputs)
        last = {value: place for place, node in enumerate(graph.nodes) for value in node.inputs}
        last |= dict.fromkeys(graph.results, len(graph.nodes))
        for place, node in enumerate(graph.nodes):
            if node.regions:
                self._read_regions(node, times)
            elif node.op in ANNOTATIONS:
                self._read_annotation(node, times)
            elif is_container_op(node.op, node.inputs):
                self.origins.update((value, self.at_rest(value)) for value in node.outputs)
            elif node.mesh == self.mesh and (found := applicable_rule(node)) and found[1].sizes:
                self._read_op(node, *found, uses, times)
            else:
                for value in node.inputs:
                    self.move(value, self._whole(value), 0, times)
                self.origins.update((value, self._whole(value)) for value in node.outputs)
            depth = 1 + max((self._depths[value] for value in node.inputs), default=0)
            for value in node.outputs:
                # The peak moves with the layouts, so a value counts for as long as it lives.
                self.hold(value, (last.get(value, place) - place + 1) / (len(graph.nodes) + 1))
                self._depths[value] = depth

    def at_rest(
        self, value: Value, pinned: Layout | None = None, may_pend: bool = False
    ) -> _Origin:
        """A new decision on the layout of a tensor like this one."""
        factors = bind("...->...", "", (value.sizes,), (value.sizes,))
        assert factors is not None
        stage = self._stage(Stage(factors, pinned=pinned, may_pend=may_pend))
        if pinned is None:
            return self._decide(stage)
        if stage not in self._pins:
            self._pins[stage] = self._decide(stage)
        return self._pins[stage]

    def on_mesh(self, layout: Layout | None, value: Value) -> Layout:
        """What lies elsewhere counts as whole."""
        is_here = layout and layout.mesh == self.mesh
        return fitted(layout if layout and is_here else Layout.replicated(self.mesh, 0), value)

    def move(self, value: Value, target: _Origin, operand: int, times: int) -> None:
        source = self.origins[value]
        made = source.stage.factors.results[source.result]
        is_ranked = len(made) == len(target.stage.factors.operands[operand]) == value.rank
        if is_ranked and value.size > 1 and value.const is None:
            size = item_size(value.content or value.dtype)
            move = Move(source.stage, source.result, target.stage, operand, value.sizes, size)
            self.costs[move, (source.decision, target.decision)] += times

    def hold(self, value: Value, share: float) -> None:
        decision, stage, result = self.origins[value]
        if value.size > 1 and not stage.pinned and len(stage.factors.results[result]) == value.rank:
            size = item_size(value.content or value.dtype)
            self.costs[Hold(stage, result, value.sizes, size), (decision,)] += share

    def _whole(self, value: Value) -> _Origin:
        return self.at_rest(value, Layout.replicated(self.mesh, value.rank))

    def _stage(self, stage: Stage) -> Stage:
        key = stage.factors, stage.node, stage.pinned, stage.follows, stage.may_pend
        return self._stages.setdefault(key, stage)

    def _decide(self, stage: Stage) -> _Origin:
        self.decisions.append(stage)
        return _Origin(len(self.decisions) - 1, stage)

    def _read_op(
        self, node: Node, rule: Rule, factors: Factors, uses: Mapping[Value, int], times: int
    ) -> None:
        stage = Stage(factors, self._examples.setdefault(_signature(node), node), rule)
        if (operand := self._followed(node, factors)) is None:
            op = self._decide(self._stage(stage))
        else:
            leader = self.origins[node.inputs[operand]]
            terms = [node.inputs[index] for index in rule.linear]
            sums = [v for v in terms if uses[v] == 1 and self.origins[v].stage.may_pend]
            passes = node.inputs[operand] in sums and len(sums) >= min(2, len(terms))
            follows = leader.stage, leader.result, operand
            stage = dataclasses.replace(stage, follows=follows, may_pend=passes)
            op = _Origin(leader.decision, self._stage(stage))
        self.costs[Work(op.stage), (op.decision,)] += times
        for index, value in enumerate(node.inputs):
            self.move(value, op, index, times)
        for index, value in enumerate(node.outputs):
            self.origins[value] = op._replace(result=index)
            if stage.may_pend or (factors.reduced[index] and rule.reduction == "Add"):
                self._rest(value, self.at_rest(value, may_pend=True), times)

    def _followed(self, node: Node, factors: Factors) -> int | None:
        """An operand that has all the op's factors: a variable, or else the one made last."""
        needed = {factor for factor, size in factors.sizes.items() if size > 1}

        def can_lead(index: int) -> bool:
            value = node.inputs[index]
            pinned = self.decisions[self.origins[value].decision].pinned
            is_open = value.is_resource or not pinned
            return is_open and needed <= set("".join(factors.operands[index]))

        def rank(index: int) -> tuple[bool, int]:
            return node.inputs[index].is_resource, self._depths[node.inputs[index]]

        return max(filter(can_lead, range(len(node.inputs))), key=rank, default=None)

    def _rest(self, value: Value, home: _Origin, times: int) -> None:
        self.move(value, home, 0, times)
        self.origins[value] = home

    def _read_annotation(self, node: Node, times: int) -> None:
        value = node.inputs[0]
        if node.op in LIKES and node.inputs[1].shape == value.shape:
            self.origins[node.output] = self.origins[node.inputs[1]]
            return
        self.origins[node.output] = self.at_rest(value, self.on_mesh(pinned_layout(node), value))
        self.move(value, self.origins[node.output], 0, times)

    def _read_regions(self, node: Node, times: int) -> None:
        """A value that a loop changes, or that a branch returns, has one layout on every path."""
        given = [self.origins[value] for value in node.region_inputs]
        if node.op in LOOPS:
            body = node.regions[1]
            for index, (param, result) in enumerate(zip(body.params, body.results)):
                if param is not result and not param.is_handle:
                    given[index] = self.at_rest(param)
                    self.move(node.inputs[index], given[index], 0, times)
        homes = given if node.op in LOOPS else list(map(self.at_rest, node.outputs))
        for region in node.regions:
            self.origins.update(zip(region.params, given))
            self.read(region, times * repeats(node))
        for region in node.regions[node.op in LOOPS :]:
            for value, home in zip(region.results, homes):
                if self.origins[value] != home and not value.is_handle:
                    self.move(value, home, 0, times * repeats(node))
        self.origins.update(zip(node.outputs, homes))


def _signature(node: Node) -> Hashable:
    """Equal for ops that expand alike. Integer constants may be axes or bounds."""
    operands = [
        (v.shape, v.dtype, v.const.tobytes() if v.const is not None and v.dtype.is_integer else b"")
        for v in node.inputs
    ]
    attrs = [item for item in node.attrs.items() if not item[0].startswith("_")]
    return node.op, *operands, *(value.shape for value in node.outputs), *attrs
