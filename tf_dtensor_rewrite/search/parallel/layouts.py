"""Lays out a model's weights for tensor parallelism, expert parallelism and FSDP.

Tensor parallelism takes the model's dimensions in order of how many weights they divide for each
item that they move, and skips one that would divide an op which is divided already. For a
transformer of width w, with a feed-forward layer of 4w and a vocabulary of v, a token moves:

    dimension      divides    moves    taken
    vocabulary     v w        2 w      yes
    feed-forward   8 w^2      2 w      yes: the first kernel by column and the second by row
    heads          4 w^2      2 w      yes
    width          12 w^2     14 w     no: each product is divided already

That is Megatron's layout, found without knowing what a transformer is. FSDP then takes a dimension
that each matrix still has whole.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.search.parallel.dimensions import Dimension, Usage
from tf_dtensor_rewrite.search.parallel.kinds import Kinds

_HARMLESS_PADDING = 0.01
"""The largest dimension is sharded, unless that pads it by more than this and another less."""

_LEFT_WHOLE = 1 / 2
"""Kernels that no chosen dimension divides stay whole while, together, they are at most this
share of what a device holds of the others."""


def parallel_layouts(
    graph: Graph,
    weights: Collection[int],
    mesh: Mesh,
    kinds: Kinds,
    inputs: Collection[int] | None = None,
) -> dict[int, Layout]:
    """A layout for each weight. The graph is simplified, and is not changed.

    Args:
        weights: The places of the weights among the graph's parameters.
        inputs: Those of the batch. By default, all the others that are not variables.
    """
    params = graph.params
    if inputs is None:
        inputs = [i for i, param in enumerate(params) if i not in weights and not param.is_handle]
    layouts = {params[i]: Layout.replicated(mesh, params[i].rank) for i in weights}

    def usage(axes: Axes) -> Usage:
        return Usage(graph, layouts, [params[i] for i in inputs], mesh.count(axes))

    if kinds.expert:
        _shard_experts(layouts, usage(kinds.expert).dimensions(), kinds.expert, mesh)
    if kinds.tensor and mesh.count(kinds.tensor) > 1:
        found = usage(kinds.tensor)
        _shard_tensors(layouts, found.dimensions(), kinds.tensor)
        _shard_leftovers(layouts, found.input_features(), kinds.tensor)
    return {i: sharded_further(layouts[params[i]], params[i].sizes, kinds.fsdp) for i in weights}


def sharded_further(layout: Layout, shape: Shape, axes: Axes) -> Layout:
    """Gives a matrix the axes that it lacks, on its largest whole dimension that they divide.

    A vector stays as it is: it is too small to be worth a collective.
    """
    axes = tuple(axis for axis in axes if axis not in layout.axes)
    if len(shape) < 2 or not axes:
        return layout

    def rank(dim: int) -> tuple[float, bool, int]:
        count = layout.mesh.count(layout.dims[dim] + axes)
        padding = -shape[dim] % count / (shape[dim] or 1)
        return max(padding, _HARMLESS_PADDING), bool(layout.dims[dim]), -shape[dim]

    dim = min(range(len(shape)), key=rank)
    return layout.with_dim(dim, layout.dims[dim] + axes)


def _shard_experts(
    layouts: dict[Value, Layout], dimensions: Iterable[Dimension], axes: Axes, mesh: Mesh
) -> None:
    found = [dimension for dimension in dimensions if dimension.counts_experts]
    if not found:
        raise LayoutError(
            f"The experts are to be divided among the {mesh.count(axes)} devices of {list(axes)}, "
            "but no weight stacks the matrices of that many experts, as one of shape [experts, "
            "inputs, outputs] does. Experts that are separate layers can be sharded by FSDP or by "
            "tensor parallelism."
        )
    for dimension in _compatible(found):
        for weight, dim in dimension.weights.items():
            if weight.rank > 2 or (dim == 0 and weight.rank == 2):  # The router stays whole.
                layouts[weight] = layouts[weight].with_dim(dim, axes)


def _shard_tensors(
    layouts: dict[Value, Layout], dimensions: Iterable[Dimension], axes: Axes
) -> None:
    def is_free(dimension: Dimension) -> bool:
        held = [(layouts[weight], dim) for weight, dim in dimension.weights.items()]
        return not any(k.dims[dim] or set(k.axes) & set(axes) for k, dim in held)

    def merit(dimension: Dimension) -> float:
        return dimension.divided_items / (dimension.moved_items + 1)

    worthwhile = [each for each in dimensions if not each.is_thin and is_free(each)]
    for dimension in _compatible(sorted(worthwhile, key=merit, reverse=True)):
        for weight, dim in dimension.weights.items():
            layouts[weight] = layouts[weight].with_dim(dim, axes)


def _compatible(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Takes each dimension in turn, unless it would divide an op that an earlier one divides."""
    chosen, divided = [], set[Node]()
    for dimension in dimensions:
        if divided.isdisjoint(dimension.ops):
            chosen.append(dimension)
            divided |= dimension.ops
    return chosen


def _shard_leftovers(
    layouts: dict[Value, Layout], input_features: Mapping[Value, int], axes: Axes
) -> None:
    """Shards the largest kernels that are still whole, such as those of keys with too few heads.

    They are sharded along their inputs, since sharded outputs would leave all that follows split
    by feature. Those of one size go together, so that layers that are alike stay alike.
    """

    def held(weights: Iterable[Value]) -> float:
        return sum(w.size / layouts[w].mesh.count(layouts[w].axes) for w in weights)

    sharded = {weight for weight, layout in layouts.items() if set(axes) & set(layout.axes)}
    whole = [weight for weight in input_features if weight.rank > 1 and weight not in sharded]
    whole.sort(key=lambda weight: -weight.size)
    left, divided = held(whole), held(sharded)
    for _, group in itertools.groupby(whole, key=lambda weight: weight.size):
        if left <= _LEFT_WHOLE * divided:
            return
        for weight in group:
            layout, dim = layouts[weight], input_features[weight]
            left -= held([weight])
            if weight.sizes[dim] % layout.mesh.count(wider := layout.dims[dim] + axes) == 0:
                layouts[weight] = layout.with_dim(dim, wider)
                divided += held([weight])
