import keras
import numpy as np
import pytest

import tf_dtensor_rewrite as dr
from tests.keras.twins import LOSS, assert_same_use, mlp, seeded

pytestmark = pytest.mark.usefixtures("small_chunks")

LENGTH, VOCABULARY = 100, 11
_rng = np.random.default_rng(0)
TOKENS = _rng.integers(1, VOCABULARY, (2, LENGTH)).astype("int32")
MASK = np.arange(LENGTH) < [[LENGTH], [70]]


def with_attention(make_layer):
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = keras.layers.Embedding(VOCABULARY, 8, mask_zero=True)(tokens)
    x = x + make_layer()(x, x, use_causal_mask=True)
    return keras.Model(tokens, keras.layers.Dense(VOCABULARY)(x))


def llama():
    models = pytest.importorskip("keras_hub").models
    sizes = {"num_layers": 2, "hidden_dim": 16, "intermediate_dim": 24, "num_query_heads": 4}
    backbone = models.Llama3Backbone(VOCABULARY, num_key_value_heads=2, **sizes)
    return models.Llama3CausalLM(backbone)


MODELS = {
    "multi_head": lambda: with_attention(lambda: keras.layers.MultiHeadAttention(4, 4)),
    "dropout": lambda: with_attention(lambda: keras.layers.MultiHeadAttention(4, 4, dropout=0.2)),
    "grouped": lambda: with_attention(lambda: keras.layers.GroupQueryAttention(4, 4, 2)),
    "llama": llama,
}


@pytest.mark.parametrize(
    "name",
    ["dropout", *(pytest.param(n, marks=pytest.mark.slow) for n in MODELS if n != "dropout")],
)
def test_a_model_trains_on_a_sharded_sequence_without_whole_scores(name):
    x = {"token_ids": TOKENS, "padding_mask": MASK} if name == "llama" else TOKENS * MASK
    mesh = dr.Mesh({"data": 2, "sequence": 2})
    model = dr.keras.distribute(
        seeded(MODELS[name]), mesh, "fsdp", batch_axis="data", sequence_axis="sequence"
    )

    def fit(model):
        model.compile(keras.optimizers.SGD(0.1), LOSS)
        history = model.fit(x, TOKENS, epochs=2, shuffle=False, verbose=0).history
        return history["loss"], model.predict(x, verbose=0)

    assert_same_use([seeded(MODELS[name]), model], fit, 1e-4)
    program = dr.keras.lower(model, x, TOKENS)
    assert ("data", "sequence") in [p.layout.specs for p in program.placements if p.role == "input"]
    sizes = [value.size for node in program.graph.walk() for value in node.outputs]
    assert max(sizes) <= LENGTH * LENGTH // 2  # A device has four times as many scores.
    assert any(node.op == "Case" for node in program.graph.walk())


@pytest.mark.parametrize(("axis", "words"), [("seq", "the mesh has the axes"), ("x", "both 'x'")])
def test_a_sequence_axis_that_is_unknown_or_taken_is_refused(axis, words):
    with pytest.raises(dr.LayoutError, match=words):
        dr.keras.distribute(mlp(), dr.Mesh({"x": 2}), {}, batch_axis="x", sequence_axis=axis)
