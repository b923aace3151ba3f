"""Applies --input_shape and --layout to the sources that they name."""

import difflib
import re
from collections.abc import Sequence

from tf_dtensor_rewrite.cli.model import Source
from tf_dtensor_rewrite.cli.syntax import LayoutFlag
from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.graph.shapes import merge_shapes
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.layouts.sizes import Size


def pin_shapes(sources: Sequence[Source], pins: Sequence[tuple[str, Shape]]) -> None:
    inputs = [source for source in sources if source.kind == "input"]
    for name, shape in pins:
        if not (named := [source for source in inputs if source.name == name]):
            raise ValueError(f"--input_shape: there is no input {name!r}.{_near(name, inputs)}")
        for source in named:
            known = source.value.shape
            if (merged := merge_shapes(known, shape)) != merge_shapes(shape, known):
                raise ValueError(
                    f"--input_shape gives {name!r} the shape {list(shape)}, but it has "
                    f"{list(known or ())}. Only unknown sizes can be pinned."
                )
            source.value.shape = merged


def apply_layouts(sources: Sequence[Source], flags: Sequence[LayoutFlag]) -> None:
    """A flag takes the place of a layout that the file itself gives a source."""
    candidates = [source for source in sources if source.kind != "capture"]
    chosen: dict[Source, LayoutFlag] = {}
    for flag in flags:
        if not (matched := [s for s in candidates if flag.pattern.fullmatch(s.name)]):
            words = re.sub(r"\.[*+]|[\\^$()?*+]", "", flag.pattern.pattern)
            raise LayoutError(
                f"--layout={flag.text} matches nothing: its pattern must match the whole name of "
                f"a variable or an input.{_near(words, candidates)}"
            )
        for source in matched:
            layout = flag.layout_of(source.name, source.value.shape)
            if chosen.setdefault(source, flag) is not flag and layout != source.layout:
                raise LayoutError(
                    f"--layout={chosen[source].text} and --layout={flag.text} both match "
                    f"{source.name!r}, and disagree. Narrow one of the patterns."
                )
            source.value.layout = layout
    for source in candidates:
        if source.layout and not (source.kind == "input" and source.value.shape):
            check_sizes_are_known(source.layout, source.value.shape, repr(source.name), [source])


def check_sizes_are_known(
    layout: Layout, shape: Shape | None, what: str, sources: Sequence[Source]
) -> None:
    """Refuses to shard a dimension whose size does not follow from those of the inputs."""
    sizes = (None,) * layout.rank if shape is None else shape
    for dim, (size, axes) in enumerate(zip(sizes, layout.dims)):
        if axes and (size is None or (isinstance(size, Size) and not size.is_given)):
            raise LayoutError(
                f"Dimension {dim} of {what} has an unknown size, so it cannot be sharded. Leave "
                f"it unsharded, or {pinning_advice(sources)}."
            )


def pinning_advice(sources: Sequence[Source]) -> str:
    for source in sources:
        if source.kind == "input" and not source.value.is_static:
            sizes = ",".join(str(size or 8) for size in source.value.shape or (None, 128))
            return f"pin the unknown sizes with --input_shape={source.name}={sizes} or the like"
    return "export it with static shapes; --input_shape pins only those of inputs"


def _near(words: str, sources: Sequence[Source]) -> str:
    """The nearest names, by their ends, since a pattern often leaves out their scope."""

    def likeness(name: str) -> float:
        return difflib.SequenceMatcher(None, words, name[-len(words) - 2 :]).ratio()

    names = sorted(dict.fromkeys(source.name for source in sources), key=likeness, reverse=True)
    return f" Near names: {', '.join(names[:5])}." if names else ""
