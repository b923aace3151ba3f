"""Times training steps on a GPU: beside plain Keras on one device, and beside DTensor on four.

python -m benchmarks.gpu [--device CPU] [--small]

The four devices are logical GPUs of the first card. Each figure comes from a process of its own,
so that the peak of memory is that engine's alone. `--device CPU --small` only tries the script.
"""

import argparse
import concurrent.futures
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr

WARM_UP, STEPS = 3, 20
WORKLOADS = ("transformer", "wide", "data_parallel_mlp", "fsdp_mlp", "classifier", "convnet")


class Figures(NamedTuple):
    """The median seconds of a step, the peak of memory in bytes, and the last loss."""

    seconds: float
    peak: int
    loss: float


def measure(step: Callable[[], float], options: argparse.Namespace) -> Figures:
    """A step returns its loss as a number, so it has finished by then."""
    times = []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        loss = step()
        times.append(time.perf_counter() - start)
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] if options.device == "GPU" else 0
    return Figures(statistics.median(times[WARM_UP:]), peak, loss)


def llama_on_one_device(distributed: bool, options: argparse.Namespace) -> Figures:
    import keras
    import keras_hub

    layers, width, batch, length = (1, 64, 2, 16) if options.small else (8, 1024, 8, 1024)
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    backbone = keras_hub.models.LlamaBackbone(
        vocabulary_size=8 * width,
        num_layers=layers,
        num_query_heads=16,
        num_key_value_heads=4,
        hidden_dim=width,
        intermediate_dim=3 * width,
    )
    model = keras_hub.models.LlamaCausalLM(backbone, preprocessor=None)
    if distributed:
        dr.keras.distribute(model, dr.Mesh({"x": 1}, [f"{options.device}:0"]), {}, batch_axis="x")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(1e-4), loss, weighted_metrics=None, jit_compile=True)
    tokens = np.random.default_rng(0).integers(0, 8 * width, (batch, length), np.int32)
    x, y = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, np.roll(tokens, -1, 1)
    batches = iter(tf.data.Dataset.from_tensors((x, y)).repeat())
    model.make_train_function()
    return measure(lambda: float(model.train_function(batches)["loss"]), options)


def workload_on_four_devices(name: str, engine: str, options: argparse.Namespace) -> Figures:
    memory = options.megabytes // 4 if options.device == "GPU" else None
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices(options.device)[0],
        [tf.config.LogicalDeviceConfiguration(memory_limit=memory)] * 4,
    )
    from benchmarks import engines, workloads

    class OnDevices(engines.DTensor if engine == "dtensor" else engines.Rewrite):
        def devices(self, far: bool) -> list[str]:
            return [f"{options.device}:{index}" for index in range(4)]

        def wrap(self, step: Any) -> Any:
            if engine == "compiled":
                step = tf.function(step.python_function, jit_compile=True, autograph=False)
            return super().wrap(step)

    work = workloads.STEPS[f"{name}/{'small' if options.small else 'large'}"]()
    return measure(OnDevices(work, variables=True), options)


def in_own_process(function: Callable[..., Figures], *args: Any) -> Figures:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def beside_keras(options: argparse.Namespace) -> None:
    plain, ours = (in_own_process(llama_on_one_device, each, options) for each in (False, True))
    print("Llama in mixed bfloat16 on one device, with jit_compile=True")
    for title, figures in (("plain Keras", plain), ("ours", ours)):
        print(
            f"  {title:12}{figures.seconds * 1e3:9.1f} ms{figures.peak / 2**20:9.0f} MiB"
            f"   loss {figures.loss:.4f}"
        )
    memory = f"{ours.peak / plain.peak:.3f}" if plain.peak else "not measured"
    print(f"  ours / Keras: time {ours.seconds / plain.seconds:.3f}, memory {memory}", flush=True)


def beside_dtensor(options: argparse.Namespace) -> None:
    print(f"{'ms a step on four devices':28}{'DTensor':>10}{'ours':>10}{'compiled':>10}")
    ratios = []
    for name in filter(lambda name: options.k in name, WORKLOADS):
        row = [
            in_own_process(workload_on_four_devices, name, e, options) for e in ("ours", "compiled")
        ]
        try:
            row.insert(0, in_own_process(workload_on_four_devices, name, "dtensor", options))
        except Exception as error:
            print(f"  {name}: DTensor fails: {' '.join(str(error).split())[:150]}")
            continue
        agree = np.allclose([figures.loss for figures in row], row[0].loss, rtol=1e-2)
        times = "".join(f"{figures.seconds * 1e3:10.2f}" for figures in row)
        print(f"  {name:26}{times}{'' if agree else '   the losses differ'}", flush=True)
        ratios.append([row[0].seconds / figures.seconds for figures in row[1:]])
    means = "".join(f"{statistics.geometric_mean(column):10.2f}" for column in zip(*ratios))
    print(f"  {'speed over DTensor':36}{means}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["GPU", "CPU"], default="GPU")
    parser.add_argument("--small", action="store_true", help="use the smallest sizes")
    parser.add_argument("--megabytes", type=int, default=12000, help="for all four logical GPUs")
    parser.add_argument("-k", default="", help="only workloads whose name has this in it")
    options = parser.parse_args()
    if not tf.config.list_physical_devices(options.device):
        parser.error("TensorFlow finds no GPU. To try the script, add --device CPU --small.")
    beside_keras(options)
    beside_dtensor(options)


if __name__ == "__main__":
    main()
