"""Picks a program's target, and lists the passes of all targets."""

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.targets import cpu, gpu, tpu
from tf_dtensor_rewrite.targets.protocol import Pass, Target

PASSES: dict[str, Pass] = cpu.PASSES | gpu.PASSES | tpu.PASSES
"""Each of these leaves the ops of other kinds of device as they are."""

READ_CONTROL_EDGES = frozenset({"compile_segments", "lower_transposes", "fuse", "replicate"})
"""The passes that targets run last, when the order of effects is that of control edges."""


def target_for(program: Graph, config: Config) -> Target:
    """The target of the program's accelerators, or without any, that of CPUs."""
    meshes = program.meshes()
    kinds = {mesh.device_type for mesh in meshes}
    if "TPU" in kinds:
        return tpu.TpuTarget(meshes, config)
    if "GPU" in kinds:
        return gpu.GpuTarget(cpu.CpuTarget(meshes, config))
    return cpu.CpuTarget(meshes, config)
