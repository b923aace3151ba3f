"""Gives the unknown sizes of a model's inputs symbols, so that they can be sharded.

A signature does not say which of them are equal. So each starts with a symbol of its own, and two
become one where an op pairs their items. The converted model checks that on each request.

    ids: [n0, n1]; mask: [n2, n3]; Mul(Cast(ids), mask)      ->      ids, mask: [n0, n1]
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

from tf_dtensor_rewrite.cli.model import Source
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, pinned_layout
from tf_dtensor_rewrite.graph.components import components
from tf_dtensor_rewrite.grappler_like.sizes.facts import Guards
from tf_dtensor_rewrite.grappler_like.sizes.infer_sizes import infer_sizes
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.layouts.sizes import Size, Symbol
from tf_dtensor_rewrite.rules import rule_for

_EXAMPLE = 32
"""Layouts are chosen as if each unknown size were this."""


def shards_unknown_size(graph: Graph, sources: Sequence[Source]) -> bool:
    """Whether a flag or an annotation asks for that."""
    asked = [(source.layout, source.value.shape) for source in sources]
    asked += [(pinned_layout(n), n.output.shape) for n in graph.walk() if n.op in ANNOTATIONS]
    return any(_shards_none(layout, shape) for layout, shape in asked)


def _shards_none(layout: Layout | None, shape: Shape | None) -> bool:
    return any(axes and n is None for axes, n in zip(layout.dims if layout else (), shape or ()))


def with_symbols(graph: Graph, sources: Sequence[Source]) -> Graph:
    """The simplified graph in terms of symbols. The inputs among the sources get theirs too."""
    names = map("n{}".format, itertools.count())
    inputs = [s.value for s in sources if s.kind == "input" and None in s.value.sizes]
    for value in inputs:
        value.symbolic = tuple(
            Size.of(Symbol(next(names), _EXAMPLE, is_given=True)) if size is None else size
            for size in value.sizes
        )
    while True:
        trial = graph.copy()
        for param, source in zip(trial.params, sources):
            param.symbolic, param.layout = source.value.symbolic, source.layout
        sizes = list(dict.fromkeys(n for v in inputs for n in v.dims if isinstance(n, Size)))
        symbols = [symbol for size in sizes for symbol in size.symbols]
        trial = infer_sizes(trial, symbols, Guards(may_assume=False))
        pairs = [group for node in trial.walk() for group in _paired(node, sizes)]
        if not pairs:
            return trial
        first = {n: min(group, key=sizes.index) for group in components(pairs) for n in group}
        for value in inputs:
            value.symbolic = tuple(first.get(size, size) for size in value.dims)


def _paired(node: Node, sizes: Sequence[Size]) -> Iterator[list[Size]]:
    """The groups of those sizes that are one factor of an op's operands."""
    if (found := rule_for(node)) is None:
        return
    rule, factors = found
    by_factor = collections.defaultdict(list)
    for term, value in zip(factors.operands, node.inputs):
        for factor, size in zip(term, value.dims):
            if factor and factor not in rule.whole and size in sizes:
                by_factor[factor].append(size)
    yield from (group for group in by_factor.values() if len(set(group)) > 1)
