"""The target for a program that has a mesh of GPUs."""

import dataclasses

from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.targets.gpu import place_on_host
from tf_dtensor_rewrite.targets.protocol import Job, OwnPasses, Pass, Target

PASSES: dict[str, Pass] = {
    "place_on_host": lambda graph, job: place_on_host.place_on_host(graph),
}


@dataclasses.dataclass(frozen=True)
class GpuTarget:
    """TensorFlow's executor runs GPUs as it does CPUs, with the same collective ops.

    Attributes:
        hosts: The target for the ops that stay on CPUs.
    """

    hosts: Target

    @property
    def shares_memory(self) -> bool:
        return self.hosts.shares_memory

    def backend(self) -> Backend:
        return self.hosts.backend()

    def hold_back(self, b: Builder, value: Value, until: Value) -> Value:
        return self.hosts.hold_back(b, value, until)

    def passes(self, job: Job) -> OwnPasses:
        return self.hosts.passes(job)._replace(unrolled=("place_on_host",))
