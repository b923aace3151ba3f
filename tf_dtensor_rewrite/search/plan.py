"""Plan: the outcome of a search, and the forms in which it can be kept and edited."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.report import Program


@dataclasses.dataclass(frozen=True)
class Plan:
    """Chosen layouts, with what they cost.

    Attributes:
        program: What the function becomes with them.
        seconds: The estimated time of one call.
        arguments: A layout for each tensor and variable among the arguments, in their structure.
        variables: Those that the function uses, each with its layout. Of a list that was to
            have one layout, the first.
        solver_seconds: What the solver expected `seconds` to be. None if the plan follows from
            its layouts alone.
        alternative: Otherwise, the best plan found that does follow from its layouts alone.
    """

    mesh: Mesh
    program: Program
    seconds: float
    arguments: tuple[Any, ...] = ()
    variables: tuple[tuple[Any, Layout], ...] = ()
    solver_seconds: float | None = None
    alternative: "Plan | None" = dataclasses.field(default=None, repr=False)

    @property
    def portable(self) -> "Plan":
        """The best plan found that can be written down as layouts. Often it is this one."""
        return self.alternative or self

    def map(self, change: Callable[["Plan"], "Plan"]) -> "Plan":
        """Makes the same change to this plan and to its alternative."""
        alternative = self.alternative and change(self.alternative)
        return dataclasses.replace(change(self), alternative=alternative)

    @property
    def layouts(self) -> list[Layout | None]:
        """One for each parameter of the program; None for one that stays an ordinary tensor."""
        return [param.layout for param in self.program.graph.params]

    def to_keras(self) -> dict[str, list[Any]]:
        """The portable plan as `keras.distribute` takes it: a regex on a path, to specs."""
        named = _by_name((variable_name(v), layout) for v, layout in self.portable.variables)
        return {f"^{_literal(name)}": list(k.specs) for name, k in named.items() if k.axes}

    def to_flags(self) -> str:
        """The mesh and the portable plan's layouts as a flag file for the command line."""
        params = self.portable.program.graph.params
        return flag_file(self.mesh, ((each.name, each.layout) for each in params))

    def __str__(self) -> str:
        return f"Estimated time of a call: {self.seconds:.3g} s\n{self.program}"


def variable_name(variable: Any) -> str:
    """The path of a Keras variable, or the name of TensorFlow's."""
    return str(getattr(variable, "path", variable.name)).removesuffix(":0")


def flag_file(mesh: Mesh, layouts: Iterable[tuple[str, Layout | None]]) -> str:
    """The flags that give named tensors their layouts, with `mesh` as the default."""
    named = _by_name(layouts)
    meshes = dict.fromkeys([mesh, *(layout.mesh for layout in named.values())])
    lines = list(map(_mesh_flag, meshes))
    for name, layout in named.items():
        specs = ",".join("+".join(axes) for axes in layout.dims)
        if layout.mesh != mesh:
            lines.append(f"--layout={_literal(name)}={specs}@{layout.mesh.name}")
        elif layout.axes:
            lines.append(f"--layout={_literal(name)}={specs}")
    return "".join(f"{line}\n" for line in lines)


def _by_name(layouts: Iterable[tuple[str, Layout | None]]) -> dict[str, Layout]:
    named: dict[str, Layout] = {}
    for name, layout in layouts:
        if layout and named.setdefault(name, layout) != layout:
            raise ValueError(
                f"Several tensors are named {name!r}, and their layouts differ. Give each a name "
                "of its own, so that a pattern can tell them apart."
            )
    return named


def _literal(name: str) -> str:
    """A regex for just this name, on one line."""
    return re.escape(name).replace("\n", "n").replace("\r", "r")


def _mesh_flag(mesh: Mesh) -> str:
    name = f"{mesh.name}:" if mesh.name else ""
    axes = ",".join(f"{axis}={size}" for axis, size in mesh.axes.items())
    indices = [device.rpartition(":")[2] for device in mesh.devices]
    is_default = mesh.device_type == "CPU" and indices == list(map(str, range(mesh.size)))
    devices = "" if is_default or not indices else f"@{mesh.device_type}:{','.join(indices)}"
    return f"--mesh={name}{axes}{devices}"
