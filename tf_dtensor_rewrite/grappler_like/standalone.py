"""Runs passes by name, from GraphDef to GraphDef."""

import dataclasses
import hashlib
from collections.abc import Sequence

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError, suggestion
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.exporter import export_graph
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.graph.ir import CALLS
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.fetches import Fetches
from tf_dtensor_rewrite.grappler_like.simplify.infer_shapes import infer_shapes
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import without_edges
from tf_dtensor_rewrite.targets.catalogue import READ_CONTROL_EDGES
from tf_dtensor_rewrite.tf_private import GraphDef

_CROSSINGS = "handle_cross_cluster_dependencies"

# These take any graph as it stands. The others take a function: placeholders for parameters, only
# the ops that the outputs need, and effects in the order of the list rather than of control edges.
_IN_PLACE = frozenset(
    {_CROSSINGS, "cluster_ops_by_policy", "mixed_precision_reduce", *pipeline.VERIFY}
)
_ON_EDGES = READ_CONTROL_EDGES | {
    "order_collectives",
    "open_lookups",
    "compile_marked",
    "cluster_ops_by_policy",
}
_ON_MESHES = frozenset({"propagate_layouts", "expand", "lower_collectives"})


def rewrite(
    graph_def: GraphDef,
    passes: str | Sequence[str],
    *,
    outputs: str | Sequence[str],
    config: Config | None = None,
) -> GraphDef:
    """Verifies a graph, runs the named passes on it, and returns the result as a new GraphDef.

    Args:
        passes: Names from `PASSES`, in the order to run them.
        outputs: The tensors (`y`, `y:1`) and ops (`^train`) to be fetched. They keep their names,
            but for `lower_collectives`, which makes `output_0`, `output_1`, ... of their blocks.
            Each runs the effects that it ran before, and no others.
    """
    names, outputs = _listed(passes), _listed(outputs)
    _check_request(graph_def, names, outputs)
    job = pipeline.Job(config or Config(), whole_tensors=_ON_MESHES.isdisjoint(names))
    in_place = _IN_PLACE.issuperset(names)
    graph = infer_shapes(import_graph(graph_def, outputs, prune=not in_place))
    actions = {node.name for node in graph.targets if not node.outputs}
    outputs = [f"^{name}" if name in actions else name for name in outputs]
    graph = pipeline.run(graph, pipeline.VERIFY, pipeline.Job(Config(uneven=job.config.uneven)))
    fetches = Fetches(graph, outputs)
    before = _export(graph, fetches) if in_place else None
    graph = _run(graph if in_place else _as_function(graph), names, job, fetches)
    after = _export(graph, fetches)
    return GraphDef.FromString(graph_def.SerializeToString()) if after == before else after


def _export(graph: Graph, fetches: Fetches) -> GraphDef:
    return export_graph(graph, fetches.names, waits=fetches.waits(graph))


def _listed(names: str | Sequence[str]) -> list[str]:
    return (
        [n.strip() for n in names.split(",") if n.strip()] if isinstance(names, str) else [*names]
    )


def _check_request(graph_def: GraphDef, names: Sequence[str], outputs: Sequence[str]) -> None:
    if not isinstance(graph_def, GraphDef):
        raise ValueError(
            f"rewrite takes a GraphDef, not a {type(graph_def).__name__}. For a concrete "
            "function, pass its graph.as_graph_def()."
        )
    for name in names:
        if not isinstance(name, str) or name not in pipeline.PASSES:
            raise ValueError(
                f"Unknown pass {name!r}.{suggestion(str(name), pipeline.PASSES)} The passes are "
                f"{', '.join(pipeline.PASSES)}."
            )
    if not outputs or not all(output and isinstance(output, str) for output in outputs):
        raise ValueError(f"outputs is {outputs!r}; name what will be fetched, as ['y', 'z:1'].")


def _as_function(graph: Graph) -> Graph:
    feeds = {node: node.output for node in graph.nodes if node.op == "Placeholder"}
    for node, value in feeds.items():
        value.node, value.name = None, node.name
    graph.params, graph.nodes = [*feeds.values()], [n for n in graph.nodes if n not in feeds]
    for node in graph.nodes:
        node.controls = tuple(control for control in node.controls if control not in feeds)
    return graph


def _run(graph: Graph, names: Sequence[str], job: pipeline.Job, fetches: Fetches) -> Graph:
    """Runs the passes, each with the order of effects in the form that it reads."""
    has_edges = True
    for name in names:
        if name in _ON_MESHES:
            _check_is_assigned(graph, name)
        if name in _ON_EDGES and not has_edges:
            graph, has_edges = fetches.order_effects(graph), True
        elif name not in _ON_EDGES | _IN_PLACE:
            graph, has_edges = without_edges(graph), name == "order_effects"
        graph = _run_one(graph, name, job, fetches)
    return graph if has_edges else fetches.order_effects(graph)


def _run_one(graph: Graph, name: str, job: pipeline.Job, fetches: Fetches) -> Graph:
    """Runs a pass so that it ties no output to the effects of another."""
    if not fetches.are_alike and name == "order_effects":
        return fetches.order_effects(graph)
    if not fetches.are_alike and name == "forward_variables":
        return graph  # It would hand one output a value that only another writes.
    policy = fetches.cluster_policy(job.config.cluster_policy, graph)
    job = dataclasses.replace(job, config=dataclasses.replace(job.config, cluster_policy=policy))
    results = graph.results
    graph = pipeline.run(graph, [name], job)
    if name == "lower_collectives":
        fetches.lowered(results, graph)
        _name_transfers_apart(graph)
    return graph


def _name_transfers_apart(graph: Graph) -> None:
    """A Send finds its Recv by name, also among those of other graphs in the same session."""
    transfers = [node for node in graph.walk() if node.op in ("Send", "Recv")]
    if transfers:
        content = export_graph(graph).SerializeToString(deterministic=True)
        digest = hashlib.sha256(content).hexdigest()[:16]
        for node in transfers:
            node.attrs = node.attrs | {"tensor_name": f"{node.attrs['tensor_name']}_{digest}"}


def _check_is_assigned(graph: Graph, name: str) -> None:
    for node in graph.walk():
        if node.op.startswith("DTensor") and (
            name != "lower_collectives" or "_axes" not in node.attrs
        ):
            raise UnsupportedError(
                f"{name} cannot take {node.origin}: collectives are made by expand, and only "
                "those are lowered. Start from the graph on whole tensors, with relayouts."
            )
        if node.op in CALLS or not node.mesh:
            raise UnsupportedError(
                f"{name} needs a flat graph in which every op has a mesh, which {node.origin} "
                f"does not fit. Run inline_calls and {_CROSSINGS} first."
            )
