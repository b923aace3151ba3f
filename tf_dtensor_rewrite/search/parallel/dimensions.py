"""Finds the dimensions of a model, such as one layer's heads, and what sharding each would move.

The rule of an op says which dimensions of its operands and results are the same factor. Following
those links through the graph joins them into the dimensions that a person would name:

    h = MatMul(x, up)      x: [batch, width]      up: [width, hidden]
    a = Relu(h)
    y = MatMul(a, down)    y: [batch, out]        down: [hidden, out]

Here "hidden" is the second dimension of `up`, `h` and `a`, and the first of `down`. Sharding it
divides both weights. It moves `y`, which becomes a partial sum, and in the backward pass the
gradient of `x`, which does too. A tensor also moves where an op needs the dimension whole.
"""

import collections
import dataclasses
import statistics
from collections.abc import Collection, Iterable, Iterator

from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.components import components
from tf_dtensor_rewrite.graph.ops import GATHERS, PRODUCTS
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule

_Place = tuple[Value, int]
"""One dimension of one value."""


@dataclasses.dataclass(eq=False)
class Dimension:
    """A dimension of a model that can be sharded, and that some weight has.

    Attributes:
        weights: Where each weight has it.
        ops: The ops that it would divide. One axis cannot divide an op in two ways.
        moved: The values that would take a collective.
        counts_experts: Whether it runs over matrices of which each gets inputs of its own.
    """

    weights: dict[Value, int]
    ops: set[Node]
    moved: set[Value]
    counts_experts: bool

    @property
    def divided_items(self) -> int:
        """The size of its matrices. Each counts as their median, so that one cannot decide."""
        sizes = [weight.size for weight in self.weights if weight.rank > 1]
        return len(sizes) * statistics.median_low(sizes or [0])

    @property
    def is_thin(self) -> bool:
        """Whether its matrices, side by side, are at most a quarter as wide as they are long.

        A router is thin, and so is a classifier with a few outputs. Sharding one would move as
        much as sharding a square matrix does, and save little.
        """
        matrices = {weight: dim for weight, dim in self.weights.items() if weight.rank > 1}
        others = [n for w, dim in matrices.items() for d, n in enumerate(w.sizes) if d != dim]
        return 4 * sum(weight.size for weight in matrices) <= max(others, default=0) ** 2

    @property
    def moved_items(self) -> int:
        return sum(value.size for value in self.moved)


@dataclasses.dataclass(frozen=True)
class _Link:
    """The places of one factor in one op, and the values that move if it is sharded there.

    Attributes:
        divides_work: Whether the op works on the batch, and would do so in blocks.
    """

    node: Node
    places: list[_Place]
    moved: list[Value] = dataclasses.field(default_factory=list)
    divides_work: bool = False
    counts_experts: bool = False


class Usage:
    """How a graph uses its weights, for a group of `count` devices that is to share them."""

    def __init__(
        self, graph: Graph, weights: Collection[Value], inputs: Collection[Value], count: int
    ) -> None:
        self._weights, self._inputs, self._count = weights, set(inputs), count
        self._flow = _Flow(_downstream(graph, weights), _downstream(graph, inputs))
        self._links = [link for node in graph.walk() for link in _links(node, self._flow, count)]

    def dimensions(self) -> list[Dimension]:
        """The dimensions of the weights that can be sharded, in the order of their use.

        Those of the inputs, such as the sequence, are left out: they belong to data parallelism.
        So are those that would divide no work, such as the rows of a table of positions.
        """
        groups = components(link.places for link in self._links)
        number_of = {place: number for number, group in enumerate(groups) for place in group}
        by_group = collections.defaultdict(list)
        for link in self._links:
            by_group[number_of[link.places[0]]].append(link)
        found = (self._dimension(places, by_group[n]) for n, places in enumerate(groups))
        return list(filter(None, found))

    def _dimension(self, places: list[_Place], links: list[_Link]) -> Dimension | None:
        values = {value for value, _ in places}
        held = {value: dim for value, dim in places if value in self._weights}
        has_room = all((value.sizes[dim] or 0) >= self._count for value, dim in held.items())
        is_unambiguous = len(values) == len(places)  # Not so in `x + x @ w`.
        is_useful = any(link.divides_work for link in links) and self._inputs.isdisjoint(values)
        if not (held and has_room and is_unambiguous and is_useful):
            return None
        moved = {value for link in links for value in link.moved}
        is_experts = any(link.counts_experts for link in links)
        return Dimension(held, {link.node for link in links}, moved, is_experts)

    def input_features(self) -> dict[Value, int]:
        """For each kernel, the dimension that its product with the batch sums over."""
        from_inputs = self._flow.from_inputs
        summed = {
            place
            for link in self._links
            if link.divides_work and not any(v in link.node.outputs for v, _ in link.places)
            for place in link.places
        }
        # A kernel may be cast or reshaped on its way to the product.
        steps = (link for link in self._links if link.node.op not in PRODUCTS)
        ways = ([p for p in link.places if p[0] not in from_inputs] for link in steps)
        groups = (group for group in components(ways) if not summed.isdisjoint(group))
        return {value: dim for group in groups for value, dim in group if value in self._weights}


