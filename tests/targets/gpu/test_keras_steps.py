"""Keras's training steps under jit_compile, with CPUs standing in for the GPUs."""

import keras
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.architectures import ARCHITECTURES
from tests.keras.twins import AXES, LOSS, X, Y, assert_same_use, distributed, mlp, twins
from tf_dtensor_rewrite.cost.flops import flops
from tf_dtensor_rewrite.graph.ops import VIEWS
from tf_dtensor_rewrite.grappler_like.cluster.levels import communicates
from tf_dtensor_rewrite.tf_private import MUST_COMPILE

pytestmark = [
    pytest.mark.skipif(not tf.test.is_built_with_gpu_support(), reason="no GPU kernels are listed"),
    pytest.mark.usefixtures("cpus_as_gpus"),
]

RAW_OPS = dr.Config(collectives="raw_ops")
MOVES_NOTHING = VIEWS | {"Const", "Identity", "Bitcast", "ReadVariableOp"}


@pytest.fixture
def mixed_bfloat16():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    yield
    keras.mixed_precision.set_global_policy("float32")


def lowered_step(name, layouts, axes):
    architecture, graphs = ARCHITECTURES[name], []
    config = dr.Config(collectives="raw_ops", after_pass=lambda _, graph: graphs.append(graph))
    model = distributed(architecture.build(), layouts, axes, config=config)
    model.compile("adamw", LOSS, jit_compile=True)
    assert dr.keras.lower(model, architecture.x, architecture.y).graph_def
    return graphs[-1]


def traffic(node):
    """The bytes that an op reads and writes in its device's memory."""
    if node.op in MOVES_NOTHING:
        return 0
    return sum(value.nbytes for value in (*node.inputs, *node.outputs))


def cost_of(graph, cost, *, in_xla):
    """The cost of the ops that are compiled, or of those that are not."""
    total = 0
    for node in graph.nodes:
        for region in node.regions:
            if not region.attrs.get(MUST_COMPILE):
                total += cost_of(region, cost, in_xla=in_xla)
            elif in_xla:
                total += sum(cost(inner) for inner in region.walk() if not inner.regions)
        if not (node.regions or in_xla or communicates(node)):
            total += cost(node)
    return total


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "resnet", "bert"])
@pytest.mark.parametrize("plan", ["one device", "data parallel", "fsdp", "tensor parallel"])
def test_nearly_all_of_a_step_is_compiled(mixed_bfloat16, name, plan):
    layouts = {"fsdp": "fsdp", "tensor parallel": ARCHITECTURES[name].layouts}.get(plan, {})
    axes = {"one device": {"data": 1}, "tensor parallel": AXES}.get(plan, {"data": 4})
    graph = lowered_step(name, layouts, axes)
    for cost in (flops, traffic):
        inside, outside = (cost_of(graph, cost, in_xla=in_xla) for in_xla in (True, False))
        assert inside >= 0.99 * (inside + outside) > 0
    if plan == "one device":
        assert sum(bool(node.regions) for node in graph.nodes) == 1


@pytest.mark.parametrize("axes", [{"data": 1, "model": 1}, AXES])
def test_a_compiled_model_trains_and_predicts_as_plain_keras_does(axes):
    def use(model):
        model.compile("adam", LOSS, metrics=["accuracy"], jit_compile=True)
        history = model.fit(X[:8], Y[:8], 8, epochs=2, shuffle=False, verbose=0).history
        return history, model.predict(X[:8], verbose=0)

    assert_same_use(twins(mlp, axes=axes, config=RAW_OPS), use)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "resnet", "bert", "lstm"])
def test_a_compiled_architecture_trains_as_plain_keras_does(name):
    architecture = ARCHITECTURES[name]

    def use(model):
        model.compile(keras.optimizers.SGD(0.01, 0.9), LOSS, jit_compile=True)
        return [model.train_on_batch(architecture.x, architecture.y) for _ in range(2)]

    assert_same_use(twins(architecture.build, architecture.layouts, config=RAW_OPS), use, 1e-3)
