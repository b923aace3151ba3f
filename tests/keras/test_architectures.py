"""Whole models under each kind of parallelism. `pytest -m slow tests/keras` runs the rest."""

import functools

import keras
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import AXES, LOSS, assert_close, distributed, seeded

pytest.importorskip("keras_hub")

from tests.keras.architectures import ARCHITECTURES, TEXT

MESHES = {"data": {"data": 4}, "fsdp": {"data": 4}, "tensor": AXES, "parallel": AXES}
QUICK = {("gpt2", "parallel"), ("recommender", "fsdp")}


def fit(model, architecture):
    # Some gradients are zero but for rounding, and Adam's default epsilon would magnify that.
    model.compile(optimizer=keras.optimizers.Adam(0.01, epsilon=1e-3), loss=LOSS)
    history = model.fit(architecture.x, architecture.y, epochs=3, shuffle=False, verbose=0)
    return history.history["loss"], model.get_weights()


@functools.cache
def unsharded(name):
    return fit(seeded(ARCHITECTURES[name].build), ARCHITECTURES[name])


@pytest.mark.parametrize(
    ("name", "parallelism"),
    [
        pytest.param(name, kind, marks=() if (name, kind) in QUICK else pytest.mark.slow)
        for name in ARCHITECTURES
        for kind in MESHES
    ],
)
def test_fit_matches_the_unsharded_model_and_gathers_for_no_fallback(name, parallelism):
    architecture = ARCHITECTURES[name]
    both = dr.keras.Parallel(tensor="model", fsdp="data")
    layouts = {"data": {}, "tensor": architecture.layouts, "fsdp": "fsdp", "parallel": both}
    model = distributed(seeded(architecture.build), layouts[parallelism], MESHES[parallelism])
    assert_close(fit(model, architecture), unsharded(name), 1e-4)
    program = dr.keras.lower(model, architecture.x, architecture.y)
    assert [(f.op, f.bytes, f.source) for f in program.fallbacks if f.bytes] == []


@pytest.mark.parametrize("rows", [8, 256])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "llama" else pytest.mark.slow)
        for name in ["gpt2", "llama", "gemma", "bert", "t5", "vit", "whisper", "mixtral"]
    ],
)
def test_parallel_moves_and_holds_no_more_than_layouts_written_by_hand(name, rows):
    architecture = ARCHITECTURES[name]
    batch = keras.tree.map_structure(
        lambda x: tf.TensorSpec([rows, *x.shape[1:]], x.dtype), (architecture.x, architecture.y)
    )

    def plan(layouts):
        with dr.keras.scope(dr.Mesh.abstract(AXES), layouts, batch_axis="data"):
            model = architecture.build()
        model.compile("adam", LOSS)
        return dr.keras.lower(model, *batch)

    found, by_hand = plan(dr.keras.Parallel(tensor="model")), plan(architecture.layouts)
    # With many rows the tokens are split too, and the norms' gradients are summed more widely.
    assert found.bytes_per_device <= by_hand.bytes_per_device * (1.01 if rows > 8 else 1)
    assert found.peak_bytes_per_device <= by_hand.peak_bytes_per_device


@pytest.mark.parametrize(
    ("name", "sampler"),
    [
        ("gpt2", "greedy"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("llama", "top_k"), ("gpt2", "beam"), ("mixtral", "top_p")]
        ),
    ],
)
def test_generate_gives_the_same_tokens_from_a_sharded_cache(name, sampler):
    def generate(model):
        seeded(lambda: model.compile(sampler=sampler))
        return model.generate(TEXT, stop_token_ids=[2])

    architecture = ARCHITECTURES[name]
    model = distributed(seeded(architecture.build), dr.keras.Parallel(tensor="model"))
    assert_close(generate(model), generate(seeded(architecture.build)), tol=0)
    program = model.generate_function.lower(TEXT, stop_token_ids=[2])
    carried = [v for node in program.graph.nodes if node.regions for v in node.outputs]
    (cache,) = (value for value in carried if value.rank == 6)
    assert cache.layout.specs == ("data", None, None, None, "model", None)
