"""Trains a DLRM with 26 sharded tables in several processes, and exports it for stock TensorFlow.

Each example has 13 numbers and 26 ragged lists of ids, which follow Zipf's law. The tables are
sharded by row, the batch by example, and each process reads only its own TFRecord files.

On a cluster, start it on every host with TF_CONFIG set and a folder that all can reach. It resumes
from the folder's checkpoint, however many processes wrote that, and leaves a SavedModel there:

    python examples/dlrm_on_a_cluster.py --folder /shared/dlrm

Without TF_CONFIG it rehearses that on this machine. It writes the files, trains in two processes,
goes on in four, and serves their SavedModel in a process that lacks this library. It fails if the
losses or the predictions are not those of the unsharded model:

    python examples/dlrm_on_a_cluster.py --processes 2 4
"""

import argparse
import itertools
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite import launch

NUMBERS, TABLES, WIDTH, LONGEST_BAG, FILES, RATE = 13, 26, 16, 6, 4, 0.1
ROWS = [round(50 * 1.35**table) for table in range(TABLES)]  # From 50 to 90,000.
FEATURES = {
    "numbers": tf.io.FixedLenFeature([NUMBERS], tf.float32),
    "clicked": tf.io.FixedLenFeature([], tf.float32),
    **{f"ids_{table}": tf.io.RaggedFeature(tf.int64) for table in range(TABLES)},
}

Batch = dict[str, tf.Tensor]


class Dlrm(tf.Module):
    """Naumov et al.'s model. `variable(initializer, is_table)` makes each of its weights."""

    def __init__(self, variable: Callable[[Callable[[], tf.Tensor], bool], tf.Variable]) -> None:
        seeds = iter(range(1000))

        def weight(shape: list[int], scale: float, is_table: bool = False) -> tf.Variable:
            seed = [next(seeds), 0]
            return variable(lambda: scale * tf.random.stateless_normal(shape, seed), is_table)

        def layers(*sizes: int) -> list[tuple[tf.Variable, tf.Variable]]:
            return [
                (weight([m, n], m**-0.5), weight([n], 0.0)) for m, n in itertools.pairwise(sizes)
            ]

        self.tables = [weight([rows, WIDTH], 0.1, is_table=True) for rows in ROWS]
        self.bottom = layers(NUMBERS, 64, WIDTH)
        self.top = layers(WIDTH + (TABLES + 1) ** 2, 64, 1)

    def __call__(self, batch: Batch) -> tf.Tensor:
        """The logit of a click for each example."""
        vectors = [_perceptron(self.bottom, batch["numbers"])]
        for index, table in enumerate(self.tables):
            ids = batch[f"ids_{index}"]
            is_real = tf.cast(ids >= 0, tf.float32)[..., None]
            vectors.append(tf.reduce_sum(tf.gather(table, tf.maximum(ids, 0)) * is_real, 1))
        stacked = tf.stack(vectors, 1)
        pairs = tf.reshape(tf.matmul(stacked, stacked, transpose_b=True), [-1, len(vectors) ** 2])
        return _perceptron(self.top, tf.concat([vectors[0], pairs], 1))[:, 0]

    def train_step(self, batch: Batch) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.sigmoid_cross_entropy_with_logits(batch["clicked"], self(batch))
            loss = tf.reduce_mean(losses)
        weights = self.trainable_variables
        for weight, change in zip(weights, tape.gradient(loss, weights)):
            if isinstance(change, tf.IndexedSlices):
                weight.scatter_sub(tf.IndexedSlices(RATE * change.values, change.indices))
            else:
                weight.assign_sub(RATE * change)
        return loss

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")])
    def serve(self, examples: tf.Tensor) -> Batch:
        return {"chance": tf.sigmoid(self(parse(examples)))}


def _perceptron(layers: list[tuple[tf.Variable, tf.Variable]], x: tf.Tensor) -> tf.Tensor:
    for index, (kernel, bias) in enumerate(layers):
        x = (tf.tanh(x) if index else x) @ kernel + bias
    return x


def parse(examples: tf.Tensor) -> Batch:
    """Pads the ragged lists with -1, so that every batch has the same shapes."""
    return {
        name: value.to_tensor(-1, shape=[None, LONGEST_BAG]) if name.startswith("ids") else value
        for name, value in tf.io.parse_example(examples, FEATURES).items()
    }


def own_batches(
    context: tf.distribute.InputContext, folder: pathlib.Path, batch_size: int, steps_done: int
) -> tf.data.Dataset:
    """A batch takes equally from all files, so it is the same in any number of processes."""
    files = [str(folder / f"clicks-{index}.tfrecord") for index in range(FILES)]
    own_files = np.split(np.array(files), context.num_input_pipelines)[context.input_pipeline_id]
    from_each = batch_size // FILES
    return (
        tf.data.Dataset.from_tensor_slices(own_files)
        .interleave(lambda file: tf.data.TFRecordDataset(file).repeat(), len(own_files), from_each)
        .batch(from_each * len(own_files), drop_remainder=True)
        .skip(steps_done)
        .map(parse)
    )


