"""`per_device` on the GPU target: on the lowered graph, and run on CPUs."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY
from tests.per_device import CASES, agree, with_gradients
from tests.targets.gpu.test_compile_segments import RAW_OPS, compiled
from tests.targets.gpu.test_gpu_graphs import GPUS, all_nodes, assert_runnable, lower

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_gpu_support(), reason="this TensorFlow registers no GPU kernels"
)


def only_by_default(*names):
    return [n if n in names else pytest.param(n, marks=pytest.mark.slow) for n in CASES]


@pytest.mark.parametrize("name", only_by_default("megatron", "loop of each device's own"))
def test_the_work_stays_on_the_gpus(name):
    case = CASES[name]
    graph_def = lower(with_gradients(case.on(GPUS)), *case.inputs)
    assert_runnable(graph_def)
    assert not [node.op for node in all_nodes(graph_def) if "CPU" in node.device]


@pytest.mark.usefixtures("cpus_as_gpus")
@pytest.mark.parametrize("name", only_by_default("gather and use"))
def test_compiled_segments_give_the_unsharded_answer(name):
    case, mesh = CASES[name], dr.Mesh(XY)
    step, plain = compiled(with_gradients(case.on(mesh))), with_gradients(case.plain_on(mesh))
    agree(step, plain, *case.inputs, mesh=mesh, config=RAW_OPS)
