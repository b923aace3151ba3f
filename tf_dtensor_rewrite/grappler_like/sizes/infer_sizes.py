"""Gives every unknown size of a simplified graph a `Size`, and folds what follows from those.

    x: [n0, n1, 8]; y = Reshape(x, [-1, 8])                 ->      y: [n0*n1, 8]
    axes = BroadcastGradientArgs(Shape(y), Shape(bias))     ->      axes = [0]

The graph gains a scalar parameter for each given symbol, before its others. Shapes are computed
from those, and so is the padding of a dimension that is sharded.
"""

import functools
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, ops, rewrite_nodes
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.sizes.analysis import Analysis
from tf_dtensor_rewrite.grappler_like.sizes.facts import Facts, Guards
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, Symbol, granules, quotient, static_shape

_SHAPE_ONLY = frozenset({"Reshape", "BroadcastTo", "EnsureShape", "Tile"})


def infer_sizes(graph: Graph, symbols: Sequence[Symbol], guards: Guards) -> Graph:
    """Rewrites a graph whose parameters have their `symbolic` shapes, in terms of `symbols`."""
    scalars = [Value(tf.int32, (), name=symbol.name, symbol=symbol) for symbol in symbols]
    graph.params = scalars + graph.params
    return prune(_Rewriter(graph, guards, ()).rewrite(graph))


def infer_own_sizes(graph: Graph) -> Graph:
    """The same for a graph that computes the values of its symbols, and may assume nothing."""
    return prune(_Rewriter(graph, Guards(may_assume=False), ()).rewrite(graph))


def infer_sizes_of_parts(graph: Graph, whole: Node) -> Graph:
    """The same for the small graph that an op is decomposed into."""
    if not any(value.symbolic for value in (*whole.inputs, *whole.outputs)):
        return graph
    return _Rewriter(graph, Guards(may_assume=False), whole.outputs).rewrite(graph)


class _Rewriter:
    """Writes the facts into the graph.

    Args:
        outside: Values of another graph, whose granules this one must keep to.
    """

    def __init__(self, graph: Graph, guards: Guards, outside: Iterable[Value]) -> None:
        self._facts = Analysis(graph, guards).facts
        known = [size for value in (*graph.params, *outside) for size in value.dims]
        self._granular = {size + 0: size for size in known if isinstance(size, Size)}

    def rewrite(self, graph: Graph) -> Graph:
        for param in graph.params:
            self._write(param)
        scalars = {param.symbol: param for param in graph.params if param.symbol}
        return rewrite_nodes(graph, functools.partial(self._visit, scalars), regions=False)

    def _visit(self, scalars: dict[Symbol, Value], b: Builder, node: Node) -> list[Value] | None:
        for region in node.regions:
            self.rewrite(region)
        if node.op == "Reshape":
            self._choose_granules(self._shape(node.inputs[0]), self._shape(node.output))
        for value in node.outputs:
            self._write(value)
        if node.op == "Const" or node.regions or ops.effect(node) or not node.outputs:
            return None
        b.symbols = scalars
        if all(value.const is not None for value in node.outputs):
            return [b.const(value.const, value.dtype) for value in node.outputs]
        if node.op in ("Shape", "Size") and scalars and (built := self._from_symbols(b, node)):
            return [built]
        if self._changes_nothing(node):
            return node.inputs[:1]
        return self._whole_where_uncut(b, node) if node.op == "Slice" else None

    def _shape(self, value: Value) -> Shape:
        return self._facts.get(value, Facts.of(value)).shape or ()

    def _write(self, value: Value) -> None:
        facts = self._facts[value]
        if value.is_handle or facts.shape is None:
            return
        known = facts.as_operand(value)
        value.shape, value.const, value.partial = known.shape, known.const, known.partial
        if not value.is_static:
            value.symbolic = tuple(
                self._granular.setdefault(size, size) if isinstance(size, Size) else size
                for size in facts.shape
            )

    def _choose_granules(self, before: Shape, after: Shape) -> None:
        """A size that first appears as a merger of dimensions keeps the first one's blocks."""
        before = tuple(size for size in before if size != 1)
        for start, size in _by_running_product(after).items():
            major = _by_running_product(before).get(start)
            if isinstance(size, Size) and major:
                granule = quotient(size, granules(self._granular.get(major, major)))
                self._granular.setdefault(size, Size(size.terms, granule or 1))

    def _from_symbols(self, b: Builder, node: Node) -> Value | None:
        """A shape that does not wait for its tensor, nor for the sum that may be pending in it."""
        facts = self._facts[node.output]
        entries = facts.entries or (None,)
        if not all(isinstance(n, int) or (n is not None and n.is_given) for n in entries):
            return None
        sizes = [b.cast(b.size(size), node.output.dtype) for size in entries]
        built = b.Pack(sizes) if node.op == "Shape" else sizes[0]
        self._facts[built] = facts
        return built  # type: ignore[no-any-return]

    def _changes_nothing(self, node: Node) -> bool:
        if node.op == "Sum":
            return node.inputs[1].shape == (0,)
        if node.op not in _SHAPE_ONLY or node.output.shape is None:
            return False
        x = node.inputs[0]
        return x.shape is not None and None not in x.dims and x.dims == node.output.dims

    def _whole_where_uncut(self, b: Builder, node: Node) -> list[Value] | None:
        """A Slice with -1 for each dimension that it leaves alone, so that its rule can tell."""
        x, begin, counts = node.inputs
        if x.shape is None or x.rank != node.output.rank or None in x.dims:
            return None
        sizes = [-1 if a == c else c for a, c in zip(x.dims, node.output.dims)]
        if sizes == counts.tolist() or -1 not in sizes:
            return None
        given = b.Unpack(counts, num=x.rank)
        entries = [old if n is None else n for n, old in zip(static_shape(sizes), given)]
        node.inputs = [x, begin, b.Pack(entries, T=counts.dtype)]
        return None


def _by_running_product(shape: Shape) -> dict[int | Size, int | Size]:
    """Each size that is not 1, by the product of those before it."""
    found: dict[int | Size, int | Size] = {}
    product: int | Size = 1
    for size in shape:
        if size is None:
            break
        if size != 1:
            found[product] = size
        product = product * size
    return found
