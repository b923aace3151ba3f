"""The target for CPUs, of one process or of several. An abstract mesh is planned as for these."""

import dataclasses
from collections.abc import Callable, Sequence

from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.collectives.local import LocalBackend
from tf_dtensor_rewrite.collectives.raw_ops import RawOpsBackend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.targets.cpu import (
    fuse,
    lower_products,
    lower_transposes,
    share_scalars,
    update_in_place,
    use_onednn,
)
from tf_dtensor_rewrite.targets.protocol import Job, OwnPasses, Pass


def _unless_portable(rewrite: Callable[[Graph], Graph]) -> Pass:
    """A pass that suits a graph to this process's kernels, and so leaves one that may be stored."""
    return lambda graph, job: graph if job.portable else rewrite(graph)


PASSES: dict[str, Pass] = {
    "share_scalars": lambda graph, job: share_scalars.share_scalars(graph),
    "update_in_place": lambda graph, job: update_in_place.update_in_place(graph),
    "lower_products": lambda graph, job: lower_products.lower_products(graph),
    "use_onednn": _unless_portable(use_onednn.use_onednn),
    "lower_transposes": _unless_portable(lower_transposes.lower_transposes),
    "fuse": lambda graph, job: fuse.fuse(graph),
}


@dataclasses.dataclass(frozen=True)
class CpuTarget:
    """TensorFlow's executor runs the ops one by one, but for the clusters where XLA is faster."""

    meshes: Sequence[Mesh]
    config: Config

    @property
    def shares_memory(self) -> bool:
        if self.config.collectives == "auto":
            return all(mesh.shares_memory for mesh in self.meshes)
        return self.config.collectives == "local"

    @property
    def runs_grappler(self) -> bool:
        return False

    def backend(self) -> Backend:
        if self.config.collectives == "xla":
            raise MeshError('The "xla" back end needs a mesh made with Mesh(axes, strategy=...).')
        spans_processes = any(len(mesh.local) < mesh.size for mesh in self.meshes)
        if self.config.collectives == "local" and spans_processes:
            raise MeshError('The "local" back end cannot reach other processes. Use "raw_ops".')
        return LocalBackend() if self.shares_memory else RawOpsBackend()

    def passes(self, job: Job) -> OwnPasses:
        compiling = ("fuse", "prune") if self.config.fuse else ()
        # The user's cluster policies look for the ops that the user wrote.
        if self.config.oplist or self.config.cluster_policy:
            return OwnPasses(last=compiling)
        return OwnPasses(
            per_device=("share_scalars", "update_in_place", "lower_products", "use_onednn"),
            last=("lower_transposes", *compiling),
        )
