"""The target for a program that has a TPU mesh.

The cores run computations: functions that XLA compiles and `strategy.run` starts on all replicas.
Most programs are one computation. The host runs whatever lies between them.

| Pass | Does |
|---|---|
| `outline_computations` | Puts a call in place of the ops that the cores run together. |
| `lower_computations` | Gives each XLA's collectives, and hides it from the host's passes. |
| `join_replicas` | After unrolling, makes one call of each computation's copies. |
| `replicate` | Makes that call a `strategy.run`. |
"""

import dataclasses
from collections.abc import Sequence

from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.collectives.xla import XlaBackend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.targets.protocol import Job, OwnPasses, Pass
from tf_dtensor_rewrite.targets.tpu import computations, kernels, replicate


def _check(program: Graph, job: Job) -> Graph:
    """Refuses a back end that cannot reach the cores, and ops that the cores cannot run."""
    meshes = program.meshes()
    if not any(mesh.device_type == "TPU" for mesh in meshes):
        return program
    target = TpuTarget(meshes, job.config)
    target.backend()
    return program if target.shares_memory else kernels.check_kernels(program)


PASSES: dict[str, Pass] = {
    "check_tpu_kernels": _check,
    "outline_computations": lambda graph, job: computations.outline_computations(graph),
    "lower_computations": lambda graph, job: replicate.lower_computations(graph, job.config),
    "join_replicas": lambda graph, job: replicate.join_replicas(graph),
    "replicate": lambda graph, job: replicate.replicate(graph),
}


@dataclasses.dataclass(frozen=True)
class TpuTarget:
    """With `Config(collectives="local")` the host stands in for the cores, and compiles nothing."""

    meshes: Sequence[Mesh]
    config: Config

    @property
    def shares_memory(self) -> bool:
        return self.config.collectives == "local"

    @property
    def runs_grappler(self) -> bool:
        return False

    def backend(self) -> Backend:
        if self.config.collectives == "raw_ops":
            raise MeshError('The "raw_ops" back end cannot reach a TPU. Use "xla" or "auto".')
        if any(len(mesh.local) < mesh.size for mesh in self.meshes):
            raise MeshError(
                "One process drives a TPU, so its other meshes must lie in that process."
            )
        return XlaBackend(shares_replicas=self.shares_memory)

    def passes(self, job: Job) -> OwnPasses:
        if self.shares_memory:
            return OwnPasses(unrolled=("join_replicas",))
        return OwnPasses(
            per_device=("outline_computations", "lower_computations"),
            unrolled=("join_replicas",),
            last=("replicate",),
        )
