import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import (
    AXES,
    LOSS,
    MEGATRON,
    X,
    Y,
    assert_same_use,
    distributed,
    mlp,
    seeded,
    specs,
    twins,
)

MEGATRON_SPECS = [(None, "model"), ("model",), ("model", None), (None,)]


def test_every_weight_becomes_a_sharded_variable_with_its_value():
    plain, model = twins()
    assert specs(model.weights) == MEGATRON_SPECS
    assert all(isinstance(weight.value, dr.Variable) for weight in model.weights)
    assert [shard.shape for shard in model.weights[0].value.shards] == [(6, 4), (6, 3)] * 2
    assert_same_use([plain, model], lambda _: 0, tol=0)


def test_the_first_matching_pattern_wins():
    model = distributed(mlp(), {"up/kernel": ["data", None], ".*kernel": [None, "model"]})
    assert specs(model.weights[::2]) == [("data", None), (None, "model")]


def device_mesh(first=0, axes=tuple(AXES)):
    return keras.distribution.DeviceMesh((2, 2), [*axes], [f"cpu:{first + i}" for i in range(4)])


def test_a_layout_map_keeps_its_meaning():
    layouts = keras.distribution.LayoutMap(device_mesh())
    layouts["experts/kernel"] = ("model", None)
    with pytest.raises(dr.LayoutError, match="matches no weight"):
        distributed(mlp(), layouts)
    layouts["up/kernel"], layouts["up.*bias"] = (None, "model"), ("model",)
    layouts["down/kernel"] = ("model",)
    assert specs(distributed(mlp(), layouts).weights) == MEGATRON_SPECS


def test_a_layout_on_another_mesh_is_refused():
    other = dr.Mesh(AXES, [f"CPU:{index}" for index in range(4, 8)])
    with pytest.raises(dr.MeshError, match=r"'up/kernel' is on .*\[None, 'model'\]"):
        distributed(mlp(), {"up/kernel": dr.Layout([None, "model"], other)})
    layouts = keras.distribution.LayoutMap(device_mesh())
    layouts["up/kernel"] = (None, "model")
    layouts["down/kernel"] = keras.distribution.TensorLayout(("model", None), device_mesh(4))
    with pytest.raises(dr.MeshError, match="different device meshes"):
        distributed(mlp(), layouts)
    for same in dr.Mesh(AXES), dr.Mesh.abstract(AXES):
        model = distributed(mlp(), {"up/kernel": dr.Layout([None, "model"], same)})
        assert specs(model.weights[:1]) == [(None, "model")]


def test_fsdp_shards_matrices_along_a_dimension_that_divides():
    model = distributed(mlp(), "fsdp", {"data": 3})
    assert specs(model.weights) == [("data", None), (None,), (None, "data"), (None,)]


def test_a_model_can_be_distributed_again():
    plain, model = twins()
    assert specs(distributed(model, "fsdp", {"data": 3}).weights)[0] == ("data", None)
    assert_same_use([plain, model], lambda m: m.predict_on_batch(X))


@pytest.mark.parametrize(
    ("layouts", "batch_axis", "message"),
    [
        ({".*up/kernal": [None, "model"]}, None, r"matches no weight.*\['up/kernel'"),
        ({"down/.*": [None, "model"]}, None, r"'down/bias'.* has rank 1"),
        ({"kernel": [None, "modle"]}, None, r"'kernel'.*Did you mean 'model'"),
        ({"(kernel": [None, None]}, None, r"'\(kernel'.*missing \)"),
        ({"kernel": "model"}, None, "one entry a dimension"),
        ({}, "dta", "Did you mean 'data'"),
        ("fsdp", None, "batch_axis"),
        ("zero", "data", "not 'zero'"),
    ],
)
def test_bad_layouts_are_refused_and_change_nothing(layouts, batch_axis, message):
    model = mlp()
    with pytest.raises(dr.LayoutError, match=message):
        dr.keras.distribute(model, dr.Mesh(AXES), layouts, batch_axis=batch_axis)
    assert not any(isinstance(weight.value, dr.Variable) for weight in model.weights)


def test_an_unbuilt_model_is_refused():
    with pytest.raises(ValueError, match="not built"):
        distributed(keras.Sequential([keras.layers.Dense(2)]), {})
    with pytest.raises(ValueError, match="No weight"), dr.keras.scope(dr.Mesh(AXES), {}):
        keras.Sequential([keras.layers.Dense(2)])


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.up = keras.layers.Dense(7, name="up", kernel_initializer="orthogonal")
        self.gain = keras.Variable(np.linspace(1, 2, 7), dtype="float32", name="gain")
        self.norm = keras.layers.BatchNormalization()
        self.down = keras.layers.Dense(6, name="down", kernel_initializer="he_normal")

    def call(self, x):
        hidden = self.norm(self.up(x) * self.gain)
        return self.down(hidden) + keras.ops.matmul(hidden, keras.ops.transpose(self.up.kernel))


