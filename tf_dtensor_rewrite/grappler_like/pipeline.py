"""The order of the passes. The decorator, Keras and the command line all come through here."""

from tf_dtensor_rewrite.collectives.local import LocalBackend
from tf_dtensor_rewrite.collectives.raw_ops import RawOpsBackend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.grappler_like.assign_meshes import assign_meshes
from tf_dtensor_rewrite.grappler_like.expand import expand
from tf_dtensor_rewrite.grappler_like.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.forward_variables import forward_variables
from tf_dtensor_rewrite.grappler_like.fuse import fuse
from tf_dtensor_rewrite.grappler_like.inline_calls import inline_calls
from tf_dtensor_rewrite.grappler_like.lower_collectives import lower_collectives
from tf_dtensor_rewrite.grappler_like.order_effects import order_effects
from tf_dtensor_rewrite.grappler_like.propagate_layouts import propagate_layouts
from tf_dtensor_rewrite.grappler_like.prune import prune
from tf_dtensor_rewrite.layouts import Mesh


def simplify(graph: Graph) -> Graph:
    """An imported graph as one flat list of ops, with every shape that can be known."""
    return prune(fold_constants(inline_calls(graph)))


def partition(graph: Graph, mesh: Mesh | None, config: Config) -> Graph:
    """The per-device program, with abstract collectives. Consumes the simplified graph."""
    graph = assign_meshes(prune(forward_variables(graph)), mesh)
    return prune(expand(propagate_layouts(graph)))


def backend_for(program: Graph, config: Config) -> LocalBackend:
    """A fresh back end of the kind that the config and the program's devices call for."""
    meshes = program.meshes()
    one_host = all(m.device_type == "CPU" and len(m.local) == m.size for m in meshes)
    if config.collectives == "xla":
        raise MeshError('The "xla" back end needs a mesh made with Mesh(axes, strategy=...).')
    if config.collectives == "local" and any(len(mesh.local) < mesh.size for mesh in meshes):
        raise MeshError('The "local" back end cannot reach other processes. Use "raw_ops".')
    is_local = config.collectives == "local" or (config.collectives == "auto" and one_host)
    return LocalBackend() if is_local else RawOpsBackend()


def finish(program: Graph, backend: LocalBackend, config: Config) -> Graph:
    """The graph that this process runs, in stock TensorFlow ops. Leaves the program as it is."""
    graph = order_effects(prune(lower_collectives(program, backend)))
    return prune(fuse(graph)) if config.fuse else graph
