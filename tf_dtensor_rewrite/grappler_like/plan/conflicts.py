"""Picks a result's layout when its operands want one axis on different dimensions.

The layout that costs least now and later together wins. A sharded dimension stays sharded until
some op sums over it, and that op's result must then be reduced. So the cheaper one now may be the
dearer one later:

    h = Gather(table: [-, data], tokens: [data, -])     h is [batch, length, width]
    y = Einsum("bsd,df->bsf", h, w)

Gathering the tokens is cheaper than gathering the table. But it would leave the axis on the width,
and all of y would be a partial sum. The batch is summed over only in the weights' gradients.

In a tie, a dimension that a softmax normalises stays whole, so attention shards its queries and not
its keys. Then the result follows the operand that was made first. That is typically an activation
saved by the forward pass, while the op that makes the other operand may still adapt to it.
"""

import collections
import functools
import math
from collections.abc import Mapping

from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule
from tf_dtensor_rewrite.layouts import Layout

_Layouts = tuple[Layout, ...]


class Conflicts:
    """Looks at a graph only when it is first asked, since few graphs have such a conflict."""

    def __init__(self, graph: Graph, cost: CostModel) -> None:
        self._graph, self._cost = graph, cost

    def resolve(self, node: Node, options: Mapping[_Layouts, float]) -> _Layouts:
        """The best layouts for a node's outputs, given what each would cost in reshards now."""

        def rank(layouts: _Layouts) -> tuple[float, bool, float]:
            alike = [v for v in node.inputs if v.layout and v.layout.dims == layouts[0].dims]
            oldest = min((self._places.get(value.node, -1) for value in alike), default=math.inf)
            sharded = [(node.output, dim) for dim, axes in enumerate(layouts[0].dims) if axes]
            seconds = options[layouts] + self._later_seconds(node.output, layouts[0])
            return seconds, not self._normalised.isdisjoint(sharded), oldest

        return min(options, key=rank)

    @functools.cached_property
    def _places(self) -> dict[Node | None, int]:
        return {node: place for place, node in enumerate(self._graph.walk())}

    @functools.cached_property
    def _normalised(self) -> set[tuple[Value, int]]:
        """The dimensions that become, item by item, the one that a softmax normalises."""
        found: set[tuple[Value, int]] = set()
        for node in reversed(list(self._graph.walk())):
            if node.op == "Softmax":
                found.add((node.inputs[0], node.inputs[0].rank - 1))
            made = node.outputs[0] if node.outputs else None
            dims = [dim for dim in range(made.rank) if (made, dim) in found] if made else []
            if dims and made and (rule := applicable_rule(node)):
                wanted = {rule[1].results[0][dim] for dim in dims}
                for value, term in zip(node.inputs, rule[1].operands):
                    if value.size == made.size:
                        found.update((value, d) for d, each in enumerate(term) if each in wanted)
        return found

    def _later_seconds(self, value: Value, layout: Layout) -> float:
        """The time to reduce the largest partial sum that each sharded dimension would lead to."""
        mesh, total = layout.mesh, 0.0
        for dim, axes in enumerate(layout.dims):
            if axes and (largest := self._largest[value, dim]):
                block = largest * mesh.count(axes) / mesh.count(layout.axes)
                total += self._cost.sum_seconds(mesh, axes, block, value.dtype)
        return total

    @functools.cached_property
    def _largest(self) -> dict[tuple[Value, int], int]:
        """For each dimension, the size of the largest later result that is a sum over it."""
        largest: dict[tuple[Value, int], int] = collections.defaultdict(int)
        for node in reversed(list(self._graph.walk())):
            if not node.outputs or not (found := applicable_rule(node)):
                continue
            factors = found[1]
            by_factor = dict.fromkeys(factors.reduced[0], node.output.size)
            for dim, letters in enumerate(factors.results[0]):
                by_factor[letters[:1]] = largest[node.output, dim]
            for value, term in zip(node.inputs, factors.operands):
                for dim, letters in enumerate(term):
                    if letters:
                        largest[value, dim] = max(largest[value, dim], by_factor.get(letters[0], 0))
        return largest