def test_weights_born_in_a_scope_have_their_usual_values_and_train():
    def build():
        model = Tied()
        model(keras.Input((6,)))
        model.compile("adam", LOSS, metrics=["accuracy"])
        return model

    plain = seeded(build)
    with dr.keras.scope(dr.Mesh(AXES), MEGATRON | {"gain": ["model"]}, batch_axis="data"):
        model = seeded(build)
    assert specs([model.gain, *model.up.weights, *model.down.weights])[1:] == MEGATRON_SPECS
    assert specs([model.gain]) == [("model",)]
    assert_same_use([plain, model], lambda _: 0, tol=0)
    for each in plain, model:
        each.compile(keras.optimizers.SGD(0.1), LOSS)
    assert_same_use([plain, model], lambda m: [m.train_on_batch(X, Y) for _ in range(2)])
    assert ("data",) in {c.axes for c in dr.keras.lower(model, X, Y).collectives}
    assert not isinstance(mlp().weights[0].value, dr.Variable)


def test_a_scope_refuses_a_pattern_that_matched_nothing():
    scope = dr.keras.scope(dr.Mesh(AXES), {"upp/kernel": [None, "model"]})
    with pytest.raises(dr.LayoutError, match="'up/kernel'"), scope:
        mlp()


def test_a_model_too_large_to_hold_is_planned_on_an_abstract_mesh():
    width = 1 << 18
    with dr.keras.scope(dr.Mesh.abstract({"model": 64}), {"kernel": [None, "model"]}):
        model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(width)])
    model.compile("adam", "mse")
    batch = np.zeros((2, width), "float32")
    assert dr.keras.lower(model, batch, batch).peak_bytes_per_device < 4 * width**2 / 4


class Gate(keras.Layer):
    """It has no compute_output_shape, so Keras traces it."""

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], shape[-1]), name="kernel")

    def call(self, x):
        return x * keras.ops.matmul(x, self.kernel)


def gated():
    return keras.Sequential([keras.Input((6,)), Gate(name="gate")], name="gated")


def test_a_layer_that_keras_traces_for_its_shape_is_built_on_any_mesh():
    with dr.keras.scope(dr.Mesh.abstract({"data": 64}), "fsdp", batch_axis="data"):
        assert gated().output_shape == (None, 6)
    with dr.keras.scope(dr.Mesh(AXES), "fsdp", batch_axis="data"):
        model = seeded(gated)
    assert_same_use([seeded(gated), model], lambda m: (m(X), m.predict_on_batch(X)))


def test_a_plan_charges_each_device_for_its_own_part_of_the_batch():
    peaks = []
    for count in 2, 64:
        with dr.keras.scope(dr.Mesh.abstract({"data": count}), {}, batch_axis="data"):
            model = mlp()
        model.compile("sgd", LOSS)
        batch = tf.TensorSpec((4096 * count, 6)), np.zeros(4096 * count, "int32")
        peaks.append(dr.keras.lower(model, *batch).peak_bytes_per_device)
    assert peaks[1] < 1.1 * peaks[0]


def test_a_plan_names_the_layer_behind_each_collective():
    inner = keras.Sequential([keras.layers.Dense(6, name=n) for n in ("d", "d_1")], name="block")
    model = keras.Sequential([keras.Input((6,)), inner, Gate(name="gate")], name="net")
    distributed(model, {"d.*/kernel": ["model", None], "gate/kernel": ["model", None]})
    model.compile("sgd", "mse")
    sources = {collective.source for collective in dr.keras.lower(model, X, X).collectives}
    assert {"net/block/d", "net/block/d_1"} <= {s.removesuffix(" (gradient)") for s in sources}
    assert any(source.startswith("net/gate at test_layouts.py:") for source in sources)
    assert not any(source.startswith(__file__) for source in sources), sources


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Qwen", "Gemma", "QwenMoe", "Qwen3Moe"])
def test_keras_hubs_own_layout_maps_plan_on_an_abstract_mesh(family):
    backbone = getattr(pytest.importorskip("keras_hub").models, f"{family}Backbone")
    sizes = {"vocabulary_size": 64, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 32}
    sizes |= {"num_query_heads": 4, "num_key_value_heads": 2}
    if family in ("Gemma", "Qwen3Moe"):
        sizes["head_dim"] = 4
    if "Moe" in family:
        sizes |= {"moe_intermediate_dim": 8, "num_experts": 4}
    if family == "QwenMoe":
        sizes["shared_expert_intermediate_dim"] = 8
    layouts = backbone.get_layout_map(device_mesh(axes=("batch", "model")))
    with dr.keras.scope(dr.Mesh.abstract({"batch": 2, "model": 2}), layouts, batch_axis="batch"):
        model = backbone(**sizes)
    for weight in model.weights:
        want = {*layouts[weight.path].axes} - {None} if layouts[weight.path] else set()
        assert set(weight.value.layout.axes) == want, weight.path


def test_importing_the_package_loads_neither_the_hooks_nor_keras_hub():
    code = """if True:
        import sys, tf_dtensor_rewrite as dr
        assert "tf_dtensor_rewrite.keras" not in sys.modules
        dr.keras.distribute
        assert "keras_hub" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)
