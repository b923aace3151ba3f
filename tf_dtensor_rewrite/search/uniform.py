"""The plans that people write first, derived from shapes alone: data parallelism and FSDP."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape


def can_split(size: int | None, mesh: Mesh, axes: Axes, config: Config) -> bool:
    """Whether a dimension is worth sharding over the axes, and allowed to be."""
    count = mesh.count(axes)
    return size is not None and size >= count and (config.uneven == "pad" or size % count == 0)


def spread(shape: Shape, mesh: Mesh, config: Config, dims: Sequence[int] | None = None) -> Layout:
    """Gives each axis to the first dimension that has room, if possible one that it divides.

    Args:
        dims: The dimensions to try, in order. By default all, the largest first.
    """
    if dims is None:
        dims = sorted(range(len(shape)), key=lambda dim: -(shape[dim] or 0))
    layout = Layout.replicated(mesh, len(shape))
    for axis in (axis for axis, size in mesh.axes.items() if size > 1):
        longer = {dim: (*layout.dims[dim], axis) for dim in dims}
        if roomy := [dim for dim in dims if can_split(shape[dim], mesh, longer[dim], config)]:
            dim = min(roomy, key=lambda dim: shape[dim] % mesh.count(longer[dim]) > 0)
            layout = layout.with_dim(dim, longer[dim])
    return layout


def uniform_layouts(
    params: Mapping[int, Value], batch: Collection[int], mesh: Mesh, config: Config
) -> Iterator[dict[int, Layout]]:
    """Splits the batch over all axes. The rest is whole at first, and then ever more sharded."""
    others = {i: value.sizes for i, value in params.items() if i not in batch}
    matrices = {i: shape for i, shape in others.items() if len(shape) > 1}
    parallel = {i: spread(v.sizes, mesh, config, [0] * (i in batch)) for i, v in params.items()}
    yield parallel
    yield parallel | {i: spread(s, mesh, config, range(len(s))) for i, s in matrices.items()}
    yield parallel | {i: spread(shape, mesh, config) for i, shape in matrices.items()}
    yield parallel | {i: spread(shape, mesh, config) for i, shape in others.items()}
