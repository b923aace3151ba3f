"""States the choice of layouts as decisions, and costs that each depend on one or two of them.

    h = MatMul(x, w); y = Tanh(h)

has four decisions: the layouts of x and of w, the axes of the MatMul's factors, and the layout in
which h rests, since it may be a partial sum. The Tanh adds none: an op follows an operand that has
all its factors. The costs are the work of both ops, a move from each of x, w and h to whatever
takes it next, and the memory of each value.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES, pinned_layout
from tf_dtensor_rewrite.graph.containers import is_container_op
from tf_dtensor_rewrite.graph.ir import LOOPS, item_size
from tf_dtensor_rewrite.graph.lookup_ops import CHECK_IDS, takes_checked_ids
from tf_dtensor_rewrite.graph.trips import repeats
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import fitted
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.rules import Rule
from tf_dtensor_rewrite.rules.notation import Factors, bind


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """What is divided: an op, or a tensor at rest. Ops that are alike share one subject.

    Attributes:
        node: None for a tensor at rest: a parameter, a loop's carry, a sum that is to be taken.
        pinned: The layout of such a tensor, if it is not open to choice.
        follows: The subject and the result of it that this one follows, and as which operand.
        may_pend: Whether a tensor at rest may stay a pending sum, or an op passes one on.
    """

    factors: Factors
    node: Node | None = None
    rule: Rule | None = None
    pinned: Layout | None = None
    follows: tuple[Subject, int, int] | None = None
    may_pend: bool = False


class Work(NamedTuple):
    """The time of an op on its blocks."""

    subject: Subject


class Move(NamedTuple):
    """The time of a reshard from a result of one subject to an operand of another.

    Attributes:
        is_variable: Whether the value is a variable's handle, which no reshard can move.
        is_shared: Whether it goes to or from a table. All tables share those collectives.
    """

    source: Subject
    result: int
    target: Subject
    operand: int
    shape: Shape
    dtype: tf.DType
    is_variable: bool
    is_shared: bool


class Hold(NamedTuple):
    """The memory of a result."""

    subject: Subject
    result: int
    shape: Shape
    item_size: int


Cost = Work | Move | Hold


class Source(NamedTuple):
    """What a value's layout follows from: a result of a subject, under one decision."""

    decision: int
    subject: Subject
    result: int = 0


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the solver minimises.

    Attributes:
        decisions: For each, the subject whose factors are to be given axes.
        costs: How much each cost counts, with the decisions on which it depends.
        graph: The graph whose problem it is.
        ops: For each op that can be divided, what its assignment follows from.
        values: For each value, what its layout follows from once it is at rest.
        results: The same for each result of the graph, as it is returned.
    """

    decisions: Sequence[Subject]
    costs: Mapping[tuple[Cost, tuple[int, ...]], float]
    graph: Graph
    ops: Mapping[Node, Source]
    values: Mapping[Value, Source]
    results: Sequence[Source]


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
            reader.sources[param] = reader.at_rest(param, pinned)
    for index, leader in free.items():
        reader.sources[graph.params[index]] = reader.sources[graph.params[leader]]
        reader.hold(graph.params[index], 1)
    reader.read(graph, 1)
    returned = {result: graph.params[param] for param, result in state.items()}
    results = [
        reader.sources[returned[index]] if index in returned else reader.at_rest(value)
        for index, value in enumerate(graph.results)
    ]
    for value, result in zip(graph.results, results):
        reader.move(value, result, 0, 1)
    return Problem(reader.decisions, reader.costs, graph, reader.ops, reader.sources, results)


class _Reader:
    """Goes through a graph, and notes its decisions and their costs."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.decisions: list[Subject] = []
        self.costs: dict[tuple[Cost, tuple[int, ...]], float] = collections.defaultdict(float)
        self.sources: dict[Value, Source] = {}
        self.ops: dict[Node, Source] = {}
        self._subjects: dict[Hashable, Subject] = {}
        self._pins: dict[Subject, Source] = {}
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
                self.sources.update((value, self.at_rest(value)) for value in node.outputs)
            elif node.mesh == self.mesh and (found := applicable_rule(node)) and found[1].sizes:
                self._read_op(node, *found, uses, times)
            else:
                for value in node.inputs:
                    self.move(value, self._whole(value), 0, times)
                self.sources.update((value, self._whole(value)) for value in node.outputs)
            depth = 1 + max((self._depths[value] for value in node.inputs), default=0)
            for value in node.outputs:
                # The peak moves with the layouts, so a value counts for as long as it lives.
                self.hold(value, (last.get(value, place) - place + 1) / (len(graph.nodes) + 1))
                self._depths[value] = depth

    def at_rest(self, value: Value, pinned: Layout | None = None, may_pend: bool = False) -> Source:
        """A new decision on the layout of a tensor like this one."""
        factors = bind("...->...", "", (value.sizes,), (value.sizes,))
        assert factors is not None
        subject = self._subject(Subject(factors, pinned=pinned, may_pend=may_pend))
        if pinned is None:
            return self._decide(subject)
        if subject not in self._pins:
            self._pins[subject] = self._decide(subject)
        return self._pins[subject]

    def on_mesh(self, layout: Layout | None, value: Value) -> Layout:
        """What lies elsewhere counts as whole."""
        is_here = layout and layout.mesh == self.mesh
        return fitted(layout if layout and is_here else Layout.replicated(self.mesh, 0), value)

    def move(self, value: Value, target: Source, operand: int, times: int) -> None:
        source = self.sources[value]
        made = source.subject.factors.results[source.result]
        is_ranked = len(made) == len(target.subject.factors.operands[operand]) == value.rank
        if is_ranked and value.size > 1 and value.const is None:
            is_shared = any(map(takes_checked_ids, filter(None, (value.node, target.subject.node))))
            moved = value.sizes, value.content or value.dtype, value.is_resource, is_shared
            move = Move(source.subject, source.result, target.subject, operand, *moved)
            self.costs[move, (source.decision, target.decision)] += times

    def hold(self, value: Value, share: float) -> None:
        decision, subject, result = self.sources[value]
        if (
            value.size > 1
            and not subject.pinned
            and len(subject.factors.results[result]) == value.rank
        ):
            size = item_size(value.content or value.dtype)
            self.costs[Hold(subject, result, value.sizes, size), (decision,)] += share

    def _whole(self, value: Value) -> Source:
        return self.at_rest(value, Layout.replicated(self.mesh, value.rank))

    def _subject(self, subject: Subject) -> Subject:
        key = subject.factors, subject.node, subject.pinned, subject.follows, subject.may_pend
        return self._subjects.setdefault(key, subject)

    def _decide(self, subject: Subject) -> Source:
        self.decisions.append(subject)
        return Source(len(self.decisions) - 1, subject)

    def _read_op(
        self, node: Node, rule: Rule, factors: Factors, uses: Mapping[Value, int], times: int
    ) -> None:
        subject = Subject(factors, self._examples.setdefault(_signature(node), node), rule)
        if (operand := self._followed(node, factors)) is None:
            op = self._decide(self._subject(subject))
        else:
            leader = self.sources[node.inputs[operand]]
            terms = [node.inputs[index] for index in rule.linear]
            sums = [v for v in terms if uses[v] == 1 and self.sources[v].subject.may_pend]
            passes = node.inputs[operand] in sums and len(sums) >= min(2, len(terms))
            follows = leader.subject, leader.result, operand
            subject = dataclasses.replace(subject, follows=follows, may_pend=passes)
            op = Source(leader.decision, self._subject(subject))
        self.ops[node] = op
        self.costs[Work(op.subject), (op.decision,)] += times
        for index, value in enumerate(node.inputs):
            self.move(value, op, index, times)
        for index, value in enumerate(node.outputs):
            self.sources[value] = op._replace(result=index)
            if subject.may_pend or (factors.reduced[index] and rule.reduction == "Add"):
                self._rest(value, self.at_rest(value, may_pend=True), times)

    def _followed(self, node: Node, factors: Factors) -> int | None:
        """An operand that has all the op's factors: a variable, or else the one made last."""
        needed = {factor for factor, size in factors.sizes.items() if size > 1}

        def can_lead(index: int) -> bool:
            value = node.inputs[index]
            pinned = self.decisions[self.sources[value].decision].pinned
            # Ids are checked where they lie, so that a lookup and its update share their reshard.
            is_open = value.is_resource or not pinned or node.op == CHECK_IDS
            return is_open and needed <= set("".join(factors.operands[index]))

        def rank(index: int) -> tuple[bool, int]:
            return node.inputs[index].is_resource, self._depths[node.inputs[index]]

        return max(filter(can_lead, range(len(node.inputs))), key=rank, default=None)

    def _rest(self, value: Value, home: Source, times: int) -> None:
        self.move(value, home, 0, times)
        self.sources[value] = home

    def _read_annotation(self, node: Node, times: int) -> None:
        value = node.inputs[0]
        if node.op in LIKES and node.inputs[1].shape == value.shape:
            self.sources[node.output] = self.sources[node.inputs[1]]
            return
        self.sources[node.output] = self.at_rest(value, self.on_mesh(pinned_layout(node), value))
        self.move(value, self.sources[node.output], 0, times)

    def _read_regions(self, node: Node, times: int) -> None:
        """A value that a loop changes, or that a branch returns, has one layout on every path."""
        given = [self.sources[value] for value in node.region_inputs]
        if node.op in LOOPS:
            body = node.regions[1]
            for index, (param, result) in enumerate(zip(body.params, body.results)):
                if param is not result and not param.is_handle:
                    given[index] = self.at_rest(param)
                    self.move(node.inputs[index], given[index], 0, times)
        homes = given if node.op in LOOPS else list(map(self.at_rest, node.outputs))
        for region in node.regions:
            self.sources.update(zip(region.params, given))
            self.read(region, times * repeats(node))
        for region in node.regions[1:] if node.op in LOOPS else node.regions:
            for value, home in zip(region.results, homes):
                if self.sources[value] != home and not value.is_handle:
                    self.move(value, home, 0, times * repeats(node))
        self.sources.update(zip(node.outputs, homes))


def _signature(node: Node) -> Hashable:
    """Equal for ops that expand alike. Integer constants may be axes or bounds."""
    operands = [
        (v.shape, v.dtype, v.const.tobytes() if v.const is not None and v.dtype.is_integer else b"")
        for v in node.inputs
    ]
    attrs = [item for item in node.attrs.items() if not item[0].startswith("_")]
    return node.op, *operands, *(value.shape for value in node.outputs), *attrs