@dataclasses.dataclass(frozen=True)
class _Flow:
    """The values that depend on the weights, and those that depend on the inputs."""

    from_weights: set[Value]
    from_inputs: set[Value]

    def has_gradient(self, value: Value) -> bool:
        return value in self.from_weights and value.dtype.is_floating

    def is_stack_of_matrices(self, value: Value) -> bool:
        return value.rank > 2 and value in self.from_weights and value not in self.from_inputs


def _downstream(graph: Graph, sources: Iterable[Value]) -> set[Value]:
    reached = set(sources)
    for node in graph.nodes:
        count = -1
        while node.regions and count != len(reached):  # A loop's carries feed one another.
            count = len(reached)
            for channel in node.channels():
                reached.update(() if reached.isdisjoint(channel) else channel)
            for region in node.regions:
                reached |= _downstream(region, reached.intersection(region.params))
        if not node.regions and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _links(node: Node, flow: _Flow, count: int) -> Iterator[_Link]:
    if node.regions or node.op in ANNOTATIONS or node.op == "IdentityN":
        for values in node.channels():
            for dim in range(min(value.rank for value in values)):
                yield _Link(node, [(value, dim) for value in values])
        return
    values, by_factor = node.inputs + node.outputs, _places_by_factor(node, count)
    is_on_batch = not flow.from_inputs.isdisjoint(node.inputs)
    for places in by_factor:
        having = [value for value, _ in places]
        moved = [result for result in node.outputs if result not in having]
        if len(moved) < len(node.outputs):
            moved += [v for v in node.inputs if v not in having and flow.has_gradient(v)]
        yield _Link(node, places, moved, is_on_batch, _counts_experts(node, places, flow))
    shardable = {place for places in by_factor for place in places}
    for value in values if node.inputs else ():
        for dim in range(value.rank):
            if (value, dim) not in shardable:
                yield _Link(node, [(value, dim)], [value])


def _places_by_factor(node: Node, count: int) -> list[list[_Place]]:
    """For each factor that `count` devices could share, the dimensions that it leads.

    A reshape from [12, 64] to [768] keeps its blocks only if the devices divide the 12.
    """
    if (found := applicable_rule(node)) is None:
        return []
    factors, places = found[1], collections.defaultdict(list)
    uneven = {dim[0] for dim in factors.compounds if factors.sizes.get(dim[0], 1) % count}
    for value, term in zip(node.inputs + node.outputs, factors.operands + factors.results):
        for dim, letters in enumerate(term):
            if letters and letters[0] in factors.sizes and letters[0] not in uneven:
                places[letters[0]].append((value, dim))
    minor = {letter for dim in factors.compounds for letter in dim[1:]}
    return [each for letter, each in places.items() if letter not in minor]


def _counts_experts(node: Node, places: list[_Place], flow: _Flow) -> bool:
    """Whether an op pairs each matrix of a stack with its own inputs, or picks some by index."""
    stacks = [place for place in places if flow.is_stack_of_matrices(place[0])]
    if node.op in GATHERS:
        return places == stacks == [(node.inputs[0], 0)] and node.inputs[1] in flow.from_inputs
    return node.op in PRODUCTS and len(places) == 3 and len(stacks) == 1
