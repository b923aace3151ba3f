"""Trains a small language model on a TPU, with its batches and its weights both sharded.

    python examples/train_on_tpu.py --model_parallelism=4

It needs a TPU VM and tensorflow-tpu (docs/tpu.md). The tests run `train` on a simulated TPU; it has
not run on hardware.
"""

import argparse
import sys

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr

VOCABULARY, WIDTH, HIDDEN, BATCH, LENGTH = 50, 32, 128, 16, 8


def connect(name: str) -> tf.distribute.TPUStrategy:
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
    tf.config.experimental_connect_to_cluster(resolver)
    if not (cores := tf.config.list_logical_devices("TPU")):
        sys.exit("No TPU was found. Run this on a TPU VM that has tensorflow-tpu installed.")
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    # The assignment makes XLA number the replicas as the strategy does.
    assignment = tf.tpu.experimental.DeviceAssignment.build(topology, num_replicas=len(cores))
    return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=assignment)


def train(strategy: tf.distribute.TPUStrategy, model_parallelism: int, steps: int) -> list[float]:
    """Learns to count, and returns the loss of each step."""
    axes = {"data": strategy.num_replicas_in_sync // model_parallelism, "model": model_parallelism}
    mesh = dr.Mesh(axes, strategy=strategy)

    def weight(seed: int, shape: list[int], specs: list[str | None]) -> dr.Variable:
        def initial() -> tf.Tensor:
            return tf.random.stateless_normal(shape, [seed, 0], stddev=WIDTH**-0.5)

        return dr.Variable(initial, dr.Layout(specs, mesh))

    weights = table, up, down = [
        weight(1, [VOCABULARY, WIDTH], ["model", None]),
        weight(2, [WIDTH, HIDDEN], [None, "model"]),
        weight(3, [HIDDEN, WIDTH], ["model", None]),
    ]

    @dr.function(mesh=mesh)
    @tf.function
    def step(tokens: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            x = tf.one_hot(tokens[:, :-1], VOCABULARY) @ table
            x += tf.nn.gelu(x @ up) @ down
            logits = tf.matmul(x, table, transpose_b=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], logits)
            loss = tf.reduce_mean(losses)
        for variable, gradient in zip(weights, tape.gradient(loss, weights)):
            variable.assign_sub(0.5 * gradient)
        return loss

    by_example = dr.Layout(["data", None], mesh)
    print(step.lower(dr.TensorSpec([BATCH, LENGTH], tf.int32, by_example)))
    rng, history = np.random.default_rng(0), []
    for index in range(steps):
        tokens = (rng.integers(VOCABULARY, size=(BATCH, 1)) + np.arange(LENGTH)) % VOCABULARY
        history.append(float(step(dr.shard(tokens.astype(np.int32), by_example))))
        print(f"step {index}: loss {history[-1]:.3f}")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small language model on a TPU.")
    parser.add_argument("--tpu", default="local", help="a TPU's name; by default this machine's")
    parser.add_argument("--model_parallelism", type=int, default=2, help="cores for each weight")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    train(connect(args.tpu), args.model_parallelism, args.steps)


if __name__ == "__main__":
    main()
