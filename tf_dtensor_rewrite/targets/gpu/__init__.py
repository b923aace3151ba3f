"""The target for a program that has a mesh of GPUs."""

import dataclasses

from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.targets.gpu import compile_segments, place_on_host
from tf_dtensor_rewrite.targets.protocol import Job, OwnPasses, Pass, Target

PASSES: dict[str, Pass] = {
    "place_on_host": lambda graph, job: place_on_host.place_on_host(graph, portable=job.portable),
    "compile_segments": lambda graph, job: compile_segments.compile_segments(graph),
}


@dataclasses.dataclass(frozen=True)
class GpuTarget:
    """XLA compiles what the user asked it to, and TensorFlow's executor runs the rest.

    Attributes:
        hosts: The target for the ops that stay on CPUs.
    """

    hosts: Target

    @property
    def shares_memory(self) -> bool:
        return self.hosts.shares_memory

    @property
    def runs_grappler(self) -> bool:
        """Grappler picks cuDNN's data layouts and its fused kernels, which no pass here does."""
        return True

    def backend(self) -> Backend:
        return self.hosts.backend()

    def passes(self, job: Job) -> OwnPasses:
        on_hosts = self.hosts.passes(job)
        compiling = ("compile_segments",) if job.config.fuse else ()
        return OwnPasses(on_hosts.per_device, ("place_on_host",), (*compiling, *on_hosts.last))
