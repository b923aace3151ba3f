"""Times each feature through Keras, the decorator and the command, beside unsharded TensorFlow.

    python -m benchmarks.features [-k fsdp/small] [--seconds 2]

Keras runs `train_on_batch`, and the decorator a training step of its own. The command converts the
exported model, which then serves the batch. Both sides take turns, and their results must agree.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from benchmarks.__main__ import timed
from benchmarks.feature_models import ByHand, Mixture, Size, recommender, transformer
from tf_dtensor_rewrite.keras import Parallel

DEVICES, WARM_UP, FEWEST_ROUNDS = 4, 4, 5
DATA, MODEL, BOTH = {"data": 4}, {"model": 4}, {"data": 2, "model": 2}
SHORT = Size(16, 24, 48, 2, 200), Size(16, 96, 320, 4, 3000)
LONG = Size(2, 320, 48, 2, 200), Size(2, 1536, 128, 2, 1000)
BAGS = Size(96, 6, 16, 3, 5000), Size(3072, 12, 48, 6, 300_000)

Batch = tuple[np.ndarray, np.ndarray]
Run = Callable[[Batch], Any]


@dataclasses.dataclass(frozen=True)
class Feature:
    """A way to distribute a model.

    Attributes:
        flags: The command's, besides the mesh. None if it has no such feature.
        memory_share: If given, the memory limit is this share of the plan without one.
        varies: Whether each batch has a size of its own.
    """

    axes: dict[str, int]
    layouts: Any
    flags: str | None
    sizes: tuple[Size, Size] = SHORT
    model: Callable[[Size], keras.Model] = transformer
    sequence_axis: str | None = None
    config: dr.Config = dataclasses.field(default_factory=dr.Config)
    memory_share: float | None = None
    varies: bool = False

    @property
    def batch_axis(self) -> str | None:
        return "data" if "data" in self.axes else None


FEATURES = {
    "data": Feature(DATA, Parallel(), "--batch_axis=data"),
    "optimizer": Feature(DATA, Parallel(optimizer="data"), None),
    "fsdp": Feature(DATA, Parallel(fsdp="data"), "--fsdp=data"),
    "tensor": Feature(MODEL, Parallel(tensor="model"), "--tensor=model"),
    "tensor and fsdp": Feature(
        BOTH, Parallel(tensor="model", fsdp="data"), "--tensor=model --fsdp=data"
    ),
    "expert": Feature(
        DATA,
        Parallel(expert="data"),
        "--expert=data --batch_axis=data",
        model=functools.partial(transformer, feed_forward=Mixture),
    ),
    "per_device": Feature(
        MODEL,
        Parallel(tensor="model"),
        None,
        model=functools.partial(transformer, feed_forward=ByHand),
    ),
    "micro-batches": Feature(
        DATA,
        Parallel(),
        "--batch_axis=data --microbatches=2 --input_shape=ids={rows},{length}",
        config=dr.Config(microbatches=2),
    ),
    "stages": Feature(
        {"stage": 2, "data": 2}, Parallel(stages="stage"), None, config=dr.Config(microbatches=4)
    ),
    "memory limit": Feature(DATA, Parallel(fsdp="data"), None, memory_share=0.6),
    "long sequence": Feature(
        {"sequence": 4},
        Parallel(),
        "--layout=ids=,sequence --input_shape=ids={rows},{length}",
        LONG,
        sequence_axis="sequence",
    ),
    "varying sizes": Feature(DATA, Parallel(), "--batch_axis=data", varies=True),
    "embeddings": Feature(
        DATA,
        {"embeddings": ["data", None]},
        "--batch_axis=data --layout=.*embeddings=data,",
        BAGS,
        recommender,
    ),
}


def batches(feature: Feature, size: Size) -> list[Batch]:
    rng, made = np.random.default_rng(0), []
    for _ in range(200 if feature.varies else 1):
        shape = np.array([size.rows, size.length])
        shape = rng.integers(shape // 2, shape + 1) if feature.varies else shape
        ids = rng.integers(0, size.words, shape, "int32")
        made.append((ids, ids[:, 0] % 2 if feature.model is recommender else np.roll(ids, -1, 1)))
    return made


def build(feature: Feature, size: Size, config: dr.Config | None) -> keras.Model:
    """The model with its optimizer, distributed if there is a config."""
    keras.utils.set_random_seed(0)
    model, mesh = feature.model(size), dr.Mesh(feature.axes)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd" if feature.model is recommender else "adam", loss)
    if config:
        for layer in model.layers:
            if isinstance(layer, ByHand):
                layer.mesh = mesh
        axes = {"batch_axis": feature.batch_axis, "sequence_axis": feature.sequence_axis}
        dr.keras.distribute(model, mesh, feature.layouts, config=config, **axes)
    return model


def config_of(feature: Feature, size: Size) -> dr.Config:
    if feature.memory_share is None:
        return feature.config
    free = dr.keras.lower(build(feature, size, feature.config), *batches(feature, size)[0])
    limit = feature.memory_share * free.peak_bytes_per_device
    return dataclasses.replace(feature.config, memory_limit=limit)


def through_keras(feature: Feature, size: Size) -> tuple[Run, Run]:
    ours, plain = (build(feature, size, each) for each in (config_of(feature, size), None))
    return lambda batch: ours.train_on_batch(*batch), lambda batch: plain.train_on_batch(*batch)


def through_decorator(feature: Feature, size: Size) -> tuple[Run, Run] | None:
    if "stage" in feature.axes:  # `benchmarks.pipeline` has stages that are placed by hand.
        return None

    def step_of(model: keras.Model) -> Any:
        def step(ids, labels):
            with tf.GradientTape() as tape:
                loss = model.loss(labels, model(ids, training=True))
            model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
            return loss

        model.optimizer.build(model.weights)
        specs = [tf.TensorSpec([None] * 2, tf.int32)] * 2
        return tf.function(step, input_signature=specs if feature.varies else None)

    config, mesh = config_of(feature, size), dr.Mesh(feature.axes)
    ours = dr.function(step_of(build(feature, size, config)), mesh=mesh, config=config)
    plain, specs = step_of(build(feature, size, None)), [feature.batch_axis, feature.sequence_axis]
    return (
        lambda batch: ours(*(dr.shard(x, dr.Layout(specs[: x.ndim], mesh)) for x in batch)).numpy(),
        lambda batch: plain(*batch).numpy(),
    )


def through_command(feature: Feature, size: Size) -> tuple[Run, Run] | None:
    if feature.flags is None:
        return None
    mesh = ",".join(f"{axis}={count}" for axis, count in feature.axes.items())
    flags = [f"--mesh={mesh}", "--quiet", *feature.flags.format(**size._asdict()).split()]
    with tempfile.TemporaryDirectory() as scratch:
        build(feature, size, None).export(f"{scratch}/in", verbose=False)
        paths = f"--input={scratch}/in", f"--output={scratch}/out"
        subprocess.run([sys.executable, "-m", "tf_dtensor_rewrite", *paths, *flags], check=True)
        ours, plain = (tf.saved_model.load(f"{scratch}/{name}") for name in ("out", "in"))

    def serve(model: Any, batch: Batch) -> Any:
        return model.signatures["serving_default"](ids=tf.constant(batch[0]))["output_0"]

    return functools.partial(serve, ours), functools.partial(serve, plain)


INTERFACES = {"Keras": through_keras, "decorator": through_decorator, "command": through_command}


def compare(ours: Run, plain: Run, data: list[Batch], seconds: float) -> str:
    """Our milliseconds a call, our speed over the unsharded one's, and both first calls."""
    rounds, stream = [], itertools.cycle(data)
    for _ in range(WARM_UP):
        batch = next(stream)
        (own, got), (other, wanted) = (timed(functools.partial(f, batch)) for f in (ours, plain))
        np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-4)
        rounds.append((own, other))
    end = time.perf_counter() + seconds
    while len(rounds) < WARM_UP + FEWEST_ROUNDS or time.perf_counter() < end:
        batch = next(stream)
        rounds.append(tuple(timed(functools.partial(f, batch))[0] for f in (ours, plain)))
    own = statistics.median(own for own, _ in rounds[WARM_UP:])
    speed = statistics.median(other / own for own, other in rounds[WARM_UP:])
    return f"{1e3 * own:9.2f}{speed:8.2f}{rounds[0][0]:8.1f} ({rounds[0][1]:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", default="", help="only the rows whose name has this in it")
    parser.add_argument("--seconds", type=float, default=2, help="for which each row is timed")
    flags = parser.parse_args()
    dr.configure_cpu_devices(DEVICES)
    print(f"{'':36}{'ms':>9}{'speed':>8}  first call, s (unsharded)")
    for name, feature in FEATURES.items():
        sizes = zip(("small", "large"), feature.sizes)
        for (label, size), (interface, prepare) in itertools.product(sizes, INTERFACES.items()):
            if flags.k in (row := f"{name}/{label}/{interface}") and (
                runs := prepare(feature, size)
            ):
                print(
                    f"{row:36}{compare(*runs, batches(feature, size), flags.seconds)}", flush=True
                )


if __name__ == "__main__":
    main()
