"""Frees the values that a forward pass saves for its backward pass, cheapest first.

    h = MatMul(x, w); a = Gelu(h); ...; dw = MatMul(a, dy)
    ->  h = MatMul(x, w); a = Gelu(h); ...; dw = MatMul(Gelu(h), dy)

The pass knows nothing of gradients. It finds the *turn*, which is where the most bytes have been
used and will be used again. A value that is made before the turn and read after it is *saved*.
There are two ways to save less, and each has a price in seconds for every byte that it frees:

- Make the value again when it is needed. Ops with effects are never repeated, and neither are those
  whose results cross from one segment into the next (`segments.py`).
- If several devices hold the same value, let each keep a part, and gather it when it is needed.

The caller says what share of these options to take. A small share repeats only elementwise ops, a
larger one the products too, and the last to go are chunked ops such as attention. Each repeated op
has a control edge, or TensorFlow would run it at once.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Set

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.flops import is_product
from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import ON_EACH_DEVICE, RECOMPUTED, effect
from tf_dtensor_rewrite.grappler_like.in_time.segments import choose_cuts
from tf_dtensor_rewrite.grappler_like.schedule.weights import Weights
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Axes

_SMALL_BYTES = 1 << 12
"""A smaller value is not worth a collective."""


def recompute(graph: Graph, share: float) -> Graph:
    """Takes a share, from 0 to 1, of the options in a per-device program and its regions."""
    for node in graph.nodes:
        for region in () if ON_EACH_DEVICE in node.attrs else node.regions:
            recompute(region, share)
    done: set[Node] = set()  # A step may have several forward and backward passes, as a GAN's has.
    while share and graph.nodes and (forward := _Forward(graph)).saved:
        turn = graph.nodes[forward.turn]
        if turn in done:
            break
        others = set(graph.nodes).difference(forward.span())
        options = forward.options()
        taken = options[: round(share * len(options))]
        repeatable = forward.worth_repeating({each for each in taken if isinstance(each, Node)})
        _Rewrite(repeatable, {each for each in taken if isinstance(each, Value)}).apply(forward)
        done.update(set(prune(graph).nodes) - others)
    return graph


class _Forward:
    """The ops before the turn.

    Attributes:
        saved: Their results that ops after the turn read, but for those of the last segment.
        crossing: The values that cross from one segment into another.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self._weights = graph, Weights.of(graph)
        self._reads: dict[Value, list[int]] = {}
        for place, node in enumerate(graph.nodes):
            for value in filter(_is_tensor, node.inputs):
                self._reads.setdefault(value, []).append(place)
        spans = [(v, reads[0] + 1, reads[-1]) for v, reads in self._reads.items()]
        held = self._bytes_by_place(spans)
        self.turn = held.index(max(held))
        self.nodes = graph.nodes[: self.turn]

        read_late = {value for value, reads in self._reads.items() if reads[-1] >= self.turn}
        read_late.difference_update(graph.results)  # These are kept anyway.
        saved = [read_late.intersection(node.outputs) for node in self.nodes]
        spans = [
            (value, place + 1, reads[early - 1])
            for place, node in enumerate(self.nodes)
            for value in node.outputs
            if (early := bisect.bisect_left(reads := self._reads.get(value, []), self.turn))
        ]
        sizes = [sum(value.nbytes for value in each) for each in saved]
        cuts = choose_cuts(self._bytes_by_place(spans)[: self.turn], sizes) if any(sizes) else [0]
        self.crossing = {
            value
            for value, first, last in spans
            if bisect.bisect_left(cuts, first) < bisect.bisect_right(cuts, last)
            and value not in self._weights.values
        }
        # The last segment is needed again at once, so nothing would be gained there.
        self.nodes = self.nodes[: cuts[-1]]
        self.saved = {value for each in saved[: cuts[-1]] for value in each}

    def _bytes_by_place(self, spans: Iterable[tuple[Value, int, int]]) -> list[int]:
        """For each op, the bytes of the activations whose span of places includes it."""
        changes = [0] * (len(self.graph.nodes) + 1)
        for value, first, last in spans:
            if value not in self._weights.values and first <= last:
                changes[first] += value.nbytes
                changes[last + 1] -= value.nbytes
        return list(itertools.accumulate(changes))

    def span(self) -> list[Node]:
        """The ops from the first that reads a saved value to the last."""
        places = [place for value in self.saved for place in self._reads[value]]
        return self.graph.nodes[min(*places, self.turn) : max(places) + 1]

    def options(self) -> list[Node | Value]:
        """The ops that could be repeated and the values that could be sharded, cheapest first."""
        hardware, devices = Hardware(latency=0), Devices(self.graph.meshes())
        prices: dict[Node | Value, float] = {}
        for node in self.nodes:
            if self._is_repeatable(node):
                seconds = hardware.graph_seconds(Graph(nodes=[node]), devices)
                made = [value for value in node.outputs if value in self._reads]
                prices[node] = seconds / max(1, sum(value.nbytes for value in made))
            for value in node.outputs:
                found = None if value in self._weights.values else _spare_axes(value)
                if found and value.layout:
                    prices[value] = hardware.transfer_seconds(value.layout.mesh, found[0], 1)
        return sorted(prices, key=prices.__getitem__)

    def _is_repeatable(self, node: Node) -> bool:
        if effect(node) or node.once or node.op == "Const" or node in self._weights.gather_of:
            return False
        is_plain = all(v.is_static and not v.is_handle for v in (*node.inputs, *node.outputs))
        is_here = all(v.node is None or v.node.mesh == node.mesh for v in node.inputs)
        return is_plain and is_here and self.crossing.isdisjoint(node.outputs)

    def worth_repeating(self, allowed: Set[Node]) -> set[Node]:
        """Leaves out the ops whose operands would take more memory than their results."""
        extra: dict[Value, int] = {}  # The bytes to be kept only so that a value can be had.
        found, kept = set(), self.saved | self.crossing | self._weights.values
        for node in self.nodes:
            needed = sum(extra.get(value, 0) for value in set(node.inputs))
            if node in allowed and needed <= sum(value.nbytes for value in node.outputs):
                found.add(node)
                extra |= dict.fromkeys(node.outputs, needed)
                continue
            for value in filter(_is_tensor, node.outputs):
                extra[value] = 0 if value in kept else value.nbytes
        return found


