"""Pipelines on the GPU target."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import LOSS, X, Y, assert_same_use, mlp, twins
from tests.oracle import grad
from tests.stages import chain, rows
from tests.targets.gpu.test_gpu_graphs import all_nodes, assert_runnable

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_gpu_support(), reason="this TensorFlow registers no GPU kernels"
)


@pytest.mark.parametrize("schedule", ["gpipe", "zero_bubble"])
def test_every_op_has_a_kernel_and_the_trips_overlap(schedule):
    path = [dr.Mesh({"x": 2}, [f"GPU:{i}", f"GPU:{i + 1}"]) for i in (0, 2, 4)]
    weights = [dr.TensorSpec([8, 8], tf.float32, rows(mesh)) for mesh in path]
    step = dr.function(grad(chain(path)), config=dr.Config(microbatches=4, schedule=schedule))
    graph_def = step.lower(dr.TensorSpec([64, 8], tf.float32, rows(path[0])), *weights).graph_def
    assert_runnable(graph_def)
    loops = [node for node in all_nodes(graph_def) if node.op == "While"]
    assert min(loop.attr["parallel_iterations"].i for loop in loops) > len(path)


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("cpus_as_gpus")
def test_compiled_stages_train_as_the_plain_model_does():
    def use(model):
        model.compile("adam", LOSS, jit_compile=True)
        return [model.train_on_batch(X, Y) for _ in range(2)]

    config = dr.Config(collectives="raw_ops", microbatches=3)
    layouts = dr.keras.Parallel(stages="stage")
    assert_same_use(twins(mlp, layouts, {"stage": 2, "data": 2}, config=config), use)
