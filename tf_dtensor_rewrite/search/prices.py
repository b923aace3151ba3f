"""What each decision may be, and what it then costs, by the pipeline's own rules and planner."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from tf_dtensor_rewrite.collectives import planner
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.grappler_like.expand.by_rule import expand_by_rule
from tf_dtensor_rewrite.grappler_like.expand.scope import Placed, Scope, local_value
from tf_dtensor_rewrite.grappler_like.expand.whole import expand_on_whole_tensors
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.rules.assignment import Assignment, Port, assign, choose
from tf_dtensor_rewrite.search.hardware import Hardware
from tf_dtensor_rewrite.search.problem import Cost, Hold, Move, Stage
from tf_dtensor_rewrite.search.uniform import can_split

Choice = tuple[str, ...]
"""For each mesh axis, the factor that it shards; or `UNUSED`, or `PENDING` for a sum not taken."""

UNUSED, PENDING = "", "+"

_Layouts = tuple[Layout, ...]


class Prices:
    """Remembers its answers, which every layer and every run of the solver asks for again."""

    def __init__(self, mesh: Mesh, hardware: Hardware, config: Config) -> None:
        self.mesh, self._hardware, self._config = mesh, hardware, config
        self._devices = Devices([mesh])
        self.options = functools.cache(self._options)
        self.layouts = functools.cache(self._layouts)
        self.reshard_seconds = functools.cache(self._reshard_seconds)
        self._op_seconds = functools.cache(self._expanded_seconds)

    def of(self, cost: Cost, first: Choice, last: Choice, toll: float) -> float:
        """Seconds, or bytes for a Hold, given the choices of the cost's first and last decision.

        Args:
            toll: Seconds added to a move that does more than take a sum.
        """
        if isinstance(cost, Move):
            source = self.layouts(cost.source, first).results[cost.result]
            target = self.layouts(cost.target, last).operands[cost.operand]
            is_tolled = source.dims != target.dims and not cost.source.pinned
            seconds = self.reshard_seconds(source, target, cost.shape, cost.item_size)
            return seconds + toll * is_tolled
        _, operands, results = self.layouts(cost.stage, first)
        if isinstance(cost, Hold):
            block = results[cost.result].local_shape(cost.shape)
            return math.prod([size or 1 for size in block]) * cost.item_size
        return self._op_seconds(cost.stage.node, operands, results)

    def _options(self, stage: Stage, choice: Choice, axis: int) -> tuple[Choice, ...]:
        """The choices that differ from one only in what they do with an axis."""
        sizes = {} if stage.pinned else stage.factors.sizes
        minor = "".join(dim[1:] for dim in stage.factors.compounds)
        uses = [UNUSED, *(f for f in sizes if f not in minor), *[PENDING] * stage.may_pend]
        choices = [(*choice[:axis], use, *choice[axis + 1 :]) for use in uses]
        return tuple(
            each
            for use, each in zip(uses, choices)
            if use not in sizes
            or can_split(sizes[use], self.mesh, self._axes(each)[use], self._config)
        )

    def _axes(self, choice: Choice) -> dict[str, Axes]:
        axes: dict[str, Axes] = {}
        for axis, use in zip(self.mesh.axes, choice):
            if use != UNUSED:
                axes[use] = (*axes.get(use, ()), axis)
        return axes

    def _layouts(self, stage: Stage, choice: Choice) -> Assignment:
        if stage.pinned:
            return Assignment({}, (stage.pinned,), (stage.pinned,))
        if stage.follows:
            found, pending = self._following(stage, choice)
        else:
            axes = self._axes(choice)
            found, pending = assign(stage.factors, self.mesh, axes), axes.get(PENDING, ())
        linear, sums = (stage.rule.linear, stage.rule.reduction) if stage.rule else ((0,), "Add")
        operands = [v.with_pending(pending * (i in linear)) for i, v in enumerate(found.operands)]
        results = [v.with_pending(v.pending * (sums == "Add") + pending) for v in found.results]
        return Assignment(found.axes, tuple(operands), tuple(results))

    def _following(self, stage: Stage, choice: Choice) -> tuple[Assignment, Axes]:
        """The assignment of an op that follows an operand, and the sums that it passes on."""
        assert stage.node and stage.follows
        leader, result, operand = stage.follows
        layout = self.layouts(leader, choice).results[result]
        ports = [Port.of(value, None) for value in stage.node.inputs]
        ports[operand] = ports[operand]._replace(layout=layout.with_pending(()), is_handle=False)
        found = choose(stage.factors, self.mesh, tuple(ports), ())
        assert found is not None
        return found, layout.pending * stage.may_pend

    def _reshard_seconds(self, source: Layout, target: Layout, shape: Shape, size: int) -> float:
        steps = planner.plan(source, target, shape) if source != target else ()
        return sum(
            self._hardware.transfer_seconds(self.mesh, step.axes or source.axes, step.items * size)
            for step in steps
        )

    def _expanded_seconds(self, node: Node, operands: _Layouts, results: _Layouts) -> float:
        """Expands the op alone, which shows its halos and its own collectives too."""
        inputs, outputs = (
            [dataclasses.replace(v, layout=k.with_pending(())) for v, k in zip(values, layouts)]
            for values, layouts in ((node.inputs, operands), (node.outputs, results))
        )
        alone = Graph(inputs, [dataclasses.replace(node, inputs=inputs, outputs=outputs)])
        scope = Scope(alone, _expand)
        scope.inline(list(map(_block, inputs)))
        return self._hardware.graph_seconds(Graph(nodes=scope.b.nodes), self._devices)


def _block(value: Value) -> Placed:
    """A whole operand keeps its constant, from which the shapes of blocks may follow."""
    is_sharded = value.layout and value.layout.axes
    return Placed(local_value(value, value.layout) if is_sharded else value, value.layout)


def _expand(scope: Scope, node: Node) -> Sequence[Placed]:
    by_rule = expand_by_rule(scope, node)
    return expand_on_whole_tensors(scope, node) if by_rule is None else by_rule
