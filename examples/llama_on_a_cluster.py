"""Trains a small keras-hub Llama on Python's standard library, in several processes.

The weights are sharded over all devices (FSDP), the arithmetic is in bfloat16, and each process
reads only its own files. The devices are the GPUs if there are any, and otherwise the CPUs.

On a cluster, start it on every host with TF_CONFIG set and a folder that all can reach. After a
failure, start it again and it resumes:

    python examples/llama_on_a_cluster.py --folder /shared/llama

Without TF_CONFIG it rehearses that on this machine. It starts the processes, has one killed in the
middle of an epoch, starts them again, and fails if the losses are not the unsharded model's:

    python examples/llama_on_a_cluster.py --processes 4

It needs the `keras-hub` extra.
"""

import argparse
import csv
import os
import pathlib
import signal
import sys
import sysconfig
import tempfile
from collections.abc import Callable

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite import launch

LENGTH = 64


def build_model() -> keras.Model:
    """A Llama whose tokens are bytes."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16")
    backbone = keras_hub.models.LlamaBackbone(
        vocabulary_size=256,
        num_layers=2,
        num_query_heads=4,
        num_key_value_heads=2,
        hidden_dim=96,
        intermediate_dim=192,
    )
    model = keras_hub.models.LlamaCausalLM(backbone)
    model.compile(keras.optimizers.AdamW(3e-3), weighted_metrics=None, jit_compile=False)
    return model


def own_batches(context: tf.distribute.InputContext, batch_size: int) -> tf.data.Dataset:
    """The endless batches of one input pipeline, from files that no other pipeline opens."""
    files = sorted(map(str, pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py")))
    own_files = files[context.input_pipeline_id :: context.num_input_pipelines]

    def windows(file: tf.Tensor) -> tf.data.Dataset:
        text = tf.cast(tf.io.decode_raw(tf.io.read_file(file), tf.uint8), tf.int32)
        return tf.data.Dataset.from_tensor_slices(tf.signal.frame(text, LENGTH + 1, LENGTH))

    def inputs_and_targets(tokens: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        inputs = tokens[:, :-1]
        return {"token_ids": inputs, "padding_mask": tf.ones_like(inputs)}, tokens[:, 1:]

    return (
        tf.data.Dataset.from_tensor_slices(own_files)
        .interleave(windows, cycle_length=8)
        .repeat()
        .shuffle(1000, seed=0)
        .batch(context.get_per_replica_batch_size(batch_size), drop_remainder=True)
        .map(inputs_and_targets)
    )


def unseen(batches: tf.data.Dataset, model: keras.Model) -> tf.data.Dataset:
    """Skips the batches that a model has seen. It counts them when `fit` has restored the model."""
    steps_done = tf.data.Dataset.from_generator(
        lambda: [int(model.optimizer.iterations.numpy())],
        output_signature=tf.TensorSpec([], tf.int64),
    )
    return steps_done.flat_map(lambda count: batches.skip(count))


def train(flags: argparse.Namespace) -> None:
    """What every process of the cluster runs."""
    dr.initialize()
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    mesh = dr.Mesh({"data": len(devices)})
    with dr.keras.scope(mesh, "fsdp", batch_axis="data"):
        model = build_model()
    batches = dr.distribute_datasets_from_function(
        lambda context: unseen(own_batches(context, flags.batch_size), model),
        dr.Layout(["data", None], mesh),
    )
    is_leader = 0 in mesh.local
    callbacks = [keras.callbacks.BackupAndRestore(str(flags.folder / "backup"))]
    if is_leader:
        print(f"Training on {mesh}")
        flags.folder.mkdir(parents=True, exist_ok=True)
        callbacks.insert(0, keras.callbacks.CSVLogger(flags.folder / "losses.csv", append=True))
    if flags.die_at_step is not None and mesh.size - 1 in mesh.local:
        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=dying(model, flags)))
    model.fit(
        batches,
        epochs=flags.epochs,
        steps_per_epoch=flags.steps,
        callbacks=callbacks,
        shuffle=False,
        verbose=2 if is_leader else 0,
    )
    model.save_weights(flags.folder / "llama.weights.h5")


# The rest is the rehearsal on one machine.


def dying(model: keras.Model, flags: argparse.Namespace) -> Callable[..., None]:
    def after_step(step: int, logs: dict) -> None:
        if model.optimizer.iterations.numpy() == flags.die_at_step:
            os.kill(os.getpid(), signal.SIGKILL)

    return after_step


def unsharded_losses(flags: argparse.Namespace, pipelines: int) -> list[float]:
    """The losses of plain Keras on one device, on the pipelines' batches side by side."""
    contexts = [tf.distribute.InputContext(pipelines, i, pipelines) for i in range(pipelines)]
    model = build_model()
    batches = tf.data.Dataset.zip(*(own_batches(c, flags.batch_size) for c in contexts)).map(
        lambda *parts: tf.nest.map_structure(lambda *rows: tf.concat(rows, 0), *parts)
    )
    options = {"epochs": flags.epochs, "steps_per_epoch": flags.steps, "shuffle": False}
    return model.fit(batches, verbose=0, **options).history["loss"]


def rehearse(flags: argparse.Namespace, folder: pathlib.Path) -> None:
    gpu_count = len(tf.config.list_physical_devices("GPU"))
    count = min(flags.processes, gpu_count or flags.processes)  # Processes cannot share a GPU.
    if flags.batch_size % count:
        sys.exit(f"--batch_size must be a multiple of the number of processes, which is {count}.")
    arguments = [f"--{name}={getattr(flags, name)}" for name in ("epochs", "steps", "batch_size")]
    arguments.append(f"--folder={folder}")

    step = flags.epochs // 2 * flags.steps + (flags.steps + 1) // 2
    print(f"Starting {count} processes. The last will be killed after step {step}.", flush=True)
    outcome = launch.run([__file__, *arguments, f"--die_at_step={step}"], count)
    if outcome.returncodes[f"worker:{count - 1}"] != -signal.SIGKILL:
        sys.exit("The run failed before the process was killed.")
    print("It was killed. Starting all again.", flush=True)
    if launch.run([__file__, *arguments], count).status:
        sys.exit("The resumed run failed.")

    with open(folder / "losses.csv", newline="") as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    wanted = unsharded_losses(flags, count)
    print("epoch  sharded  unsharded")
    for epoch, (loss, unsharded) in enumerate(zip(losses, wanted, strict=True), 1):
        print(f"{epoch:5}  {loss:7.4f}  {unsharded:9.4f}")
    np.testing.assert_allclose(losses, wanted, rtol=2**-8)  # The precision of bfloat16.
    print("The losses match.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--folder", type=pathlib.Path, help="for the backup, the losses, the weights"
    )
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10, help="in an epoch, between two backups")
    parser.add_argument("--batch_size", type=int, default=24, help="of all processes together")
    parser.add_argument("--processes", type=int, default=2, help="in the rehearsal")
    parser.add_argument("--die_at_step", type=int, help="kill the last process after that step")
    flags = parser.parse_args()
    if ("TF_CONFIG" in os.environ) != (flags.folder is not None):
        parser.error("a cluster needs both TF_CONFIG and --folder, and the rehearsal neither")
    if flags.folder:
        train(flags)
    else:
        with tempfile.TemporaryDirectory() as folder:
            rehearse(flags, pathlib.Path(folder))


if __name__ == "__main__":
    main()
