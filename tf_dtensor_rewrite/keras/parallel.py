"""`Parallel`: layouts that are given by the kind of parallelism that each mesh axis is for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tf_dtensor_rewrite.errors import LayoutError, suggestion
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape

Call = tuple[int, int]
"""One call of a layer: the layer's id, and how often the model had called it before."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parallel:
    """A value for `layouts`.

    Attributes:
        stages: The mesh axis, or the axes, along which the model is cut into pipeline stages.
        overrides: A mapping from a regex to specs, or a LayoutMap. With stages, these say how a
            weight lies within its own stage.
    """

    stages: str | Sequence[str] | None = None
    overrides: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Staged(Distribution):
    """A distribution whose mesh is cut into stages.

    Attributes:
        stages: A mesh for each place along `stage_axes`, with all the other axes.
        stage_of: The stage of each call of a layer. Empty until the model has seen a batch.
    """

    stage_axes: Axes
    stages: tuple[Mesh, ...]
    stage_of: dict[Call, Mesh] = dataclasses.field(default_factory=dict)

    def weight_layout(self, path: str, shape: Shape) -> Layout:
        """Until a weight has its stage, all stages share it, so that none holds the whole model."""
        layout = super().weight_layout(path, shape)
        if len(shape) < 2:
            return layout
        local = layout.local_shape(shape)
        dim = local.index(max(local))
        return layout.with_dim(dim, layout.dims[dim] + self.stage_axes)

    def on_stage(self, layout: Layout, mesh: Mesh) -> Layout:
        """The same layout on one stage, or on the whole mesh, without the axes of the stages."""
        dims = (tuple(a for a in axes if a not in self.stage_axes) for axes in layout.dims)
        return Layout.of(mesh, dims)


def parse(mesh: Any, layouts: Any, *options: Any) -> Distribution:
    """Checks the arguments of `distribute` and `scope`, whose layouts may be a Parallel."""
    if not isinstance(layouts, Parallel):
        return Distribution.parse(mesh, layouts, *options)
    overrides = {} if layouts.overrides is None else layouts.overrides
    if not isinstance(overrides, Mapping):
        raise LayoutError(f"Parallel.overrides maps a regex to specs, but it is {overrides!r}.")
    plain = Distribution.parse(mesh, overrides, *options)
    axes = _checked_stage_axes(layouts.stages, plain)
    if plain.mesh.count(axes) == 1:
        return plain
    return Staged(**vars(plain), stage_axes=axes, stages=_stage_meshes(plain.mesh, axes))


def _checked_stage_axes(stages: Any, plain: Distribution) -> Axes:
    axes = (
        () if stages is None else tuple(stages) if isinstance(stages, list | tuple) else (stages,)
    )
    uses = {f"the layout for {p.text!r}": p.layout.axes for p in plain.patterns}
    uses["batch_axis or sequence_axis"] = plain.data_axes
    for axis in axes:
        if axis not in list(plain.mesh.axes) or axes.count(axis) > 1:
            raise LayoutError(
                f"Parallel.stages is {stages!r}, but it must name axes of the mesh, each once: "
                f"{list(plain.mesh.axes)}.{suggestion(str(axis), plain.mesh.axes)}"
            )
        if user := next((name for name, used in uses.items() if axis in used), None):
            raise LayoutError(
                f"The axis {axis!r} separates the stages, so {user} cannot use it too: within a "
                "stage, only the mesh's other axes are left."
            )
    return axes


def _stage_meshes(mesh: Mesh, axes: Axes) -> tuple[Mesh, ...]:
    others = {axis: size for axis, size in mesh.axes.items() if axis not in axes}
    stages = []
    for number, places in enumerate(mesh.groups(axes).T):
        name = f"{mesh.name} stage {number}".strip()
        devices = [mesh.devices[place] for place in places] if mesh.devices else None
        stages.append(
            Mesh(others, devices, name=name) if devices else Mesh.abstract(others, name=name)
        )
    return tuple(stages)
