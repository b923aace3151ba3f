"""What each decision may be, and what it then costs, by the pipeline's own rules and cost model."""

import dataclasses
import functools
import math

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.grappler_like.expand.expand import expand_steps
from tf_dtensor_rewrite.grappler_like.expand.ops import local_value
from tf_dtensor_rewrite.grappler_like.mixed_precision_reduce import mixed_precision_reduce
from tf_dtensor_rewrite.grappler_like.plan.assignment import Assignment, Port, choose
from tf_dtensor_rewrite.grappler_like.plan.decisions import Decision
from tf_dtensor_rewrite.grappler_like.plan.plan_sharding import plan_as_decided
from tf_dtensor_rewrite.grappler_like.plan.route_ids import assign_shared
from tf_dtensor_rewrite.layouts import Axes, Mesh
from tf_dtensor_rewrite.rules.routes import RoutingRule
from tf_dtensor_rewrite.search.problem import Cost, Hold, Move, Subject
from tf_dtensor_rewrite.search.uniform import can_split

Option = tuple[str, ...]
"""For each mesh axis, the factor that it shards; or `UNUSED`, or `PENDING` for a sum not taken.

Where a lookup routes its ids, an axis shards two factors, and the entry has both their letters.
"""

UNUSED, PENDING = "", "+"

_IMPOSSIBLE = 1e3
"""Seconds that no plan is worth. An infinite cost would upset the integer program."""


class Prices:
    """Remembers its answers, which every layer and every run of the solver asks for again."""

    def __init__(self, mesh: Mesh, hardware: Hardware, config: Config) -> None:
        self.mesh, self._config = mesh, config
        self._model, self._devices = (
            CostModel(hardware, config.bf16_max_group_size),
            Devices([mesh]),
        )
        self.options = functools.cache(self._options)
        self.assignment = functools.cache(self._assignment)
        self._reshard_seconds = functools.cache(self._model.reshard_seconds)
        without_latency = CostModel(
            dataclasses.replace(hardware, latency=0), config.bf16_max_group_size
        )
        self._shared_seconds = functools.cache(without_latency.reshard_seconds)
        self._op_seconds = functools.cache(self._expanded_seconds)

    def of(self, cost: Cost, first: Option, last: Option) -> float:
        """Seconds, or bytes for a Hold, given the options of the cost's first and last decision."""
        if isinstance(cost, Move):
            source = self.assignment(cost.source, first).results[cost.result]
            target = self.assignment(cost.target, last).operands[cost.operand]
            if cost.is_variable and cost.target.node and source != target:
                return _IMPOSSIBLE
            seconds = self._shared_seconds if cost.is_shared else self._reshard_seconds
            return seconds(source, target, cost.shape, cost.dtype)
        axes, _, results = self.assignment(cost.subject, first)
        if isinstance(cost, Hold):
            block = results[cost.result].local_shape(cost.shape)
            return math.prod([size or 1 for size in block]) * cost.item_size
        return self._op_seconds(cost.subject, tuple(axes.items()))

    def _options(self, subject: Subject, option: Option, axis: int) -> tuple[Option, ...]:
        """The options that differ from one only in what they do with an axis."""
        sizes = {} if subject.pinned else subject.factors.sizes
        minor = "".join(dim[1:] for dim in subject.factors.compounds)
        uses = [UNUSED, *(factor for factor in sizes if factor not in minor)]
        if isinstance(rule := subject.rule, RoutingRule) and rule.items:
            uses.append(rule.rows + rule.items[0])
        if subject.may_pend:
            uses.append(PENDING)
        options = [(*option[:axis], use, *option[axis + 1 :]) for use in uses]
        return tuple(
            each
            for use, each in zip(uses, options)
            if all(
                can_split(sizes[factor], self.mesh, self._axes(each)[factor], self._config)
                for factor in use.strip(PENDING)
            )
        )

    def _axes(self, option: Option) -> dict[str, Axes]:
        axes: dict[str, Axes] = {}
        for axis, use in zip(self.mesh.axes, option):
            for factor in use:
                axes[factor] = (*axes.get(factor, ()), axis)
        return axes

    def _assignment(self, subject: Subject, option: Option) -> Assignment:
        """The layouts of a subject's operands and results, with their pending sums."""
        if subject.pinned:
            return Assignment({}, (subject.pinned,), (subject.pinned,))
        if subject.follows:
            found, passing = self._following(subject, option)
        else:
            axes = self._axes(option)
            passing = axes.pop(PENDING, ())
            found = assign_shared(subject.factors, self.mesh, axes)
        linear = subject.rule.linear if subject.rule else (0,)
        leaves_sums = subject.rule is None or subject.rule.reduction == "Add"
        operands = tuple(
            layout.with_pending(passing if index in linear else ())
            for index, layout in enumerate(found.operands)
        )
        results = tuple(
            layout.with_pending(layout.pending + passing if leaves_sums else passing)
            for layout in found.results
        )
        return Assignment(found.axes, operands, results)

    def _following(self, subject: Subject, option: Option) -> tuple[Assignment, Axes]:
        """The assignment of an op that follows an operand, and the sums that it passes on."""
        assert subject.node and subject.follows
        leader, result, operand = subject.follows
        layout = self.assignment(leader, option).results[result]
        ports = [Port.of(value, None) for value in subject.node.inputs]
        ports[operand] = ports[operand]._replace(layout=layout.with_pending(()), is_handle=False)
        found = choose(subject.factors, self.mesh, tuple(ports), (), self._model)
        assert found is not None
        return found, layout.pending if subject.may_pend else ()

    def _expanded_seconds(self, subject: Subject, axes: tuple[tuple[str, Axes], ...]) -> float:
        """Expands the op alone, which shows its halos and its own collectives too."""
        node, assignment = subject.node, assign_shared(subject.factors, self.mesh, dict(axes))
        assert node is not None
        inputs = [
            dataclasses.replace(v, layout=k) for v, k in zip(node.inputs, assignment.operands)
        ]
        outputs = [
            dataclasses.replace(value, layout=layout.with_pending(()))
            for value, layout in zip(node.outputs, assignment.results)
        ]
        alone: Node = dataclasses.replace(node, inputs=inputs, outputs=outputs)
        decisions = {alone: Decision(assignment.axes, (), ())}
        b = Builder()
        plan = plan_as_decided(Graph(inputs, [alone]), self._model, decisions)
        expand_steps(b, plan, list(map(_block, inputs)))
        program = mixed_precision_reduce(Graph(nodes=b.nodes), self._config.bf16_max_group_size)
        return self._model.hardware.graph_seconds(program, self._devices)


def _block(value: Value) -> Value:
    """A whole operand keeps its constant, from which the shapes of blocks may follow."""
    is_sharded = value.layout and value.layout.axes
    return local_value(value, value.layout) if is_sharded else value
