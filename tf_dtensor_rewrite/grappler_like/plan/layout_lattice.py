"""Combines the layouts that different ops want for one value. More axes divide the work more."""

from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.layouts import Axes, Layout
from tf_dtensor_rewrite.layouts.sizes import Size


def merged(first: Layout, second: Layout | None) -> Layout:
    """The first layout, with as many axes of the second as fit."""
    if second is None or first == second or (first.mesh, first.rank) != (second.mesh, second.rank):
        return first
    dims, used = list(first.dims), {*first.axes, *first.pending}
    for dim, axes in enumerate(second.dims):
        while _extends(axes, dims[dim]) and (axis := axes[len(dims[dim])]) not in used:
            dims[dim] += (axis,)
            used.add(axis)
    return Layout.of(first.mesh, dims, first.pending)


def _extends(axes: Axes, prefix: Axes) -> bool:
    return len(axes) > len(prefix) and axes[: len(prefix)] == prefix


def agreed(layouts: Sequence[Layout]) -> Layout:
    """The axes that all the layouts have."""
    first, *others = dict.fromkeys(layouts)
    dims = list(first.dims)
    for other in others:
        for dim, axes in enumerate(other.dims if other.rank == first.rank else ()):
            while dims[dim] != axes[: len(dims[dim])]:
                dims[dim] = dims[dim][:-1]
    return Layout.of(first.mesh, dims) if others else first


def fitted(layout: Layout, value: Value) -> Layout:
    """The layout without its axes on dimensions whose size the program is not told.

    A device's own value, inside `per_device`, cannot be sharded at all.
    """
    if layout.rank != value.rank or value.variation:
        return Layout.replicated(layout.mesh, value.rank)
    if None not in value.sizes:
        return layout
    dims = [axes if _can_be_sharded(size) else () for size, axes in zip(value.dims, layout.dims)]
    return Layout.of(layout.mesh, dims, layout.pending)


def _can_be_sharded(size: int | Size | None) -> bool:
    return size.is_given if isinstance(size, Size) else size is not None


def returnable(layout: Layout, value: Value) -> Layout:
    """The layout without its axes on dimensions that have a granule, which no caller knows of."""
    for dim, size in enumerate(value.dims):
        if isinstance(size, Size) and size.granule != 1:
            layout = layout.with_dim(dim, ())
    return layout
