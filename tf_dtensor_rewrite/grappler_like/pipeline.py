"""The order of the passes. The decorator, Keras and the command line all come through here."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.collectives.local import LocalBackend
from tf_dtensor_rewrite.collectives.raw_ops import RawOpsBackend
from tf_dtensor_rewrite.collectives.xla import XlaBackend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.collector import collector_paused
from tf_dtensor_rewrite.grappler_like.cluster_ops_by_policy import cluster_ops_by_policy
from tf_dtensor_rewrite.grappler_like.expand import expand
from tf_dtensor_rewrite.grappler_like.expand.compose_exchanges import compose_exchanges
from tf_dtensor_rewrite.grappler_like.handle_cross_cluster_dependencies import (
    handle_cross_cluster_dependencies,
)
from tf_dtensor_rewrite.grappler_like.lower.lower_collectives import lower_collectives
from tf_dtensor_rewrite.grappler_like.lower.order_collectives import order_collectives
from tf_dtensor_rewrite.grappler_like.lower.span_processes import span_processes
from tf_dtensor_rewrite.grappler_like.mixed_precision_reduce import mixed_precision_reduce
from tf_dtensor_rewrite.grappler_like.plan.propagate_layouts import propagate_layouts
from tf_dtensor_rewrite.grappler_like.plan.reorder_rows import reorder_rows
from tf_dtensor_rewrite.grappler_like.schedule.bucket_reductions import bucket_reductions
from tf_dtensor_rewrite.grappler_like.schedule.order_effects import order_effects
from tf_dtensor_rewrite.grappler_like.schedule.regather_weights import regather_weights
from tf_dtensor_rewrite.grappler_like.simplify.find_batch_indices import find_batch_indices
from tf_dtensor_rewrite.grappler_like.simplify.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.simplify.forward_variables import forward_variables
from tf_dtensor_rewrite.grappler_like.simplify.hoist_invariants import hoist_invariants
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import inline_calls
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.simplify_arithmetic import simplify_arithmetic
from tf_dtensor_rewrite.grappler_like.simplify.unflatten_matmuls import unflatten_matmuls
from tf_dtensor_rewrite.grappler_like.simplify.xla_meaning import compile_marked
from tf_dtensor_rewrite.grappler_like.slices import slices
from tf_dtensor_rewrite.grappler_like.verify_collectives import verify_collectives
from tf_dtensor_rewrite.grappler_like.verify_layouts import verify_layouts
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.targets import tpu
from tf_dtensor_rewrite.targets.cpu.fuse import fuse
from tf_dtensor_rewrite.targets.cpu.lower_products import lower_products
from tf_dtensor_rewrite.targets.cpu.update_in_place import update_in_place
from tf_dtensor_rewrite.targets.cpu.use_onednn import use_onednn
from tf_dtensor_rewrite.targets.gpu.place_on_host import place_on_host


@dataclasses.dataclass(frozen=True)
class Job:
    """What a pass may need besides the graph.

    Attributes:
        mesh: Where values that have no mesh go.
        backend: What lowers the collectives. By default, a fresh one from `backend_for`.
        whole_tensors: Whether the graph stays as it is, with no later pass to cut it into blocks.
        portable: Whether the graph may be stored, and run by another build of TensorFlow.
    """

    config: Config
    mesh: Mesh | None = None
    backend: Backend | None = None
    whole_tensors: bool = False
    portable: bool = True


PASSES: dict[str, Callable[[Graph, Job], Graph]] = {
    "verify_layouts": lambda graph, job: verify_layouts(graph, job.config.uneven),
    "verify_collectives": lambda graph, job: verify_collectives(graph),
    "inline_calls": lambda graph, job: inline_calls(graph),
    "fold_constants": lambda graph, job: fold_constants(graph),
    "unflatten_matmuls": lambda graph, job: unflatten_matmuls(graph),
    "slices": lambda graph, job: slices(graph),
    "prune": lambda graph, job: prune(graph),
    "find_batch_indices": lambda graph, job: find_batch_indices(graph),
    "simplify_arithmetic": lambda graph, job: simplify_arithmetic(graph),
    "hoist_invariants": lambda graph, job: hoist_invariants(graph),
    "forward_variables": lambda graph, job: forward_variables(graph),
    "handle_cross_cluster_dependencies": lambda graph, job: handle_cross_cluster_dependencies(
        graph, job.mesh, whole_tensors=job.whole_tensors
    ),
    "propagate_layouts": lambda graph, job: propagate_layouts(graph),
    "reorder_rows": lambda graph, job: reorder_rows(graph),
    "expand": lambda graph, job: expand(graph),
    "compose_exchanges": lambda graph, job: compose_exchanges(graph),
    "regather_weights": lambda graph, job: regather_weights(graph),
    "bucket_reductions": lambda graph, job: bucket_reductions(
        graph, shared_memory=is_local(graph, job.config)
    ),
    "mixed_precision_reduce": lambda graph, job: mixed_precision_reduce(
        graph, job.config.bf16_max_group_size
    ),
    "check_tpu_kernels": lambda graph, job: tpu.check_kernels(graph, job.config),
    "span_processes": lambda graph, job: span_processes(graph),
    "update_in_place": lambda graph, job: update_in_place(graph),
    "lower_products": lambda graph, job: lower_products(graph),
    "use_onednn": lambda graph, job: graph if job.portable else use_onednn(graph),
    "lower_collectives": lambda graph, job: lower_collectives(
        graph, job.backend or backend_for(graph, job.config)
    ),
    "place_on_host": lambda graph, job: place_on_host(graph),
    "order_effects": lambda graph, job: order_effects(graph),
    "compile_marked": lambda graph, job: compile_marked(graph),
    "order_collectives": lambda graph, job: order_collectives(graph),
    "cluster_ops_by_policy": lambda graph, job: cluster_ops_by_policy(graph, job.config),
    "fuse": lambda graph, job: fuse(graph),
}
"""Every pass by its name. A pass may change the graph that it is given."""

VERIFY = ("verify_layouts", "verify_collectives")
SIMPLIFY = ("inline_calls", "fold_constants", "unflatten_matmuls", "slices", "prune")
PARTITION = (
    *VERIFY,
    "find_batch_indices",
    "simplify_arithmetic",
    "hoist_invariants",
    "forward_variables",
    "prune",
    "handle_cross_cluster_dependencies",
    "propagate_layouts",
    "reorder_rows",
    "expand",
    "prune",
    "compose_exchanges",
    "prune",
    "regather_weights",
    "prune",
    "bucket_reductions",
    "mixed_precision_reduce",
    "check_tpu_kernels",
)
TUNE = ("update_in_place", "lower_products", "use_onednn")
FINISH = (
    "span_processes",
    *TUNE,
    "prune",
    "lower_collectives",
    "prune",
    "place_on_host",
    "order_effects",
    "order_collectives",
    "compile_marked",
    "cluster_ops_by_policy",
)
FUSE = ("fuse", "prune")


@collector_paused()
def run(graph: Graph, names: Iterable[str], job: Job) -> Graph:
    """Runs passes in turn, and shows the graph to `Config.after_pass` after each."""
    for name in names:
        graph = PASSES[name](graph, job)
        if job.config.after_pass:
            job.config.after_pass(name, graph)
    return graph


def simplify(graph: Graph, config: Config | None = None) -> Graph:
    """An imported graph as one flat list of ops, with every shape that can be known."""
    return run(graph, SIMPLIFY, Job(config or Config()))


def partition(graph: Graph, mesh: Mesh | None, config: Config) -> Graph:
    """The per-device program, with abstract collectives. Consumes the simplified graph."""
    return run(graph, PARTITION, Job(config, mesh))


def finish(program: Graph, backend: Backend, config: Config, *, portable: bool = True) -> Graph:
    """The graph that this process runs, in stock TensorFlow ops. Leaves the program as it is."""
    if isinstance(backend, XlaBackend):
        return tpu.finish(program, backend)
    names: Sequence[str] = FINISH + FUSE if config.fuse else FINISH
    if config.oplist or config.cluster_policy:  # They look for the ops that the user wrote.
        names = [name for name in names if name not in TUNE]
    return run(program.copy(), names, Job(config, backend=backend, portable=portable))


def backend_for(program: Graph, config: Config) -> Backend:
    """A fresh back end of the kind that the config and the program's devices call for."""
    meshes = program.meshes()
    if any(mesh.device_type == "TPU" for mesh in meshes):
        return tpu.backend_for(meshes, config)
    if config.collectives == "xla":
        raise MeshError('The "xla" back end needs a mesh made with Mesh(axes, strategy=...).')
    if config.collectives == "local" and any(len(mesh.local) < mesh.size for mesh in meshes):
        raise MeshError('The "local" back end cannot reach other processes. Use "raw_ops".')
    return LocalBackend() if is_local(program, config) else RawOpsBackend()


def is_local(program: Graph, config: Config) -> bool:
    """Whether the program's collectives will be plain graph edges."""
    one_host = all(mesh.shares_memory for mesh in program.meshes())
    return config.collectives == "local" or (config.collectives == "auto" and one_host)
