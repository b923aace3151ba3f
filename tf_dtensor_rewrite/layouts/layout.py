"""A layout: which block of a tensor each device of a mesh holds."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tf_dtensor_rewrite.errors import LayoutError, MeshError, suggestion
from tf_dtensor_rewrite.layouts.mesh import UNSHARDED, Axes, Mesh
from tf_dtensor_rewrite.layouts.sizes import Size, granules, static_shape

Shape = tuple[Any, ...]
"""Sizes. One that is known only at run time is None, or a `Size` if more is known of it."""

Spec = str | Sequence[str] | None

_LAYOUT = re.compile(r"sharding_specs:(\S*)(?: pending:(\S+))? mesh:(.*)", re.DOTALL)


def block_size(size: int, count: int) -> int:
    """The items in each of `count` blocks, padding included."""
    return -(-size // count)


def _varies(size: Any) -> bool:
    return size is None or isinstance(size, Size)


class Layout:
    """How a tensor lies on a mesh.

    Args:
        specs: For each dimension None, an axis name, or a tuple of names, major first.
        mesh: The mesh that has those axes.

    Attributes:
        dims: For each dimension, the axes that shard it.
        pending: Axes over which the devices hold terms of a sum that has yet to be taken. Only
            values inside a program have any.
        axes: Every axis that shards some dimension.
    """

    __slots__ = ("_hash", "axes", "dims", "mesh", "pending")

    def __init__(self, specs: Iterable[Spec], mesh: Mesh) -> None:
        mesh = Mesh.convert(mesh)
        self._set(mesh, _checked_dims(specs, mesh), ())

    def _set(self, mesh: Mesh, dims: tuple[Axes, ...], pending: Axes) -> None:
        self.mesh, self.dims, self.pending = mesh, dims, pending
        self.axes: Axes = sum(dims, ())
        self._hash = hash((mesh, dims, pending))

    @staticmethod
    def of(mesh: Mesh, dims: Iterable[Axes], pending: Iterable[str] = ()) -> Layout:
        """Makes a layout from axes that are known to be valid."""
        layout = object.__new__(Layout)
        summed = tuple(axis for axis in mesh.axes if axis in pending) if pending else ()
        layout._set(mesh, tuple(dims), summed)
        return layout

    @staticmethod
    def replicated(mesh: Mesh, rank: int) -> Layout:
        """Every device holds the whole tensor."""
        return Layout.of(Mesh.convert(mesh), ((),) * rank)

    @classmethod
    def convert(cls, layout: Any) -> Layout:
        """Accepts a Layout or DTensor's."""
        if isinstance(layout, Layout):
            return layout
        if hasattr(layout, "sharding_specs"):
            return cls.from_string(layout.to_string())
        raise LayoutError(f"Expected a Layout, such as Layout(['x', None], mesh); got {layout!r}.")

    @staticmethod
    def from_string(text: str) -> Layout:
        """Reads DTensor's form, `sharding_specs:x,unsharded, mesh:...`, where `x+y` joins axes."""
        if not isinstance(text, str):
            raise LayoutError(f"Cannot parse {text!r} as a layout: it is not a string.")
        return Layout._parse(text)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def _parse(text: str) -> Layout:
        if not (match := _LAYOUT.fullmatch(text.strip())):
            raise LayoutError(
                f"Cannot parse the layout {text[:200]!r}. It should look like "
                "'sharding_specs:x,unsharded, mesh:...'."
            )
        try:
            mesh = Mesh.from_string(match[3])
        except MeshError as error:
            raise LayoutError(f"Cannot parse the layout {text[:200]!r}: {error}") from None
        entries = match[1].removesuffix(",").split(",") if match[1] else []
        specs = [None if entry == UNSHARDED else entry.split("+") for entry in entries]
        *dims, pending = _checked_dims([*specs, match[2] and match[2].split("+")], mesh)
        return Layout.of(mesh, dims, pending)

    def to_string(self) -> str:
        """DTensor's form of this layout."""
        specs = "".join(f"{'+'.join(axes) or UNSHARDED}," for axes in self.dims)
        pending = f" pending:{'+'.join(self.pending)}" if self.pending else ""
        return f"sharding_specs:{specs}{pending} mesh:{self.mesh.to_string()}"

    @property
    def specs(self) -> tuple[str | Axes | None, ...]:
        """For each dimension None, an axis name, or a tuple of several."""
        return tuple(axes[0] if len(axes) == 1 else axes or None for axes in self.dims)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of blocks along each dimension."""
        return tuple(map(self.mesh.count, self.dims))

    def with_dim(self, dim: int, axes: Axes) -> Layout:
        dims = list(self.dims)
        dims[dim] = axes
        return Layout.of(self.mesh, dims, self.pending)

    def with_pending(self, pending: Iterable[str]) -> Layout:
        return Layout.of(self.mesh, self.dims, pending) if pending or self.pending else self

    def whole(self) -> Layout:
        """The replicated layout of the same mesh and rank."""
        return Layout.replicated(self.mesh, self.rank)

    def local_shape(self, shape: Shape) -> Shape:
        """The shape of each device's block, padding included."""
        if not self.axes:
            return shape if Size not in map(type, shape) else static_shape(shape)
        count = self.mesh.count
        return tuple(
            None if _varies(n) else block_size(n, count(axes)) if axes else n
            for n, axes in zip(shape, self.dims)
        )

    def uneven_dims(self, shape: Shape) -> list[int]:
        """The dimensions along which some blocks hold padding, or may in some call."""
        sharded = [(d, granules(shape[d]), k) for d, k in enumerate(self.counts) if k > 1]
        return [dim for dim, size, count in sharded if _varies(size) or size % count]

    def blocks(self, shape: Shape) -> list[tuple[slice, ...]]:
        """The indices that each device holds, in mesh order."""
        along = [
            [slice(min(n, i * step), min(n, (i + 1) * step)) for i in self.mesh.index(a).tolist()]
            for n, step, a in zip(shape, self.local_shape(shape), self.dims)
        ]
        return list(zip(*along)) if along else [()] * self.mesh.size

    def first_holders(self) -> list[int]:
        """For each local device, the place in `mesh.local` of the first that has the same block."""
        first: dict[int, int] = {}
        blocks = self.mesh.index(self.axes + self.pending)[list(self.mesh.local)].tolist()
        return [first.setdefault(block, place) for place, block in enumerate(blocks)]

    def check_rank(self, shape: Shape | None, what: str = "the tensor") -> None:
        """Refuses a shape of another rank. An unknown rank passes."""
        if shape is not None and len(shape) != self.rank:
            raise LayoutError(
                f"The layout {list(self.specs)} has rank {self.rank}, but {what} has rank "
                f"{len(shape)} (shape {list(shape)}). Give one entry for each dimension, with "
                "None for those that are not sharded."
            )

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and self.dims == other.dims
            and self.pending == other.pending
            and self.mesh == other.mesh
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout.of, (self.mesh, self.dims, self.pending)

    def __repr__(self) -> str:
        pending = f", pending={list(self.pending)}" if self.pending else ""
        return f"Layout({list(self.specs)}, {self.mesh}{pending})"


def _checked_dims(specs: Iterable[Spec], mesh: Mesh) -> tuple[Axes, ...]:
    if isinstance(specs, str) or not isinstance(specs, Iterable):
        raise LayoutError(f"A layout takes a list with one entry a dimension, as [{specs!r}].")
    dims = tuple(map(_axes_of, specs))
    seen: set[str] = set()
    for axis in sum(dims, ()):
        if not isinstance(axis, str) or axis not in mesh.axes:
            raise LayoutError(
                f"Unknown axis {axis!r}: the mesh has {list(mesh.axes)}. Use one of those, or None "
                f"to leave a dimension unsharded.{suggestion(str(axis), mesh.axes)}"
            )
        if axis in seen:
            raise LayoutError(
                f"The axis {axis!r} is repeated. An axis can shard only one dimension, once; "
                "use another axis or None in the other place."
            )
        seen.add(axis)
    return dims


def _axes_of(spec: Any) -> Axes:
    if spec is None or spec == UNSHARDED:
        return ()
    return tuple(spec) if isinstance(spec, list | tuple) else (spec,)
