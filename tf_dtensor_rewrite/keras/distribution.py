"""Distribution: which layout each weight gets, and along which axes batches are split."""

import dataclasses
import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

import keras

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import LayoutError, MeshError
from tf_dtensor_rewrite.keras.auto import Auto, Search
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.search.candidates import checked_options
from tf_dtensor_rewrite.search.parallel import Kinds, check_apart, named_axes, sharded_further
from tf_dtensor_rewrite.search.uniform import spread


@dataclasses.dataclass(frozen=True)
class Pattern:
    """One entry of the user's layouts.

    Attributes:
        from_keras: It comes from a LayoutMap, and keeps Keras's meaning: it matches a whole path,
            and may leave out trailing dimensions.
    """

    text: str
    regex: re.Pattern[str]
    layout: Layout
    from_keras: bool

    def matches(self, path: str) -> bool:
        starts = (0,) if self.from_keras else range(len(path))
        return path == self.text or any(self.regex.fullmatch(path, start) for start in starts)

    def layout_for(self, path: str, shape: Shape) -> Layout:
        missing = [None] * (len(shape) - self.layout.rank) if self.from_keras else []
        layout = Layout([*self.layout.specs, *missing], self.layout.mesh)
        layout.check_rank(shape, f"the weight {path!r}, which {self.text!r} matches,")
        return layout


@dataclasses.dataclass(frozen=True)
class Distribution:
    """How a model lies on a mesh.

    Attributes:
        kinds: The parallelism of the weights that no pattern matches.
        optimizer_axes: Those over which an optimizer's state is sharded, beyond its weight's own.
        search: If there is one, it lays out the weights that no pattern matches.
    """

    mesh: Mesh
    batch_axes: Axes
    config: Config
    sequence_axes: Axes = ()
    patterns: tuple[Pattern, ...] = ()
    kinds: Kinds = dataclasses.field(default_factory=Kinds)
    optimizer_axes: Axes = ()
    search: Search | None = None

    @staticmethod
    def parse(
        mesh: Any, layouts: Any, batch_axis: Any, config: Config | None, sequence_axis: Any = None
    ) -> "Distribution":
        """Checks the arguments of `distribute` and `scope`."""
        mesh = Mesh.convert(mesh)
        batch_axes = named_axes("batch_axis", batch_axis, mesh)
        sequence_axes = named_axes("sequence_axis", sequence_axis, mesh)
        check_apart("batch_axis", batch_axes, {"sequence_axis": sequence_axes})
        replicated = Distribution(mesh, batch_axes, config or Config(), sequence_axes)
        if isinstance(layouts, Mapping):
            _check_one_device_mesh(layouts)
            from_keras = isinstance(layouts, keras.distribution.LayoutMap)
            patterns = (_pattern(text, layouts[text], mesh, from_keras) for text in layouts)
            return dataclasses.replace(replicated, patterns=tuple(patterns))
        if layouts == "fsdp":
            if not replicated.data_axes:
                raise LayoutError('"fsdp" shards weights over the batch axis: pass batch_axis=...')
            return dataclasses.replace(replicated, kinds=Kinds(fsdp=replicated.data_axes))
        options = Auto() if layouts == "auto" else layouts
        if isinstance(options, Auto):
            checked_options(mesh, options.memory_limit, options.hardware)
            pinned = Distribution.parse(mesh, options.pinned, batch_axis, config, sequence_axis)
            return dataclasses.replace(pinned, search=Search(options))
        raise LayoutError(
            "layouts must be a dr.keras.Parallel, a mapping from a regex to specs, a "
            f'keras.distribution.LayoutMap, "fsdp" or "auto", not {layouts!r}.'
        )

    @property
    def data_axes(self) -> Axes:
        """The axes along which devices see different data."""
        return self.batch_axes + self.sequence_axes

    def training_config(self) -> Config:
        """The config of a step with a backward pass, for which activations are kept."""
        axes = self.config.sequence_parallel or self.kinds.tensor
        return dataclasses.replace(self.config, sequence_parallel=axes)

    def pattern_for(self, path: str) -> Pattern | None:
        """The first pattern that matches a weight's path."""
        return next((pattern for pattern in self.patterns if pattern.matches(path)), None)

    def awaits_graph(self, path: str) -> bool:
        """Whether a weight's layout depends on how the model uses it."""
        return self.kinds.needs_graph and self.pattern_for(path) is None

    def weight_layout(self, path: str, shape: Shape) -> Layout:
        """The layout that a weight gets from its path and its shape alone.

        One that waits for the search or for the model's graph takes the least memory meanwhile.
        """
        if pattern := self.pattern_for(path):
            return pattern.layout_for(path, shape)
        if self.search and len(shape) >= 2:
            return spread(shape, self.mesh, self.config)
        layout = Layout.replicated(self.mesh, len(shape))
        for axes in (self.kinds.fsdp, self.kinds.tensor, self.kinds.expert):
            layout = sharded_further(layout, shape, axes)
        return layout

    def as_held(self, layout: Layout, shape: Shape) -> Layout:
        """How a weight that is to have this layout lies for now."""
        return layout

    def batch_layout(self, shape: Shape) -> Layout | None:
        """The layout of one tensor of a batch, or None if there is nothing to split."""
        layout = Layout.replicated(self.mesh, len(shape))
        for dim, (size, axes) in enumerate(zip(shape, (self.batch_axes, self.sequence_axes))):
            if (size or 0) >= 2:
                layout = layout.with_dim(dim, axes)
        return layout if layout.axes else None

    def check_patterns(self, paths: Collection[str]) -> None:
        """Refuses a pattern that matches none of the weights.

        A LayoutMap often serves a family of models, and Keras ignores its unused keys. So it is
        refused only if none of its keys matches.
        """
        unused = [pattern for pattern in self.patterns if not any(map(pattern.matches, paths))]
        if not unused or (unused[0].from_keras and len(unused) < len(self.patterns)):
            return
        pattern = unused[0]
        part = "the whole" if pattern.from_keras else "the end"
        literal = re.sub(r"\.[*+]|[\\^$]", "", pattern.text)
        nearest = difflib.get_close_matches(literal, set(paths), n=3, cutoff=0)
        raise LayoutError(
            f"The pattern {pattern.text!r} matches no weight: it must match {part} of a "
            f"weight's path. The nearest paths are {nearest}."
        )


