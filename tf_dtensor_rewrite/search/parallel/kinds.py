"""Which axes of a mesh serve which kind of parallelism."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tf_dtensor_rewrite.errors import LayoutError, suggestion
from tf_dtensor_rewrite.layouts import Axes, Mesh


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kinds:
    """The axes of each kind of parallelism that decides how weights lie.

    Attributes:
        tensor: Divide heads, hidden features and vocabularies, and the work on them.
        fsdp: Divide what is left of each matrix, which is gathered for its use.
        expert: Divide the experts of a mixture.
    """

    tensor: Axes = ()
    fsdp: Axes = ()
    expert: Axes = ()

    @property
    def needs_graph(self) -> bool:
        """Whether the layouts depend on how the weights are used, and not only on their shapes."""
        return bool(self.tensor or self.expert)


def named_axes(setting: str, given: Any, mesh: Mesh) -> Axes:
    """The axes that a setting names, as None, a name, or a sequence of names."""
    axes = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    for axis in axes:
        if axis not in list(mesh.axes):
            raise LayoutError(
                f"{setting} is {given!r}, but the mesh has the axes {list(mesh.axes)}."
                f"{suggestion(str(axis), mesh.axes)}"
            )
        if axes.count(axis) > 1:
            raise LayoutError(f"{setting} is {given!r}, which names {axis!r} twice.")
    return axes


def check_apart(setting: str, axes: Axes, others: Mapping[str, Axes]) -> None:
    """Refuses an axis that one setting needs for itself, and that another names too."""
    for other, used in others.items():
        if shared := [axis for axis in axes if axis in used]:
            raise LayoutError(
                f"{setting} and {other} are both {shared[0]!r}, but an axis can serve only one of "
                "the two. Give the mesh an axis for each."
            )
