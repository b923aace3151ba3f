"""Times distilgpt2's `model(x)`, `generate` and `fit` on four logical devices beside plain Keras.

python -m benchmarks.keras_fit [--parallelism tensor,fsdp,both] [--batch 4] [--length 64]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import keras_hub
import numpy as np

import tf_dtensor_rewrite as dr
from benchmarks.__main__ import timed
from tf_dtensor_rewrite.keras import Parallel

DEVICES = 4
PROMPT_LENGTH = 8
PARALLELISMS = {
    "tensor": ({"model": 4}, Parallel(tensor="model"), None),
    "fsdp": ({"data": 4}, Parallel(fsdp="data"), "data"),
    "both": ({"data": 2, "model": 2}, Parallel(tensor="model", fsdp="data"), "data"),
    "zero": ({"data": 4}, Parallel(optimizer="data"), "data"),
    "data": ({"data": 4}, Parallel(), "data"),
}


def load(name: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2", preprocessor=None)
    model.compile(optimizer=keras.optimizers.Adam(5e-5), sampler="greedy")
    if name in PARALLELISMS:
        axes, parallel, batch_axis = PARALLELISMS[name]
        dr.keras.distribute(model, dr.Mesh(axes), parallel, batch_axis=batch_axis)
    return model


def fit(model: keras.Model, tokens: np.ndarray) -> tuple[float, Any]:
    """One step of `fit`, timed between its callbacks, which leaves out making the dataset."""
    marks: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: marks.append(time.perf_counter()),
        on_train_batch_end=lambda batch, logs: marks.append(time.perf_counter()),
    )
    x = {"token_ids": tokens, "padding_mask": tokens >= 0}
    history = model.fit(
        x, np.roll(tokens, -1, 1), len(tokens), callbacks=[clock], shuffle=False, verbose=0
    )
    return marks[1] - marks[0], history.history["loss"]


def generate(model: keras.Model, tokens: np.ndarray) -> tuple[float, Any]:
    prompts = {"token_ids": tokens, "padding_mask": np.indices(tokens.shape)[1] < PROMPT_LENGTH}
    return timed(lambda: model.generate(prompts, stop_token_ids=None)["token_ids"])


def call(model: keras.Model, tokens: np.ndarray) -> tuple[float, Any]:
    seconds, logits = timed(lambda: model({"token_ids": tokens, "padding_mask": tokens >= 0}))
    return seconds, np.max(logits, -1)


def compare(title: str, runs: dict[str, Callable[[], Any]], rounds: int, rtol: float) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + rounds):
        results = {name: run() for name, run in runs.items()}
        for name, (elapsed, result) in results.items():
            seconds[name].append(elapsed)
            np.testing.assert_allclose(result, results["plain"][1], rtol, err_msg=name)
    first = {name: times[0] for name, times in seconds.items()}
    later = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    print(f"{title:10}{'first':>9}{'/ plain':>9}{'later':>10}{'/ plain':>9}")
    for name in runs:
        print(
            f"  {name:8}{first[name]:8.1f}s{first[name] / first['plain']:9.2f}"
            f"{later[name]:9.3f}s{later[name] / later['plain']:9.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parallelism", default="tensor,fsdp", help=",".join(PARALLELISMS))
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    names = flags.parallelism.split(",")
    if not set(names) <= set(PARALLELISMS):
        parser.error(f"--parallelism takes some of {', '.join(PARALLELISMS)}")
    dr.configure_cpu_devices(DEVICES)

    models = {name: load(name) for name in ["plain", *names]}
    tokens = np.random.default_rng(0).integers(0, 50257, (flags.batch, flags.length), "int32")
    for use, rounds, rtol in (
        (call, flags.rounds, 1e-3),
        (generate, 2, 0.0),
        (fit, flags.rounds, 1e-3),
    ):
        runs = {name: functools.partial(use, model, tokens) for name, model in models.items()}
        compare(use.__name__, runs, rounds, rtol)


if __name__ == "__main__":
    main()