def _is_tensor(value: Value) -> bool:
    return value.node is not None and value.const is None and not value.is_handle


def _spare_axes(value: Value) -> tuple[Axes, int] | None:
    """The axes along which devices hold the same block, and a dimension that they could divide.

    It is not the first, since TensorFlow's slice of that would keep the whole buffer alive.
    """
    layout = value.layout
    if layout is None or layout.pending or not value.is_static or not _is_tensor(value):
        return None
    mesh = layout.mesh
    axes = tuple(axis for axis, size in mesh.axes.items() if size > 1 and axis not in layout.axes)
    dims = [dim for dim, size in enumerate(value.sizes) if dim and size % mesh.count(axes) == 0]
    return (axes, dims[0]) if axes and dims and value.nbytes >= _SMALL_BYTES else None


class _Rewrite:
    """Gives the ops after the turn new copies of what they read, each just before its first use."""

    def __init__(self, repeatable: Set[Node], shardable: Set[Value]) -> None:
        self._repeatable, self._shardable = repeatable, shardable
        self._copies: dict[Value, Value] = {}
        self._scatters: dict[Node, list[Node]] = {}

    def apply(self, forward: _Forward) -> None:
        graph, b = forward.graph, Builder()
        places = {node: place for place, node in enumerate(graph.nodes)}
        latest = graph.nodes[forward.turn - 1]
        for node in graph.nodes[forward.turn :]:
            for missing in sorted(self._missing(node.inputs), key=places.__getitem__):
                self._repeat(b, missing, latest)
            node.inputs = [self._copy(b, value, latest) for value in node.inputs]
            b.nodes.append(node)
            if node.outputs and (node.regions or is_product(node)):
                latest = node
        before = graph.nodes[: forward.turn]
        graph.nodes = [each for n in before for each in (n, *self._scatters.get(n, ()))] + b.nodes

    def _missing(self, values: Iterable[Value]) -> set[Node]:
        """The ops that have yet to be repeated for these values."""
        found, stack = set(), list(values)
        while stack:
            value = stack.pop()
            node = None if value in self._copies else value.node
            if node and node in self._repeatable and node not in found:
                found.add(node)
                stack += node.inputs
        return found

    def _repeat(self, b: Builder, node: Node, latest: Node) -> None:
        inputs = [self._copy(b, value, latest) for value in node.inputs]
        outputs = [dataclasses.replace(value) for value in node.outputs]
        regions = tuple(region.copy() for region in node.regions)
        copy = b.at(node).add(node.op, inputs, node.attrs | {RECOMPUTED: True}, outputs, regions)
        copy.controls = (latest,) if inputs == node.inputs else ()
        self._copies.update(zip(node.outputs, outputs))

    def _copy(self, b: Builder, value: Value, latest: Node) -> Value:
        if value in self._shardable and value not in self._copies:
            self._copies[value] = self._gathered(b, value, latest)
        return self._copies.get(value, value)

    def _gathered(self, b: Builder, value: Value, latest: Node) -> Value:
        maker, layout, spare = value.node, value.layout, _spare_axes(value)
        assert maker and layout and spare
        (axes, dim), early = spare, Builder(self._scatters.setdefault(maker, [])).at(maker)
        early.mesh, b.at(maker).mesh = layout.mesh, layout.mesh
        part = abstract.move_axes(early, value, layout, axes, None, dim)
        part.layout = layout.with_dim(dim, layout.dims[dim] + axes)
        whole = abstract.move_axes(b, part, part.layout, axes, dim, None)
        whole.layout, b.nodes[-1].controls = layout, (latest,)
        abstract.explain(b.nodes[-1:], "it was kept in parts, to fit the memory limit")
        return whole