def _pattern(text: Any, specs: Any, mesh: Mesh, from_keras: bool) -> Pattern:
    if isinstance(specs, keras.distribution.TensorLayout):
        specs = specs.axes
    elif isinstance(specs, Layout):
        if specs.mesh != mesh and (specs.mesh.devices or specs.mesh.axes != mesh.axes):
            raise MeshError(
                f"The layout for {text!r} is on {specs.mesh}, but the model is distributed on "
                f"{mesh}, and all its weights lie there. To use the model's mesh, give only the "
                f"specs: {list(specs.specs)}."
            )
        specs = specs.specs
    try:
        regex = re.compile(text)
        layout = Layout(specs, mesh)
    except (re.error, TypeError, LayoutError) as error:
        raise LayoutError(f"Cannot use the layout for {text!r}: {error}") from None
    return Pattern(regex.pattern, regex, layout, from_keras)


def _check_one_device_mesh(layouts: Mapping[str, Any]) -> None:
    """Refuses Keras layouts that put weights on different devices."""
    meshes = {text: getattr(layouts[text], "device_mesh", None) for text in layouts}
    placed = {tuple(mesh.devices.flat): text for text, mesh in meshes.items() if mesh is not None}
    if len(placed) > 1:
        first, second, *_ = placed.values()
        raise MeshError(
            f"The layouts for {first!r} and {second!r} are on different device meshes, but all "
            "weights of a distributed model lie on one mesh."
        )
