"""What the pipeline and its passes may ask of a program's target."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.layouts import Mesh


@dataclasses.dataclass(frozen=True)
class Job:
    """What a pass may need besides the graph.

    Attributes:
        mesh: Where values that have no mesh go.
        backend: What lowers the collectives. By default, a fresh one from the target.
        whole_tensors: Whether the graph stays as it is, with no later pass to cut it into blocks.
        portable: Whether the graph may be stored, and run by another build of TensorFlow.
    """

    config: Config
    mesh: Mesh | None = None
    backend: Backend | None = None
    whole_tensors: bool = False
    portable: bool = True


Pass = Callable[[Graph, Job], Graph]
"""A pass may change the graph that it is given."""


class OwnPasses(NamedTuple):
    """The names of the passes that a target adds to the pipeline, by where they run.

    Attributes:
        per_device: On the one program for all devices, which still has abstract collectives.
        unrolled: On the graph with a copy of each op for each device, in program order.
        last: On that graph once control edges order its effects, and after the user's clusters.
    """

    per_device: Sequence[str] = ()
    unrolled: Sequence[str] = ()
    last: Sequence[str] = ()


class Target(Protocol):
    """The devices of one program: their collectives, their kernels and their compiler.

    A program may have meshes of several kinds. Its target is that of its accelerators, which also
    sees to the ops on their hosts.
    """

    @property
    def shares_memory(self) -> bool:
        """Whether collectives are plain graph edges between devices that share their buffers."""

    @property
    def runs_grappler(self) -> bool:
        """Whether TensorFlow's own graph optimiser should go over the finished graph."""

    def backend(self) -> Backend:
        """A fresh back end. Raises a MeshError if `Config.collectives` cannot reach the devices."""

    def passes(self, job: Job) -> OwnPasses:
        """The passes that choose kernels and compile clusters."""
