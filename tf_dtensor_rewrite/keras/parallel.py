"""`Parallel`: layouts that are given by the kind of parallelism that each mesh axis is for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.search.parallel import Kinds, check_apart, named_axes, sharded_further

Call = tuple[int, int]
"""One call of a layer: the layer's id, and how often the model had called it before."""

AxisNames = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parallel:
    """A value for `layouts`. Each field but the last names a mesh axis, or several.

    Attributes:
        tensor: Divides heads, hidden features and vocabularies, as the model's graph shows them.
        fsdp: Divides what is left of each matrix, which is gathered for its use.
        optimizer: Divides only the optimizer's state, as ZeRO-1 does.
        expert: Divides the experts of a mixture.
        stages: Cuts the model into the stages of a pipeline.
        overrides: A mapping from a regex to specs, or a LayoutMap. A weight that it matches lies
            just so, and with stages, just so within its own stage.
    """

    tensor: AxisNames = None
    fsdp: AxisNames = None
    optimizer: AxisNames = None
    expert: AxisNames = None
    stages: AxisNames = None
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

    def as_held(self, layout: Layout, shape: Shape) -> Layout:
        """Until a weight has its stage, all stages share it, so that none holds the whole model."""
        return sharded_further(layout, shape, self.stage_axes)

    def on_stage(self, layout: Layout, mesh: Mesh) -> Layout:
        """The same layout on one stage, or on the whole mesh, without the axes of the stages."""
        dims = (tuple(a for a in axes if a not in self.stage_axes) for axes in layout.dims)
        return Layout.of(mesh, dims)


def parse(
    mesh: Any, layouts: Any, batch_axis: AxisNames, config: Config | None, sequence_axis: AxisNames
) -> Distribution:
    """Checks the arguments of `distribute` and `scope`, whose layouts may be a Parallel."""
    if not isinstance(layouts, Parallel):
        return Distribution.parse(mesh, layouts, batch_axis, config, sequence_axis)
    overrides = {} if layouts.overrides is None else layouts.overrides
    if not isinstance(overrides, Mapping):
        raise LayoutError(f"Parallel.overrides maps a regex to specs, but it is {overrides!r}.")
    given = Distribution.parse(mesh, overrides, batch_axis, config, sequence_axis)
    tensor, fsdp, optimizer, expert, stages = (
        named_axes(f"Parallel.{field}", getattr(layouts, field), given.mesh)
        for field in ("tensor", "fsdp", "optimizer", "expert", "stages")
    )
    uses = {
        "batch_axis": given.batch_axes,
        "sequence_axis": given.sequence_axes,
        "Parallel.fsdp": fsdp,
    }
    check_apart("Parallel.tensor", tensor, uses)
    uses |= {"Parallel.tensor": tensor, "Parallel.optimizer": optimizer, "Parallel.expert": expert}
    uses |= {f"the layout for {p.text!r}": p.layout.axes for p in given.patterns}
    check_apart("Parallel.stages", stages, uses)

    # FSDP and ZeRO are kinds of data parallelism, so their axes split the batch unless told not to.
    implied = tuple(a for a in given.mesh.axes if a in fsdp + optimizer)
    implied = tuple(a for a in implied if a not in tensor + given.sequence_axes)
    plain = dataclasses.replace(
        given,
        batch_axes=implied if batch_axis is None else given.batch_axes,
        kinds=Kinds(tensor=tensor, fsdp=fsdp, expert=expert),
        optimizer_axes=optimizer,
    )
    if plain.mesh.count(stages) == 1:
        return plain
    return Staged(**vars(plain), stage_axes=stages, stages=_stage_meshes(plain.mesh, stages))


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
