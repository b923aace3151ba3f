"""Trains a small language model on a TPU, under FSDP and tensor parallelism together.

    python examples/train_on_tpu.py --folder gs://bucket/run --model_parallelism 4

Each weight is split over the `model` axis, which divides its arithmetic, and also over the `data`
axis, which divides what is stored. The folder gets checkpoints of the weights, the optimizer and
the place in the input. Started again, the run goes on from the latest, under any parallelism.

It needs a TPU VM and tensorflow-tpu (docs/tpu.md). The tests run `train` on a simulated TPU; it has
not run on hardware.
"""

import argparse
import sys

import tensorflow as tf

import tf_dtensor_rewrite as dr

VOCABULARY, WIDTH, HIDDEN, BATCH, LENGTH = 64, 32, 128, 64, 16
RATE, MOMENTUM = 0.2, 0.9
SPECS = {"table": ["model", "data"], "up": ["data", "model"], "down": ["model", "data"]}


def connect(name: str) -> tf.distribute.TPUStrategy:
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
    tf.config.experimental_connect_to_cluster(resolver)
    if not (cores := tf.config.list_logical_devices("TPU")):
        sys.exit("No TPU was found. Run this on a TPU VM that has tensorflow-tpu installed.")
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    # The assignment makes XLA number the replicas as the strategy does.
    assignment = tf.tpu.experimental.DeviceAssignment.build(topology, num_replicas=len(cores))
    return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=assignment)


class Model(tf.Module):
    """Plain TensorFlow for one device. Nothing in it speaks of a mesh."""

    def __init__(self) -> None:
        def normal(seed: int, *shape: int) -> tf.Tensor:
            return tf.random.stateless_normal(shape, [seed, 0], stddev=WIDTH**-0.5)

        self.weights = [
            tf.Variable(normal(1, VOCABULARY, WIDTH), name="table"),
            tf.Variable(normal(2, WIDTH, HIDDEN), name="up"),
            tf.Variable(normal(3, HIDDEN, WIDTH), name="down"),
        ]
        self.velocities = [
            tf.Variable(tf.zeros(weight.shape), name=name, trainable=False)
            for name, weight in zip(SPECS, self.weights)
        ]

    def train_step(self, tokens: tf.Tensor) -> tf.Tensor:
        table, up, down = self.weights
        with tf.GradientTape() as tape:
            x = tf.one_hot(tokens[:, :-1], VOCABULARY) @ table
            x += tf.nn.gelu(x @ up) @ down
            logits = tf.matmul(x, table, transpose_b=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], logits)
            loss = tf.reduce_mean(losses)
        gradients = tape.gradient(loss, self.weights)
        for weight, velocity, gradient in zip(self.weights, self.velocities, gradients):
            weight.assign_sub(RATE * velocity.assign(MOMENTUM * velocity + gradient))
        tf.print("loss", loss)  # At the end of the step, the cores need not stop for it.
        return loss


def own_batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
    """One host's part of the input, as for `strategy.distribute_datasets_from_function`.

    An example counts upwards from a random token. Real data would shard its files instead.
    """

    def example(number: tf.Tensor) -> tf.Tensor:
        first = tf.random.stateless_uniform([], [number, 0], 0, VOCABULARY, tf.int32)
        return (first + tf.range(LENGTH + 1)) % VOCABULARY

    return (
        tf.data.Dataset.counter()
        .shard(context.num_input_pipelines, context.input_pipeline_id)
        .map(example)
        .batch(context.get_per_replica_batch_size(BATCH), drop_remainder=True)
        .prefetch(2)
    )


def train(
    strategy: tf.distribute.TPUStrategy,
    folder: str,
    model_parallelism: int,
    steps: int,
    save_every: int = 50,
) -> list[float]:
    """Trains until `steps` steps are done in all, and returns the losses of those that it made."""
    axes = {"data": strategy.num_replicas_in_sync // model_parallelism, "model": model_parallelism}
    mesh = dr.Mesh(axes, strategy=strategy)
    with dr.variable_scope(lambda name, shape: dr.Layout(SPECS[name], mesh)):
        model = Model()
    by_example = dr.Layout(["data", None], mesh)
    batches = iter(dr.distribute_datasets_from_function(own_batches, by_example))

    steps_done = tf.Variable(0)
    checkpoint = tf.train.Checkpoint(model=model, batches=batches, steps_done=steps_done)
    manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=2)
    if latest := manager.restore_or_initialize():
        print(f"Resuming from {latest}")

    step, losses = dr.function(model.train_step), []
    print(step.lower(dr.TensorSpec([BATCH, LENGTH + 1], tf.int32, by_example)))
    for number in range(int(steps_done) + 1, steps + 1):
        losses.append(float(step(next(batches))))
        if number % save_every == 0 or number == steps:
            steps_done.assign(number)
            manager.save(number)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", default="tpu_run", help="for the checkpoints")
    parser.add_argument("--tpu", default="local", help="a TPU's name; by default this machine's")
    parser.add_argument("--model_parallelism", type=int, default=2, help="cores for each product")
    parser.add_argument("--steps", type=int, default=100, help="in all, with those of earlier runs")
    flags = parser.parse_args()
    train(connect(flags.tpu), flags.folder, flags.model_parallelism, flags.steps)


if __name__ == "__main__":
    main()
