"""Combines the layouts that different ops want for one value. More axes divide the work more."""

from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.layouts import Axes, Layout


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
    """The layout without its axes on dimensions of unknown size."""
    if layout.rank != value.rank:
        return Layout.replicated(layout.mesh, value.rank)
    if None not in value.sizes:
        return layout
    dims = [() if size is None else axes for size, axes in zip(value.sizes, layout.dims)]
    return Layout.of(layout.mesh, dims, layout.pending)
