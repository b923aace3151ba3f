"""Improves the best plan by small changes, each judged on the plan that the pipeline makes of it.

The solver prices a plan that it could lay out op by op. The pipeline sees only the parameters'
layouts, shares reshards and merges small reductions, so a neighbour is sometimes better.
"""

import collections
from collections.abc import Iterator, Mapping

from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.search.judge import Judge
from tf_dtensor_rewrite.search.uniform import can_split, spread

_EFFORT = 25_000
"""How many ops may be lowered in all."""


def polish(judge: Judge, params: Mapping[int, Value]) -> None:
    allowed = len(judge.verdicts) + _EFFORT // (sum(1 for _ in judge.graph.walk()) + 50)
    before = None
    while judge.best and judge.best[0] is not before:
        before = judge.best[0]
        for change in _changes(before.layouts, params, judge):
            if len(judge.verdicts) >= allowed:
                return
            judge.consider({**judge.best[0].layouts, **change})


def _changes(
    layouts: Mapping[int, Layout], params: Mapping[int, Value], judge: Judge
) -> Iterator[dict[int, Layout]]:
    """Tensors of one shape and layout change together, as a weight and its slots must."""
    groups = collections.defaultdict(list)
    for index, value in params.items():
        groups[value.sizes, layouts[index]].append(index)
    by_size = sorted(groups, key=lambda key: params[groups[key][0]].size)
    mesh, config = judge.mesh, judge.config
    yield {i: layouts[i].whole() for i, value in params.items() if value.rank == 1}
    smaller: dict[int, Layout] = {}
    for shape, layout in by_size:
        yield (whole := dict.fromkeys(groups[shape, layout], layout.whole()))
        yield (smaller := smaller | whole)
    for shape, layout in reversed(by_size):
        for dim in range(len(shape)):
            yield dict.fromkeys(groups[shape, layout], spread(shape, mesh, config, [dim]))
    for shape, layout in reversed(by_size):
        for axis in (axis for axis, size in mesh.axes.items() if size > 1):
            rest = Layout.of(mesh, [tuple(a for a in axes if a != axis) for axes in layout.dims])
            yield dict.fromkeys(groups[shape, layout], rest)
            for dim, axes in enumerate(rest.dims):
                if can_split(shape[dim], mesh, (*axes, axis), config):
                    yield dict.fromkeys(groups[shape, layout], rest.with_dim(dim, (*axes, axis)))
