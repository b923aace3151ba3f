"""What the converter needs to know of a model, whichever kind of file it came from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.graph import Graph, Value
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.tf_private import GraphDef


@dataclasses.dataclass(eq=False)
class Source:
    """Something that a model reads: what --layout and --input_shape speak of.

    Attributes:
        kind: A "capture" is what passes through untouched, such as a table or an asset's path.
        value: Its type, and the layout that it has been given.
    """

    name: str
    kind: Literal["input", "variable", "constant", "capture"]
    value: Value

    @property
    def layout(self) -> Layout | None:
        return self.value.layout

    @property
    def is_in_pieces(self) -> bool:
        """Whether the converted model holds it as one piece a device."""
        return self.kind in ("variable", "constant") and self.layout is not None


@dataclasses.dataclass(eq=False)
class Entry:
    """One way to call a model: a signature, or some fetches of a GraphDef.

    Attributes:
        sources: By the names of the nodes that stand for them.
        outputs: As `import_graph` takes them.
        shapes: The whole shape of each result, once it is planned. It may have symbols.
    """

    name: str
    graph_def: GraphDef
    sources: Mapping[str, Source]
    outputs: Sequence[str]
    shapes: Sequence[Shape | None] = ()

    @property
    def parameters(self) -> dict[str, Source]:
        """The sources, but for constants without a layout, which stay in the graph."""
        return {n: s for n, s in self.sources.items() if s.kind != "constant" or s.layout}

    @property
    def inputs(self) -> list[Source]:
        return [source for source in self.sources.values() if source.kind == "input"]

    def graph(self) -> Graph:
        """A fresh graph, whose parameters are `parameters`."""
        params = {node: source.value.like() for node, source in self.parameters.items()}
        for param, source in zip(params.values(), self.parameters.values()):
            param.name, param.layout = source.name, source.layout
        return import_graph(self.graph_def, self.outputs, inputs=params)


class Feed(NamedTuple):
    """A source's piece on one device, or with no device, the whole of it."""

    source: Source
    device: str = ""


class Converted(NamedTuple):
    """An entry in stock TensorFlow ops, with whole results, and what feeds each parameter."""

    graph: Graph
    feeds: Sequence[Feed]


Rewrite = Callable[[GraphDef, Sequence[str]], GraphDef]
"""Runs some passes on a graph with these outputs."""

Inputs = Mapping[Source, np.ndarray]

Runner = Callable[[Entry, Inputs], Mapping[str, np.ndarray]]
"""Calls an entry with values for its inputs, and returns its outputs by name."""


class Model(Protocol):
    """A file that has been read."""

    path: Location
    entries: list[Entry]

    def write(self, converted: Mapping[Entry, Converted], path: Location) -> None:
        """Writes the same kind of file, with each entry in its converted form."""

    def write_after_passes(self, rewrite: Rewrite, path: Location) -> None:
        """Writes the same kind of file, with its graphs as `rewrite` makes them."""

    def runner(self, path: Location) -> Runner:
        """Loads this model, or what it was converted to, in plain TensorFlow."""


def sources_of(entries: Sequence[Entry]) -> list[Source]:
    return list(dict.fromkeys(source for entry in entries for source in entry.sources.values()))
