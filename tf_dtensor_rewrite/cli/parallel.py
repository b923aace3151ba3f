"""--tensor, --fsdp, --expert and --batch_axis: layouts by what each axis of the mesh is for.

These are the fields of Keras's `Parallel`. They shard only what has no layout yet, so a --layout
flag or an annotation overrides them.
"""

import dataclasses
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.cli import unknown_sizes
from tf_dtensor_rewrite.cli.model import Entry, Source, sources_of
from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.graph import Graph, Value
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh
from tf_dtensor_rewrite.search.parallel import Kinds, check_apart, named_axes, parallel_layouts

_WEIGHT_FLAGS = ("tensor", "fsdp", "expert")
FLAGS = (*_WEIGHT_FLAGS, "batch_axis")


@dataclasses.dataclass(frozen=True)
class Parallel:
    """What the flags say of the axes.

    Attributes:
        given: The names of the axes, for each flag that is present.
    """

    given: Mapping[str, list[str]]

    @staticmethod
    def of(options: Any) -> "Parallel":
        """Several axes are joined by commas, or by + as in --layout."""
        texts = {flag: options[flag].value for flag in FLAGS if options[flag].present}
        return Parallel({flag: re.findall(r"[^\s,+]+", text) for flag, text in texts.items()})

    @property
    def shards_weights(self) -> bool:
        return any(map(self.given.get, _WEIGHT_FLAGS))

    def choose_layouts(
        self, graphs: Mapping[Entry, Graph], mesh: Mesh, frozen: set[Source]
    ) -> None:
        """Sets `source.value.layout` for the inputs and weights that are to be sharded.

        Args:
            graphs: Simplified. They are not changed.
            frozen: Constants whose layouts are open too. They leave the set once they are chosen.
        """
        tensor, fsdp, expert, batch = (
            named_axes(f"--{flag}", self.given.get(flag), mesh) for flag in FLAGS
        )
        check_apart("--tensor", tensor, {"--batch_axis": batch, "--fsdp": fsdp})
        if self.shards_weights:
            _shard_weights(graphs, mesh, Kinds(tensor=tensor, fsdp=fsdp, expert=expert), frozen)
        inputs = [source for source in sources_of(list(graphs)) if source.kind == "input"]
        if "batch_axis" not in self.given:  # FSDP is a kind of data parallelism.
            _shard_batches(inputs, mesh, fsdp)
        elif batch and not any(map(_has_batch, inputs)):
            raise LayoutError(
                "--batch_axis splits the first dimension of the inputs, but none has one that can "
                "be split. If an input's rank is unknown, give it with --input_shape=NAME=?,128."
            )
        else:
            _shard_batches(inputs, mesh, batch)


def _has_batch(source: Source) -> bool:
    return bool(source.value.shape) and source.value.sizes[0] not in (0, 1)


def _shard_batches(inputs: Sequence[Source], mesh: Mesh, axes: Axes) -> None:
    for source in inputs:
        if axes and _has_batch(source) and not source.layout:
            source.value.layout = Layout.replicated(mesh, source.value.rank).with_dim(0, axes)


def _shard_weights(
    graphs: Mapping[Entry, Graph], mesh: Mesh, kinds: Kinds, frozen: set[Source]
) -> None:
    graph, sources = _joined(graphs)
    weights = [index for index, source in enumerate(sources) if _is_weight(source)]
    inputs = [index for index, source in enumerate(sources) if source.kind == "input"]
    layouts = parallel_layouts(graph, weights, mesh, kinds, inputs)
    for index, layout in layouts.items():
        source = sources[index]
        if layout.axes and (source in frozen or not source.layout):
            source.value.layout = layout
            frozen.discard(source)
    axes = tuple(dict.fromkeys(kinds.tensor + kinds.fsdp + kinds.expert))
    if mesh.count(axes) > 1 and not any(layout.axes for layout in layouts.values()):
        warnings.warn(
            f"No weight was found that {' or '.join(map(repr, axes))} could divide, so all stay "
            "whole. To shard one all the same, name it in a --layout.",
            stacklevel=1,
        )


def _is_weight(source: Source) -> bool:
    value = source.value
    return (
        source.kind in ("variable", "constant") and value.is_static and value.content != tf.string
    )


def _joined(graphs: Mapping[Entry, Graph]) -> tuple[Graph, list[Source]]:
    """All entries as one graph, and the source of each of its parameters.

    A weight then lies as suits all that use it. Unknown sizes get symbols, with which a dimension
    can be followed through a reshape.
    """
    params: dict[Source, Value] = {}
    joined = Graph()
    for entry, graph in graphs.items():
        sources = list(entry.parameters.values())
        copies = [Source(each.name, each.kind, each.value.like()) for each in sources]
        graph = unknown_sizes.with_symbols(graph, copies)
        own = [param for param in graph.params if not param.symbol]
        shared = {param: params.setdefault(source, param) for param, source in zip(own, sources)}
        for node in graph.nodes:
            node.inputs = [shared.get(value, value) for value in node.inputs]
        joined.nodes += graph.nodes
    joined.params = list(params.values())
    return joined, list(params)
