"""Refuses what a TPU cannot run while the program is lowered, not when XLA compiles it."""

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Node, kernels
from tf_dtensor_rewrite.graph.kernels import is_tpu_build
from tf_dtensor_rewrite.graph.ops import BLOCK_INDEX
from tf_dtensor_rewrite.layouts.replicas import strategy_of
from tf_dtensor_rewrite.targets.tpu.computations import CHECKS, cores_of, needs_the_host
from tf_dtensor_rewrite.targets.tpu.substitutes import substitute

NOT_BRIDGED = """
    BesselI0 BesselI1 Bincount DenseBincount EuclideanNorm LogMatrixDeterminant MatrixDeterminant
    MatrixDiagPartV2 MatrixDiagV2 MaxPoolGradGradV2 MaxPoolGradV2 MaxPoolV2 RandomGammaGrad
    ResourceApplyAdaMax ResourceApplyAdadelta ResourceApplyAdagradDA ResourceApplyAddSign
    ResourceApplyPowerSign ResourceApplyProximalGradientDescent ResourceScatterDiv
    ResourceScatterMax ResourceScatterMin ResourceScatterMul Reverse UniqueV2 UnravelIndex
""".split()
"""XLA has kernels for these ops, but TensorFlow's TPU bridge, which runs first, refuses them."""

_COLLECTIVES = {*abstract.KINDS, abstract.ALL_SCATTER}
_ON_THE_HOST = (*CHECKS, "Print", "Timestamp")
_ON_A_CPU = "Run it outside the function, or on a CPU mesh by way of dr.copy_to_mesh."


def check_kernels(program: Graph) -> Graph:
    tpus = [mesh for mesh in program.meshes() if mesh.device_type == "TPU"]
    for mesh in tpus:
        strategy_of(mesh.devices)
    for node in substitute(program).walk():
        if node.mesh not in tpus or needs_the_host(node):
            continue
        if problem := next(_problems(node), None):
            raise UnsupportedError(f"{node.origin} cannot run on a TPU: {problem}")
    return program


def _problems(node: Node) -> Iterator[str]:
    """Each reason why the cores cannot run the op, with the way out."""
    if node.regions or node.op in (BLOCK_INDEX, "Const", *_ON_THE_HOST):
        return
    if node.op not in _COLLECTIVES:
        yield from _missing_kernel(node.op, node.attrs)
    elif cores_of(node) and not node.output.is_static:
        yield (
            f"a value of shape {node.output.shape} moves between cores, and XLA's collectives need "
            "every size. Give it a static shape, with a mask in place of a selection."
        )
    for value in node.outputs:  # Some ops have a dtype that no attribute names.
        if value.dtype not in _dtypes():
            yield f"it makes {value.dtype.name} values, which a TPU cannot hold. {_ON_A_CPU}"
    if node.op == "EmptyTensorList" and node.inputs[1].tolist() == -1:
        yield "XLA needs a bound on a loop that is differentiated. Set its `maximum_iterations`."


def _missing_kernel(op: str, attrs: dict[str, Any]) -> Iterator[str]:
    misfits = kernels.misfits(op, attrs, _compiler())
    if not misfits or op in NOT_BRIDGED:
        yield f"{op} has no TPU kernel. {_ON_A_CPU}"
    elif all(misfits):
        yield f"{op} has no TPU kernel for {min(misfits, key=len)[0].name}. Use another dtype."


def _compiler() -> str:
    """Only tensorflow-tpu lists a TPU's kernels. XLA's for the CPU are nearly the same."""
    return "XLA_TPU_JIT" if is_tpu_build() else "XLA_CPU_JIT"


@functools.cache
def _dtypes() -> set[tf.DType]:
    """The dtypes that a TPU can hold: those of XLA's constants but strings, and handles."""
    constants = kernels.kernel_constraints("Const", _compiler())[0]["dtype"]
    return (constants - {tf.string}) | {tf.resource, tf.variant}
