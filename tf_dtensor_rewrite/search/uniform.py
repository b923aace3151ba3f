"""The plans that people write first, derived from shapes alone: data parallelism and FSDP."""

import collections
from collections.abc import Collection, Iterator, Mapping

from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.layouts import Axes, Layout
from tf_dtensor_rewrite.search.prices import Prices


def uniform_layouts(
    params: Mapping[int, Value], state: Collection[int], prices: Prices, *, saving: bool
) -> Iterator[dict[int, Layout]]:
    """Splits the batch over all axes, with the other tensors whole, or sharded when `saving`."""
    axes = tuple(axis for axis, size in prices.mesh.axes.items() if size > 1)
    batch = _batch({i: v for i, v in params.items() if i not in state and not v.is_resource})

    def split(value: Value, dims: list[int]) -> Layout:
        """Gives each axis to the first of the dimensions that has room, if possible evenly."""
        layout = Layout.replicated(prices.mesh, value.rank)
        for axis in axes:
            longer: dict[int, Axes] = {dim: (*layout.dims[dim], axis) for dim in dims}
            roomy = [dim for dim in dims if prices.can_split(value.sizes[dim], longer[dim])]
            roomy.sort(key=lambda dim: value.sizes[dim] % prices.mesh.count(longer[dim]) > 0)
            layout = layout.with_dim(roomy[0], longer[roomy[0]]) if roomy else layout
        return layout

    def by_size(value: Value) -> list[int]:
        return sorted(range(value.rank), key=lambda dim: -(value.sizes[dim] or 0))

    parallel = {i: split(value, [0] if i in batch else []) for i, value in params.items()}
    if not saving:
        yield parallel
        return
    others = {i: value for i, value in params.items() if i not in batch}
    matrices = {i: value for i, value in others.items() if value.rank > 1}
    yield parallel | {i: split(value, list(range(value.rank))) for i, value in matrices.items()}
    yield parallel | {i: split(value, by_size(value)) for i, value in matrices.items()}
    yield parallel | {i: split(value, by_size(value)) for i, value in others.items()}


def _batch(inputs: Mapping[int, Value]) -> list[int]:
    """Of the sets of inputs with one leading size, the one with the most rows."""
    groups: dict[int, list[int]] = collections.defaultdict(list)
    for index, value in inputs.items():
        if value.rank and value.sizes[0]:
            groups[value.sizes[0]].append(index)
    return groups[max(groups)] if groups else []
