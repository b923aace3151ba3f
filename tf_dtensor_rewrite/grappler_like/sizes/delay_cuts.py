"""Runs the users of a padded tensor on its padding too, so that they keep their sharding.

A size that depends on data cannot be sharded. `count_bags` gives the bags of a sparse lookup a
fixed number, and cuts off those that TensorFlow would not have made. Here that cut moves later:

    y: [n, 32] = Slice(bags: [8, 32], n)            z: [8, 4] = MatMul(bags, w)
    z: [n, 4] = MatMul(y, w)                  ->    loss = Sum(SelectV2(Range(8) < n, z, 0))
    loss = Sum(z)

Ops are padded as they are for a TPU, by `pad_sizes.py`. One that cannot be gets its operands cut,
and its results are padded again for their users. So only that op runs on whole tensors.
"""

import contextlib
from collections.abc import Mapping, Sequence

from tf_dtensor_rewrite.collectives.block import lengthen
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.simplify.count_bags import CUT, cut_padding, same_rows
from tf_dtensor_rewrite.grappler_like.simplify.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.tables import maker
from tf_dtensor_rewrite.grappler_like.sizes.analysis import Analysis
from tf_dtensor_rewrite.grappler_like.sizes.facts import Guards
from tf_dtensor_rewrite.grappler_like.sizes.infer_sizes import infer_own_sizes
from tf_dtensor_rewrite.grappler_like.sizes.pad_sizes import Padder
from tf_dtensor_rewrite.grappler_like.sizes.padding import Padding, require
from tf_dtensor_rewrite.layouts.sizes import Size, Symbol
from tf_dtensor_rewrite.rules.segments import zero_after


def delay_cuts(graph: Graph) -> Graph:
    """Returns a new graph, or the same one if it has no cut to move."""
    if _cuts(graph):
        with contextlib.suppress(UnsupportedError):  # Some op's shape cannot be followed.
            return _delayed(graph.copy())
    return graph


def _delayed(graph: Graph) -> Graph:
    arguments = {param: param.symbolic for param in graph.params}
    _name_counts(graph)
    _equate_counts(graph)
    _name_counts(fold_constants(prune(graph)))
    counts = {cut: _count(cut) for cut in _cuts(graph)}
    _Delay(infer_own_sizes(graph), counts).rewrite()
    for each in (graph, *(region for node in graph.walk() for region in node.regions)):
        for value in (*each.params, *(value for node in each.nodes for value in node.outputs)):
            value.symbolic, value.symbol = arguments.get(value), None
    return prune(fold_constants(graph))


def _cuts(graph: Graph) -> list[Node]:
    """The cuts that `count_bags` has made, unless their count has turned out to be a constant."""
    return [node for node in graph.nodes if CUT in node.attrs and maker(node.inputs[2], "Pack")]


def _count(cut: Node) -> Value:
    """The number of rows that a cut keeps."""
    pack = cut.inputs[2].node
    assert pack is not None
    return pack.inputs[0]


def _name_counts(graph: Graph) -> None:
    """Gives each count a symbol. The program computes its value, so ops may be padded along it."""
    for value in (value for node in graph.nodes for value in node.outputs):
        value.symbol = None
    for index, cut in enumerate(_cuts(graph)):
        _count(cut).symbol = Symbol(f"bags{index}", cut.inputs[0].sizes[0] or 2, is_given=True)


def _equate_counts(graph: Graph) -> None:
    """Uses what a concatenation, a stack or a sum requires of the counts of its operands.

    Two lookups that are concatenated then share one count. One that is concatenated with something
    of the batch's full size needs no cut. Either requirement is checked before the bags are made.
    """
    facts = Analysis(graph, Guards(may_assume=False)).facts

    def rows(value: Value) -> int | Size | None:
        return next(iter(facts[value].shape or ()), None)

    equal: dict[int | Size | None, set[int | Size | None]] = {}
    for node in graph.nodes:
        sizes = set(map(rows, same_rows(node))) - {None}
        merged = sizes.union(*(equal.get(size, ()) for size in sizes))
        equal |= dict.fromkeys(merged, merged)
    cuts = {cut.inputs[0].node: cut for cut in _cuts(graph)}
    firsts: dict[int | Size | None, Node] = {}
    uncut: set[Node] = set()

    def visit(b: Builder, node: Node) -> Sequence[Value] | None:
        if node in uncut:
            return node.inputs[:1]
        if (cut := cuts.get(node)) is None or not (sizes := equal.get(rows(cut.output))):
            return None
        count, first = _count(cut), firsts.get(rows(cut.output))
        if rows(node.output) in sizes:
            _require_equal(b, node, count, node.inputs[-1])
            uncut.add(cut)
        elif first and rows(first.inputs[0]) == rows(node.output):
            _require_equal(b, node, count, _count(first))
            cut.inputs[2] = b.Pack([_count(first), *[-1] * (node.output.rank - 1)])
        else:
            firsts.update(dict.fromkeys(sizes, cut))
        return None

    rewrite_nodes(graph, visit, regions=False)


