"""Reads the values of --mesh, --layout and --input_shape."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence

from tf_dtensor_rewrite.errors import LayoutError, MeshError, suggestion
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape

MAX_DEVICES = 4096
"""A converted model has its own ops for each device, so it grows with the mesh."""

_REST = "..."
_MESH = re.compile(r"(?:([\w.-]+)\s*:)?([^@:]+)(?:@\s*([A-Za-z]+)\s*(?::(.+))?)?")
_AXIS = re.compile(r"\s*([^=\s]+)\s*=\s*([0-9]{1,18})\s*")
_RANGE = re.compile(r"\s*([0-9]{1,6})(?:\s*-\s*([0-9]{1,6}))?\s*")
_SIZE = re.compile(r"[0-9]{1,15}|-1|\?|None|")


@dataclasses.dataclass(frozen=True)
class LayoutFlag:
    """One --layout.

    Attributes:
        text: As the user wrote it.
        is_open: Whether any further dimensions may follow, unsharded.
    """

    text: str
    pattern: re.Pattern[str]
    layout: Layout
    is_open: bool

    def layout_of(self, name: str, shape: Shape | None) -> Layout:
        """The layout for a tensor that the pattern matches."""
        layout = self.layout
        if shape is not None and self.is_open and len(shape) >= layout.rank:
            return Layout.of(layout.mesh, layout.dims + ((),) * (len(shape) - layout.rank))
        if shape is not None and len(shape) != layout.rank:
            raise LayoutError(
                f"--layout={self.text} has rank {layout.rank}, but {name!r} has rank {len(shape)} "
                f"(shape {list(shape)}). Give one entry for each dimension, or end with "
                f"',{_REST}' to leave the rest unsharded."
            )
        return layout


def parse_mesh(text: str) -> Mesh:
    """Reads `[NAME:]AXIS=SIZE,...[@KIND[:FIRST-LAST,...]]`. The devices need not be present."""
    try:
        match = _MESH.fullmatch(text.strip())
        axes = [_AXIS.fullmatch(part) for part in match[2].split(",")] if match else [None]
        if match is None or None in axes:
            raise MeshError("Write a mesh as data=2,model=4, or in full as NAME:data=4@GPU:0-3.")
        sizes = [(axis[1], int(axis[2])) for axis in axes if axis]
        if (count := math.prod(size for _, size in sizes)) > MAX_DEVICES:
            raise MeshError(f"The command takes meshes of at most {MAX_DEVICES:,} devices.")
        if (kind := (match[3] or "CPU").upper()) not in ("CPU", "GPU"):
            raise MeshError(f"The command converts for CPU or GPU devices, not {match[3]}.")
        indices = _indices(match[4]) if match[4] else range(count)
        return Mesh(sizes, [f"{kind}:{i}" for i in indices], name=match[1] or "")  # type: ignore[arg-type]
    except MeshError as error:
        raise MeshError(f"Bad --mesh={text[:200]}: {error}") from None


def _indices(text: str) -> list[int]:
    spans = []
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part)) or int(match[2] or match[1]) < int(match[1]):
            raise MeshError(f"{part!r} is not a device's number or a range of them, such as 0-3.")
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    if sum(map(len, spans)) > MAX_DEVICES:
        raise MeshError(f"It lists over {MAX_DEVICES:,} devices, the most that the command takes.")
    return list(itertools.chain(*spans))


def parse_meshes(texts: Sequence[str]) -> list[Mesh]:
    meshes = [parse_mesh(text) for text in dict.fromkeys(texts)]
    if len({mesh.name for mesh in meshes}) < len(meshes):
        raise MeshError(
            "Two --mesh flags have the same name, or none. Name each, as --mesh=NAME:data=2."
        )
    return meshes


def parse_layout(text: str, meshes: Sequence[Mesh]) -> LayoutFlag:
    """Reads `REGEX=SPECS[@MESH]`. Without a name, the mesh is the first."""
    pattern, _, rest = (part.strip() for part in text.rpartition("="))
    specs, at, name = (part.strip() for part in rest.partition("@"))
    named = {mesh.name: mesh for mesh in meshes if mesh.name}
    try:
        if not pattern:
            raise LayoutError("Write a layout as REGEX=SPECS, such as '.*kernel=,model'.")
        if not meshes:
            raise LayoutError("There is no mesh. Give one, such as --mesh=data=2,model=4.")
        if at and name not in named:
            raise LayoutError(f"No --mesh is named {name!r}.{suggestion(name, named)}")
        entries = [entry.strip() for entry in specs.split(",")]
        is_open = entries[-1] == _REST or not specs
        if is_open:
            entries.pop()
        dims = [[axis.strip() for axis in entry.split("+")] if entry else None for entry in entries]
        layout = Layout(dims, named[name] if at else meshes[0])
        return LayoutFlag(text, _compile(pattern), layout, is_open)
    except LayoutError as error:
        message = str(error).replace("or None", "or an empty entry")
        raise LayoutError(f"Bad --layout={text[:200]}: {message}") from None


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise LayoutError(
            f"{pattern[:200]!r} is not a regular expression: {error}. Any text is '.*', not '*'."
        ) from None


def parse_input_shape(text: str) -> tuple[str, Shape]:
    """Reads `NAME=8,128`. An empty entry, `?` or `-1` leaves a size as it is."""
    name, _, listed = (part.strip() for part in text.rpartition("="))
    entries = [entry.strip() for entry in listed.split(",")] if listed else []
    if not name or not all(map(_SIZE.fullmatch, entries)):
        raise ValueError(f"Bad --input_shape={text[:200]}: Write it as NAME=8,128.")
    return name.removesuffix(":0"), tuple(int(e) if e.isdigit() else None for e in entries)
