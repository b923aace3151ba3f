"""Whole models under each kind of parallelism. `pytest -m slow tests/keras` runs the rest."""

import functools

import keras
import pytest

import tf_dtensor_rewrite as dr
from tests.keras.twins import LOSS, assert_close, distributed, seeded

pytest.importorskip("keras_hub")

from tests.keras.architectures import ARCHITECTURES, TEXT

MESHES = {"data": {"data": 4}, "tensor": {"data": 2, "model": 2}, "fsdp": {"data": 4}}
QUICK = {("gpt2", "tensor"), ("recommender", "fsdp")}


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
    layouts = {"data": {}, "tensor": architecture.layouts, "fsdp": "fsdp"}[parallelism]
    model = distributed(seeded(architecture.build), layouts, MESHES[parallelism])
    assert_close(fit(model, architecture), unsharded(name), 1e-4)
    program = dr.keras.lower(model, architecture.x, architecture.y)
    assert [(f.op, f.bytes, f.source) for f in program.fallbacks if f.bytes] == []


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
    model = distributed(seeded(architecture.build), architecture.layouts)
    assert_close(generate(model), generate(seeded(architecture.build)), tol=0)
    program = model.generate_function.lower(TEXT, stop_token_ids=[2])
    carried = [v for node in program.graph.nodes if node.regions for v in node.outputs]
    (cache,) = (value for value in carried if value.rank == 6)
    assert cache.layout.specs == ("data", None, None, None, "model", None)