def _require_equal(b: Builder, segment_op: Node, count: Value, wanted: Value) -> None:
    """Makes the op raise the error of a concatenation unless two numbers of rows are equal."""
    both = b.concat([b.Fill(b.Pack([rows, 1]), 0.0) for rows in (count, wanted)], 1)
    segments = segment_op.inputs[-2]
    segment_op.inputs[-2] = b.AddV2(segments, b.cast(zero_after(b, both), segments.dtype))


class _Delay:
    """Gives each value whose sizes depend on counts a padded form, where its op can make one."""

    def __init__(self, graph: Graph, counts: Mapping[Node, Value]) -> None:
        self._graph, self._counts = graph, counts
        self._facts = Analysis(graph, Guards(may_assume=False)).facts
        self._capacities: dict[str, int | Size] = {}
        self._padding = Padding(self._capacities)
        self._scalars: dict[Symbol, Value] = {}
        self._padded: dict[Value, Value] = {}

    def rewrite(self) -> None:
        rewrite_nodes(self._graph, self._visit, regions=False)

    def _visit(self, b: Builder, node: Node) -> Sequence[Value] | None:
        b.symbols = self._scalars
        if node in self._counts:
            self._note_cut(node)
            return None
        values = [value for value in (*node.inputs, *node.outputs) if not value.is_static]
        if not values or not all(map(self._is_counted, values)) or effect(node) > Effect.DRAW:
            return None
        inputs = [self._padded_form(b, value) for value in node.inputs]
        # What an op that cannot be padded has built so far is pruned. A Size is no number, so an
        # op that computes with a bound that varies raises a TypeError.
        with contextlib.suppress(UnsupportedError, TypeError):
            padder = Padder(b, self._padding, Guards(may_assume=False), self._facts)
            outputs = padder.node(node, inputs)
            require(all(map(self._padding.has_items_first, node.outputs)), node.op)
            return [self._cut(b, old, new) for old, new in zip(node.outputs, outputs)]
        return None

    def _note_cut(self, cut: Node) -> None:
        bags, count = cut.inputs[0], self._counts[cut]
        assert count.symbol is not None and bags.node is not None
        capacity = bags.sizes[0]
        if capacity is None:
            bound = Symbol(f"most_{count.symbol.name}", count.symbol.example)
            self._scalars.setdefault(bound, bags.node.inputs[-1])
            capacity = Size.of(bound)
        self._scalars[count.symbol] = count
        if self._capacities.setdefault(count.symbol.name, capacity) == capacity:
            self._padded[cut.output] = bags

    def _is_counted(self, value: Value) -> bool:
        """Whether all that is unknown of a value's shape follows from the counts."""
        if value.shape is None or value.is_handle or None in value.dims:
            return False
        sizes = [size for size in value.dims if isinstance(size, Size)]
        return all(symbol.name in self._capacities for size in sizes for symbol in size.symbols)

    def _padded_form(self, b: Builder, value: Value) -> Value:
        if value.is_static or value in self._padded:
            return self._padded.get(value, value)
        padded, shape = value, self._padding.shape(value)
        for dim, size in enumerate(value.dims):
            if isinstance(size, Size):
                padded = lengthen(b, padded, dim, b.size(shape[dim] - size))
        return self._padded.setdefault(value, b.Reshape(padded, b.Pack(list(map(b.size, shape)))))

    def _cut(self, b: Builder, old: Value, padded: Value) -> Value:
        """What stands for a result: its real items, for any user that cannot be padded."""
        real = padded
        if not old.is_static:
            real = cut_padding(
                b, padded, [b.size(n) if isinstance(n, Size) else -1 for n in old.dims]
            )
            real.symbolic, self._padded[real] = old.symbolic, padded
        self._facts[real] = self._facts[old]
        return real
