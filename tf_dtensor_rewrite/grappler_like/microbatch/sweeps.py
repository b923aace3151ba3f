"""Finds the batch of a step, and the ops that can take it one micro-batch at a time.

The batch is the factor along the first dimension of an argument. A *sweep* is a set of ops that
have this factor and pass micro-batches straight to one another, so that one loop can run them. An
op that needs a sum over the batch, or all its rows at once, must wait for a later sweep:

    count = Sum(mask)                   before the loops: it is cheap, and needs only the arguments
    h = MatMul(x, w); mean = Mean(h)    sweep 1, which keeps all of h
    y = MatMul(Sub(h, mean), v)         sweep 2
    loss = Sum(Mul(y, mask))            sweep 2
    AssignAdd(total, Div(loss, count))  after the loops

Without the mean, which is batch normalisation's, the forward and the backward pass are one sweep.
"""

import dataclasses
from collections.abc import Iterator, Sequence, Set

from tf_dtensor_rewrite.cost.flops import flops, is_product
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.effects import effect_edges
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.in_time.factor import Factor, follow_factor, rule_in_time
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import ancestors, descendants

_NO_BATCH = (
    "Config.microbatches splits a step's batch, but no batch was found. It is the first dimension "
    "of a tensor argument. It needs a static size, and some op outside tf.while_loop and tf.cond "
    "must treat its rows apart."
)


class NoBatchError(UnsupportedError):
    """There is nothing to split into micro-batches."""


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The ops of one loop over the micro-batches.

    Attributes:
        stall: The op that needs the whole batch from this sweep before the step can go on, if any.
    """

    nodes: Sequence[Node]
    stall: Node | None


def find_batch(graph: Graph) -> Factor:
    """The factor of the first dimension of some argument, or of a tensor that an iterator gives.

    Weights may be arguments too, and a model's width may run through as many products as its batch
    does. But the width is summed over all the time, so the batch is the one with fewest sweeps.
    """
    fetched = [v for node in graph.nodes if node.op.startswith("Iterator") for v in node.outputs]
    factors: list[Factor] = []
    for value in (*graph.params, *fetched):
        is_known = any(factor.dims.get(value) == 0 for factor in factors)
        if value.rank and not value.is_handle and not is_known:
            factors.append(follow_factor(graph, {value: 0}))
    work = [sum(map(flops, factor.letters)) for factor in factors]
    likely = [f for f, own in zip(factors, work) if f.letters and 2 * own >= max(work)]
    if not likely:
        raise NoBatchError(_NO_BATCH)
    if len(likely) == 1:
        return likely[0]
    return min(likely, key=lambda factor: _Levels(graph, factor, set()).count)


def find_sweeps(graph: Graph, batch: Factor, whole: Set[Node]) -> list[Sweep]:
    """The sweeps in order, given some ops that are known to need the whole batch.

    A sweep without a product is left out, unless the step has none: its operands are there whole
    anyway, and a loop would only slow it down.
    """
    levels = _Levels(graph, batch, whole)
    members: list[list[Node]] = [[] for _ in range(levels.count)]
    for node in graph.nodes:
        if node in levels.split:
            members[levels.of[node] - 1].append(node)
    return [
        Sweep(nodes, levels.stalls.get(level))
        for level, nodes in enumerate(members, 1)
        if not levels.costly.isdisjoint(nodes)
    ]


def _can_split(node: Node, letter: str) -> bool:
    """Not if it has effects, or merges the batch into a dimension as other than the major part.

    A stateful random op may be split if it has no seed, by which its numbers could be known.
    """
    is_unseeded = (
        effect(node) == Effect.DRAW and node.attrs.get("seed") == node.attrs.get("seed2") == 0
    )
    found = rule_in_time(node)
    terms = found[1].operands + found[1].results if found else ()
    return (is_unseeded or not effect(node)) and not any(letter in d[1:] for t in terms for d in t)


def _placing_arguments(graph: Graph) -> set[Node]:
    """The annotations that only move an argument. Labels thus reach their stage once, and whole."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op in ANNOTATIONS and (node.inputs[0].node is None or node.inputs[0].node in found):
            found.add(node)
    return found


class _Levels:
    """Numbers the sweeps from 1.

    Attributes:
        split: The ops that run in a sweep.
        of: The sweep of each of those. For any other op, the last sweep that it needs, or 0.
        costly: The products among them, or if there is none, all.
        stalls: For a sweep, the first op that needs the whole batch from it and holds others up.
    """

    def __init__(self, graph: Graph, batch: Factor, whole: Set[Node]) -> None:
        self.split = {node for node, letter in batch.letters.items() if _can_split(node, letter)}
        self.split -= {*whole, *_placing_arguments(graph)}
        self._ports = batch.ports
        made = (port for node in self.split for port in batch.ports[node][len(node.inputs) :])
        self._made = {value: dim for value, dim in made if dim is not None}
        self.costly = set(filter(is_product, self.split)) or set(self.split)
        results = [value for node in self.costly for value in node.outputs]
        late = self.costly.union(descendants(graph.nodes, results))
        cheap = [node for node in graph.nodes if node not in late]
        needed_whole = [value for node in cheap for value in self._needed_whole(node)]
        self.split.difference_update(ancestors(cheap, needed_whole + self._sums(cheap)))
        self.of: dict[Node, int] = {}
        self.stalls: dict[int, Node] = {}
        self._number(graph.nodes)
        self._delay([node for node in cheap if node in self.split], graph)
        self.count = max((self.of[node] for node in self.split), default=0)

    def _needed_whole(self, node: Node) -> Iterator[Value]:
        """The operands that come from a sweep, but that the op cannot take piece by piece."""
        ports = self._ports[node] if node in self.split else [(v, None) for v in node.inputs]
        for value, dim in ports[: len(node.inputs)]:
            if value.node in self.split and (dim is None or self._made.get(value) != dim):
                yield value

    def _sums(self, nodes: Sequence[Node]) -> list[Value]:
        return [v for n in nodes if n in self.split for v in n.outputs if v not in self._made]

    def _number(self, nodes: Sequence[Node]) -> None:
        """Gives each op the earliest sweep that its operands and its effects allow."""
        edges = effect_edges(nodes)
        causes: dict[Node, Node] = {}  # For an op that follows a sweep, why it has to.
        for node in nodes:
            needs = [*node.needs, *edges.get(node, ())]
            waits = [(self.of[n], causes.get(n)) for n in needs if n not in self.split]
            for value in self._needed_whole(node):
                assert value.node is not None
                waits.append((self.of[value.node], node if value in self._made else value.node))
            level, cause = max(waits, key=lambda wait: wait[0], default=(0, None))
            if cause and node in self.split:
                self.stalls.setdefault(level, cause)
            if node in self.split:
                level = max([level + 1, *(self.of[n] for n in needs if n in self.split)])
            elif cause:
                causes[node] = cause
            self.of[node] = level

    def _delay(self, cheap: Sequence[Node], graph: Graph) -> None:
        """Moves what follows from no product, such as a dropout mask, to its first user's sweep."""
        users = graph.users()
        for node in reversed(cheap):
            own = [user for value in node.outputs for user in users[value]]
            if own and all(user in self.split for user in own):
                is_straight = all(set(node.outputs).isdisjoint(self._needed_whole(u)) for u in own)
                self.of[node] = min(map(self.of.__getitem__, own)) if is_straight else self.of[node]