def train(flags: argparse.Namespace) -> None:
    """What every process of the cluster runs."""
    dr.initialize()
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    mesh = dr.Mesh({"data": len(devices)})

    def variable(initializer: Callable[[], tf.Tensor], is_table: bool) -> tf.Variable:
        if is_table:
            return dr.Variable(initializer, dr.Layout(["data", None], mesh))
        return dr.Variable(value := initializer(), dr.Layout.replicated(mesh, value.shape.rank))

    model, steps_done = Dlrm(variable), tf.Variable(0, trainable=False)
    checkpoint = tf.train.Checkpoint(model=model, steps_done=steps_done)
    manager = tf.train.CheckpointManager(checkpoint, flags.folder / "checkpoints", max_to_keep=1)
    manager.restore_or_initialize()
    first = int(steps_done)
    layouts = dict.fromkeys(FEATURES, dr.Layout(["data", None], mesh))
    batches = dr.distribute_datasets_from_function(
        lambda context: own_batches(context, flags.folder, flags.batch_size, first).take(
            flags.steps
        ),
        layouts | {"clicked": dr.Layout(["data"], mesh)},
    )
    step = dr.function(model.train_step)
    for number, batch in enumerate(batches, first + 1):
        loss = float(step(batch))
        if 0 in mesh.local:
            print(f"Step {number} on {mesh.size} devices: {loss:.5f}")
            with open(flags.folder / "losses.txt", "a") as file:
                print(loss, file=file)
    steps_done.assign_add(flags.steps)
    manager.save()
    # Each process writes its own rows. The SavedModel is an ordinary one, with whole tables.
    tf.saved_model.save(model, str(flags.folder / "served"), model.serve)


# The rest is the rehearsal on one machine.

SERVER = """
import sys, numpy as np, tensorflow as tf
sys.modules["tf_dtensor_rewrite"] = None
folder = sys.argv[1]
model = tf.saved_model.load(f"{folder}/served")
examples = next(iter(tf.data.TFRecordDataset(f"{folder}/clicks-0.tfrecord").batch(37)))
np.save(f"{folder}/chances.npy", model.signatures["serving_default"](examples)["chance"])
"""


def write_files(folder: pathlib.Path, examples: int) -> None:
    """Clicks that depend on the first number and on the first table's ids."""
    rng = np.random.default_rng(0)

    def example() -> bytes:
        message = tf.train.Example()
        features, numbers = message.features.feature, rng.normal(size=NUMBERS)
        for table, rows in enumerate(ROWS):
            ids = (rng.zipf(1.2, rng.integers(LONGEST_BAG + 1)) - 1) % rows
            features[f"ids_{table}"].int64_list.value.extend(ids)
        features["numbers"].float_list.value.extend(numbers)
        appeal = numbers[0] + list(features["ids_0"].int64_list.value).count(0)
        features["clicked"].float_list.value.append(float(appeal > 0.5))
        return message.SerializeToString()

    for index in range(FILES):
        with tf.io.TFRecordWriter(str(folder / f"clicks-{index}.tfrecord")) as writer:
            for _ in range(examples // FILES):
                writer.write(example())


def rehearse(flags: argparse.Namespace, folder: pathlib.Path) -> None:
    steps = flags.steps * len(flags.processes)
    write_files(folder, steps * flags.batch_size)
    arguments = [f"--folder={folder}", f"--steps={flags.steps}", f"--batch_size={flags.batch_size}"]
    for count in flags.processes:
        if launch.run([__file__, *arguments], count, gpus_per_process=0).status:
            sys.exit("A process failed.")
    subprocess.run([sys.executable, "-c", SERVER, folder], check=True)

    model = Dlrm(lambda initializer, is_table: tf.Variable(initializer))
    batches = own_batches(tf.distribute.InputContext(), folder, flags.batch_size, 0).take(steps)
    wanted = list(map(tf.function(model.train_step), batches))
    np.testing.assert_allclose(np.loadtxt(folder / "losses.txt"), wanted, rtol=1e-4)
    print("The losses match the unsharded model's.")
    examples = next(iter(tf.data.TFRecordDataset(folder / "clicks-0.tfrecord").batch(37)))
    chances = model.serve(examples)["chance"]
    np.testing.assert_allclose(np.load(folder / "chances.npy"), chances, rtol=1e-4)
    print("So do the predictions that stock TensorFlow serves.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=pathlib.Path, help="of the data and the checkpoints")
    parser.add_argument("--steps", type=int, default=5, help="in each run")
    parser.add_argument("--batch_size", type=int, default=512, help="of all processes together")
    parser.add_argument(
        "--processes", type=int, nargs="+", default=[2, 4], choices=[1, 2, 4], help="in each run"
    )
    flags = parser.parse_args()
    if flags.batch_size % FILES:
        parser.error(f"--batch_size must be a multiple of the number of files, which is {FILES}")
    if ("TF_CONFIG" in os.environ) != (flags.folder is not None):
        parser.error("a cluster needs both TF_CONFIG and --folder, and the rehearsal neither")
    if flags.folder:
        train(flags)
    else:
        with tempfile.TemporaryDirectory() as folder:
            rehearse(flags, pathlib.Path(folder))


if __name__ == "__main__":
    main()
