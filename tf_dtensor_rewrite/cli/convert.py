"""Takes each entry of a model through the pipeline, with one layout for each weight in all."""

import functools
import itertools
import zlib
from collections.abc import Iterable, Sequence

from tf_dtensor_rewrite import progress
from tf_dtensor_rewrite.cli import auto, meshes, unknown_sizes
from tf_dtensor_rewrite.cli.boundary import with_whole_tensors
from tf_dtensor_rewrite.cli.matching import check_sizes_are_known, pinning_advice
from tf_dtensor_rewrite.cli.model import Converted, Entry, Source
from tf_dtensor_rewrite.cli.parallel import Parallel
from tf_dtensor_rewrite.collectives.groups import FIRST_SHARED_KEY, Instance, Instances
from tf_dtensor_rewrite.collectives.raw_ops import RawOpsBackend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import LayoutError, MeshError, UnsupportedError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, pinned_layout
from tf_dtensor_rewrite.graph.exporter import export_graph
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import fitted
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.report import Program, warn_of_large_gathers


def plan(
    entries: Sequence[Entry],
    given: Sequence[Mesh],
    config: Config,
    *,
    replicate: bool,
    parallel: Parallel,
    search: auto.Search | None,
) -> dict[Entry, Program]:
    """Partitions each entry, and gives its sources the layouts that they still lack.

    Args:
        given: The meshes of the flags. The first is the default.
        replicate: Whether a variable without a layout is replicated, or left as it is.
        parallel: What the axes are for. It shards what neither --layout nor an annotation places.
        search: How to search for the layouts that are still open after that.
    """
    chooses = (search or parallel.shards_weights) and len(given) == 1
    frozen = auto.open_constants(entries, given[0]) if chooses else set()
    graphs = {}
    for entry in entries:
        with progress.step(f"Simplifying {entry.name}"):
            graphs[entry] = pipeline.simplify(entry.graph(), config)
    sources = {entry: list(entry.parameters.values()) for entry in entries}
    default = _default_mesh(given, list(graphs.values()))

    def with_layouts(entry: Entry) -> Graph:
        """The entry's graph, with the layouts chosen so far."""
        graph = graphs[entry]
        for param, source in zip(graph.params, sources[entry]):
            param.layout = source.layout and fitted(source.layout, param)
        return meshes.copy_between_meshes(graph, sources[entry]) if given[1:] else graph

    for entry, graph in graphs.items():
        meshes.adopt_annotations(graph, sources[entry])
    with progress.step("Laying out the weights"):
        parallel.choose_layouts(graphs, default, frozen)

    def planned(entry: Entry) -> Program:
        if search:
            search.choose_layouts(with_layouts(entry), sources[entry], default, config, frozen)
        if replicate:
            meshes.replicate_variables(with_layouts(entry), sources[entry], default)
        graph = with_layouts(entry)
        if unknown_sizes.shards_unknown_size(graph, sources[entry]):
            graph = unknown_sizes.with_symbols(graph, sources[entry])
        _check_annotations(graph, sources[entry])
        shapes = [value.shape for value in graph.params + graph.results]
        entry.shapes = [value.shape and value.dims for value in graph.results]
        graph = _partition(graph, sources[entry], default, config)
        warn_of_large_gathers(graph)
        return Program(graph, functools.partial(export_graph, graph), shapes)

    programs = {}
    for entry in entries:
        with progress.step(f"Partitioning {entry.name}"):
            programs[entry] = planned(entry)
    return programs


def _partition(graph: Graph, sources: Sequence[Source], mesh: Mesh, config: Config) -> Graph:
    has_symbols = any(param.symbol for param in graph.params)
    if has_symbols and config.uneven == "error":
        raise LayoutError(f"An unknown size may be uneven: {pinning_advice(sources)}.")
    try:
        return pipeline.partition(graph, mesh, config)
    except (TypeError, UnsupportedError) as error:  # The first is a rule that computes with a Size.
        if not has_symbols:
            raise
        raise UnsupportedError(
            f"The model cannot be partitioned with a sharded size that is unknown ({error}). Leave "
            f"it unsharded, or {pinning_advice(sources)}."
        ) from None


def lower(programs: dict[Entry, Program], config: Config) -> dict[Entry, Converted]:
    """One back end serves all entries, so that no two of their transfers share a key."""
    together = Graph(nodes=[node for program in programs.values() for node in program.graph.nodes])
    for mesh in together.meshes():
        if len(mesh.local) < mesh.size:
            raise MeshError(
                f"The graph names {mesh}, but a converted model runs on the devices of one "
                "process. Annotate it with a mesh of such devices."
            )
    backend = pipeline.backend_for(together, config)
    if isinstance(backend, RawOpsBackend):
        backend.instances = _StoredInstances(programs.values())
    converted = {}
    for entry, program in programs.items():
        with progress.step(f"Lowering {entry.name}"):
            lowered = pipeline.finish(program.graph, backend, config)
        sources, shapes = list(entry.parameters.values()), entry.shapes
        converted[entry] = with_whole_tensors(lowered, program.graph, backend, sources, shapes)
    return converted


class _StoredInstances(Instances):
    """Draws instance keys from the plan, so that two models in one process do not share any.

    They lie above those that a running process hands out, and below those of a cluster.
    """

    def __init__(self, programs: Iterable[Program]) -> None:
        super().__init__(FIRST_SHARED_KEY)
        plans = repr([(program.placements, program.collectives) for program in programs])
        self._keys = itertools.count((1 << 28) + zlib.crc32(plans.encode()) % (1 << 29))

    def take(self, devices: tuple[str, ...], count: int = 1) -> Instance:
        return Instance.of(devices, next(self._keys))


def _default_mesh(given: Sequence[Mesh], graphs: Sequence[Graph]) -> Mesh:
    found = [*given]
    for graph in graphs:
        layouts = [pinned_layout(node) for node in graph.walk() if node.op in ANNOTATIONS]
        layouts += [value.layout for node in graph.walk() for value in node.outputs]
        found += graph.meshes() + [layout.mesh for layout in layouts if layout]
    if not found:
        raise MeshError(
            "There is no mesh, in the flags or in the graph. Give one, such as "
            "--mesh=data=2,model=4, or choose passes that need none with --passes."
        )
    return found[0]


def _check_annotations(graph: Graph, sources: Sequence[Source]) -> None:
    for node in graph.walk():
        if node.op in ANNOTATIONS and (layout := pinned_layout(node)):
            shape = node.output.shape and node.output.dims
            check_sizes_are_known(layout, shape, str(node.origin), sources)
