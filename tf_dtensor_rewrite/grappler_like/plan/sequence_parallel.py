"""Splits the tokens between tensor-parallel layers, as Megatron's sequence parallelism does.

Under tensor parallelism, every device repeats the normalisation, dropout and residual addition
between two layers, and keeps their activations for the backward pass. Taking the all-reduce apart
lets each device do that for its own tokens only, at the same traffic:

    p = MatMul(h, down)     [-, -, -] +model          p = MatMul(h, down)
    s = AllReduce(p)        [-, -, -]                 s = ReduceScatter(p)      [model, -, -]
    n = Normalise(x + s)    [-, -, -]         ->      n = Normalise(x + s)      [model, -, -]
    h = MatMul(n, up)       [-, -, model]             h = MatMul(AllGather(n), up)

The pass only pins those two layouts, in the forward and the backward pass alike. Propagation does
the rest. Tokens are split by example if the devices divide the batch, and otherwise by position.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.errors import LayoutError, suggestion
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.annotations import AFTERWARDS
from tf_dtensor_rewrite.graph.ops import GATHERS, VIEWS
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule, expected_assignment
from tf_dtensor_rewrite.layouts import Axes, Layout

_SUMS = frozenset({"Add", "AddV2", "AddN"})

_FEWEST_TOKENS = 512
"""The gradients of the normalisations' weights now have to be summed over the axes too. That costs
what a few tokens do, so it is under 1% from this many on a device."""


def sequence_parallel(
    graph: Graph, config: Config, cost: CostModel, propagate: Callable[[Graph], Graph]
) -> Graph:
    """Pins layouts around the ops that the devices of some axes would otherwise all repeat.

    Args:
        propagate: Gives layouts to the values of a graph. It is only ever given a copy.
    """
    axes = tuple(config.sequence_parallel)
    if not (axes and (meshes := graph.meshes())):
        return graph
    for axis in axes:
        if not any(axis in mesh.axes for mesh in meshes):
            raise LayoutError(
                f"Config.sequence_parallel names {axis!r}, but the mesh has the axes "
                f"{list(meshes[0].axes)}.{suggestion(axis, meshes[0].axes)}"
            )
    trial = graph.copy()
    expected = dict(zip(graph.walk(), trial.walk(), strict=True))
    propagate(trial)
    return rewrite_nodes(graph, _Splitter(axes, config.microbatches, cost, expected).visit)


@dataclasses.dataclass
class _Splitter:
    """Goes through the ops in order.

    Attributes:
        expected: For each node, its copy with the layouts that it would have without this pass.
        partial: The partial sums over the axes, each with the layout that splits its tokens.
        split: The values that follow from those, each with the layout that it would have had.
    """

    axes: Axes
    microbatches: int
    cost: CostModel
    expected: Mapping[Node, Node]
    partial: dict[Value, Layout] = dataclasses.field(default_factory=dict)
    split: dict[Value, Layout] = dataclasses.field(default_factory=dict)
    _pinned: dict[Value, Value] = dataclasses.field(default_factory=dict)

    def visit(self, b: Builder, node: Node) -> None:
        choice = None if node.regions else expected_assignment(self.expected[node], self.cost)
        is_divided = choice and any(set(self.axes) & set(axes) for axes in choice.axes.values())
        if not choice or is_divided or _is_contraction(node):
            # The op stays as it is, so its operands are gathered. It may make a partial sum.
            node.inputs = [self._pin(b, value, self.split) for value in node.inputs]
            results = zip(node.outputs, choice.results if choice else ())
            self._note_partial([(v, k) for v, k in results if set(self.axes) <= set(k.pending)])
        elif self._passes_sum(node):
            self._note_partial([(node.output, choice.results[0])])
        else:
            # Every device would repeat the op, so its partial sums are reduce-scattered.
            self._add_partial_terms_first(b, node)
            node.inputs = [self._pin(b, value, self.partial) for value in node.inputs]
            self._note_split(node)

    def _note_split(self, node: Node) -> None:
        """Notes the results that keep the rows of a split operand."""
        rows = {value.sizes[0] for value in node.inputs if value in self.split}
        for value, copy in zip(node.outputs, self.expected[node].outputs):
            if copy.layout and value.is_static and value.rank and value.sizes[0] in rows:
                self.split[value] = self._on_tokens(value, copy.layout) or copy.layout

    def _note_partial(self, sums: list[tuple[Value, Layout]]) -> None:
        for value, layout in sums:
            if by_token := self._by_token(value, layout.with_pending(())):
                self.partial[value] = by_token

    def _by_token(self, value: Value, layout: Layout) -> Layout | None:
        """The layout that also splits the tokens of [batch, ..., features], if there are enough."""
        whole = self._on_tokens(value, layout)
        if whole is None or not set(self.axes).isdisjoint(whole.axes):
            return None
        *tokens, features = whole.local_shape(value.sizes)
        is_enough = features > 1 and math.prod(tokens) >= _FEWEST_TOKENS * self.microbatches
        return self._on_tokens(value, whole, self.axes) if is_enough else None

    def _on_tokens(self, value: Value, layout: Layout, added: Axes = ()) -> Layout | None:
        """Gives the tokens some axes, and any that an FSDP weight would leave on the features."""
        if value.rank < 2 or not value.is_static:
            return None
        added, layout = layout.dims[-1] + added, layout.with_dim(-1, ())
        parts = {0: self.microbatches, 1: 1} if value.rank == 3 else {0: self.microbatches}
        for dim, in_time in parts.items():
            axes = layout.dims[dim] + added
            if not added or value.sizes[dim] % (in_time * layout.mesh.count(axes)) == 0:
                return layout.with_dim(dim, axes)
        return None

    def _passes_sum(self, node: Node) -> bool:
        """Whether an op's result can stay a partial sum, so that several share one collective."""
        terms = node.inputs if node.op in _SUMS else node.inputs[:1] if node.op in VIEWS else []
        return bool(terms) and all(term in self.partial for term in terms)

    def _add_partial_terms_first(self, b: Builder, node: Node) -> None:
        """AddN(p, q, x)  ->  AddN(AddN(p, q), x), of which p and q are partial sums."""
        terms = [value for value in node.inputs if value in self.partial]
        if node.op == "AddN" and len(terms) > 1:
            total = b.AddN(terms)
            self.partial[total] = self.partial[terms[0]]
            node.inputs = [total, *(value for value in node.inputs if value not in terms)]
            node.attrs = node.attrs | {"N": len(node.inputs)}

    def _pin(self, b: Builder, value: Value, layouts: Mapping[Value, Layout]) -> Value:
        """The value in its layout from `layouts`, if it has one there. All users share one pin."""
        if value in layouts and value not in self._pinned:
            attrs = {"T": value.dtype, "layout": layouts[value]}
            if value.node and value.node.op not in GATHERS:  # A lookup may route its ids.
                attrs[AFTERWARDS] = True
            self._pinned[value] = b.add("Relayout", [value], attrs, [value.like()]).output
            if value in self.partial:
                dims = ([a for a in axes if a not in self.axes] for axes in layouts[value].dims)
                self.split[self._pinned[value]] = Layout.of(layouts[value].mesh, map(tuple, dims))
        return self._pinned[value] if value in layouts else value


def _is_contraction(node: Node) -> bool:
    """Whether an op sums over a factor that two operands share, as a product does.

    The product with a whole weight is not split, or that weight's gradient would have to be summed.
    """
    if not (found := applicable_rule(node)) or not node.outputs:
        return False
    terms = ["".join(term) for term in found[1].operands]
    return any(sum(factor in term for term in terms) > 1 for factor in found[1].reduced[0])
