import keras
import pytest

from tests.cli.models import in_clean_process

pytestmark = pytest.mark.slow

COMPARE = """
old, new = (tf.saved_model.load(path) for path in sys.argv[1:])
serve = new.signatures["serving_default"]
assert len({t.device for t in serve.captured_inputs}) == 4
(spec,) = serve.structured_input_signature[1].values()
for batch in (1, 3):
    x = tf.random.stateless_uniform([batch, *spec.shape[1:]], [1, batch], 0, 100, spec.dtype)
    want = old.serve(x).numpy()
    for got in (new.serve(x), serve(x)["output_0"]):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())
"""


def transformer():
    tokens = keras.Input([12], dtype="int32", name="tokens")
    x = keras.layers.Embedding(101, 32)(tokens)
    for block in range(2):
        normed = keras.layers.LayerNormalization()(x)
        x += keras.layers.MultiHeadAttention(4, 8)(normed, normed, use_causal_mask=True)
        hidden = keras.layers.Dense(64, "gelu", name=f"{block}_up")(x)
        x += keras.layers.Dense(32, name=f"{block}_down")(keras.layers.Dropout(0.1)(hidden))
    return keras.Model(tokens, keras.layers.Dense(101)(x))


def test_a_transformer_matches_with_one_all_reduce_a_layer(tmp_path, convert):
    keras.utils.set_random_seed(0)
    transformer().export(tmp_path / "in", verbose=False)
    out = convert(tmp_path / "in", "--mesh=model=4", "--tensor=model")
    assert "Collectives: 5\n" in convert.printed.out and "Fallbacks: none" in convert.printed.out
    in_clean_process(COMPARE, tmp_path / "in", out, devices=4)


@pytest.mark.timeout(900)
def test_resnet50_matches(tmp_path, convert):
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(
        weights=None, input_shape=(64, 64, 3), classifier_activation=None
    )
    model.export(tmp_path / "in", verbose=False)
    layouts = ("--layout=conv.*kernel=,,,model", "--layout=predictions/kernel=model,")
    out = convert(tmp_path / "in", "--mesh=model=4", *layouts)
    assert "Fallbacks: none" in convert.printed.out
    in_clean_process(COMPARE, tmp_path / "in", out, devices=4)
