"""A quantized model is sharded as the float one was, and answers as a plain quantized one."""

import keras
import numpy as np
import pytest

import tf_dtensor_rewrite as dr
from tests.keras.twins import AXES, assert_close, distributed, seeded, specs

TOKENS = np.random.default_rng(0).integers(0, 10, (4, 5))
LAYOUTS = {
    "embeddings": ["model", None],
    "(query|key|value)/kernel": [None, "model", None],
    "attention_output/kernel": ["model", None, None],
    "head/kernel.*": [None, "model"],  # It also matches the scale, of rank 1.
}
FLAT = [("model", None), *[(None, "model")] * 3, ("model", None), (None, "model")]


def attention():
    """No layer has a bias, so `quantize` leaves each without any weight for a moment."""
    tokens = keras.Input((5,), dtype="int32")
    x = keras.layers.Embedding(10, 16)(tokens)
    x = keras.layers.MultiHeadAttention(2, 4, use_bias=False)(x, x)
    return keras.Model(tokens, keras.layers.Dense(6, use_bias=False, name="head")(x))


def kernel_specs(model):
    return specs(weight for weight in model.weights if weight.name in ("kernel", "embeddings"))


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantizing_a_distributed_model_keeps_it_sharded(mode):
    plain, model = seeded(attention), distributed(seeded(attention), LAYOUTS)
    before = kernel_specs(model)
    for each in plain, model:
        each.quantize(mode)
    assert kernel_specs(model) == (FLAT if mode == "int4" else before)
    assert all(isinstance(weight.value, dr.Variable) for weight in model.weights)
    assert_close(model.predict_on_batch(TOKENS), plain.predict_on_batch(TOKENS))


def test_the_same_layouts_serve_a_model_that_is_quantized_already():
    model = attention()
    model.quantize("int4")
    want = model.predict_on_batch(TOKENS)
    distributed(model, {pattern.removesuffix(".*"): spec for pattern, spec in LAYOUTS.items()})
    assert kernel_specs(model) == FLAT
    assert_close(model.predict_on_batch(TOKENS), want)


def test_a_quantized_file_opens_sharded(tmp_path):
    heads = keras.layers.EinsumDense("ab,bcd->acd", (2, 4))
    plain = keras.Sequential([keras.Input((5,)), heads])
    plain.quantize("int4")
    plain.save(tmp_path / "int4.keras")
    with dr.keras.scope(dr.Mesh(AXES), {"kernel": [None, "model", None]}):
        model = keras.saving.load_model(tmp_path / "int4.keras")
    assert kernel_specs(model) == [(None, "model")]
    assert_close(model.predict_on_batch(TOKENS), plain.predict_on_batch(TOKENS))


def test_a_calibrated_kernel_is_sharded_along_its_outputs_whichever_way_it_is_stored():
    policy, inputs = "gptq/4/-1_from_float32", 50
    layers = [
        keras.layers.Dense(8, dtype=policy, name="head"),
        keras.layers.EinsumDense("ab,bcd->acd", (2, 4), dtype=policy, name="query"),
    ]
    layouts = {"head/kernel": [None, "model"], "query/kernel": [None, "model", None]}
    with dr.keras.scope(dr.Mesh(AXES), layouts):
        keras.Model(x := keras.Input((inputs,)), [layer(x) for layer in layers])
    kernels = [layer.quantized_kernel for layer in layers]
    wanted = [tuple(None if size == inputs else "model" for size in k.shape) for k in kernels]
    assert specs(kernels) == wanted and all(inputs in kernel.shape for kernel in kernels)
