"""Trains a character-level transformer on Python's standard library, over 8 logical devices.

The model and the training step are ordinary TensorFlow. All that is said about sharding is in
`MEGATRON`, and in how the batch lies.
"""

import argparse
import pathlib
import sysconfig
import time
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr

VOCABULARY = 128
COLUMNS, ROWS = [None, "model"], ["model", None]
MEGATRON = {"query": COLUMNS, "key": COLUMNS, "value": COLUMNS, "out": ROWS}
MEGATRON |= {"up": COLUMNS, "down": ROWS}

MakeVariable = Callable[[str, np.ndarray], tf.Variable]


def plain_variable(name: str, value: np.ndarray) -> tf.Variable:
    return tf.Variable(value, name=name)


def sharded_variable(mesh: dr.Mesh, specs: dict[str, list]) -> MakeVariable:
    """Lays each weight out by the last part of its name. Adam's moments lie like their weight."""

    def make(name: str, value: np.ndarray) -> tf.Variable:
        spec = specs.get(name.split("/")[-1], [None] * value.ndim)
        return dr.Variable(value, dr.Layout(spec, mesh), name=name)

    return make


class Transformer:
    def __init__(
        self, variable: MakeVariable, length: int, width: int, heads: int, layers: int
    ) -> None:
        self.heads, self.layers = heads, layers
        rng = np.random.default_rng(0)
        shapes = {"embed": (VOCABULARY, width), "position": (length, width)}
        for layer in range(layers):
            shapes |= {f"{layer}/{n}": (width, width) for n in ("query", "key", "value", "out")}
            shapes |= {f"{layer}/up": (width, 4 * width), f"{layer}/down": (4 * width, width)}
        shapes["unembed"] = (width, VOCABULARY)
        self.weights, self.means, self.squares = (
            {
                name: variable(prefix + name, (scale * rng.normal(size=shape)).astype(np.float32))
                for name, shape in shapes.items()
            }
            for prefix, scale in (("", 0.05), ("mean/", 0), ("square/", 0))
        )
        self.steps = variable("steps", np.zeros((), np.float32))

    def layer(self, x: tf.Tensor, index: int) -> tf.Tensor:
        batch, length, width = x.shape

        def dense(h: tf.Tensor, name: str) -> tf.Tensor:
            return h @ self.weights[f"{index}/{name}"]

        h = normalise(x)
        q, k, v = (
            tf.reshape(dense(h, name), [batch, length, self.heads, -1])
            for name in ("query", "key", "value")
        )
        scores = tf.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        is_past = tf.range(length)[:, None] >= tf.range(length)
        attention = tf.nn.softmax(tf.where(is_past, scores, -1e9))
        x += dense(
            tf.reshape(tf.einsum("bhqk,bkhd->bqhd", attention, v), [batch, length, width]), "out"
        )
        return x + dense(tf.nn.gelu(dense(normalise(x), "up")), "down")

    def loss(self, text: tf.Tensor, following: tf.Tensor) -> tf.Tensor:
        x = tf.gather(self.weights["embed"], text) + self.weights["position"]
        for index in range(self.layers):
            x = self.layer(x, index)
        logits = normalise(x) @ self.weights["unembed"]
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(following, logits))

    def train_step(self, text: tf.Tensor, following: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = self.loss(text, following)
        steps = self.steps.assign_add(1.0)
        rate = 3e-3 * tf.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
        for name, gradient in tape.gradient(loss, self.weights).items():
            gradient = tf.convert_to_tensor(gradient)
            mean, square = self.means[name], self.squares[name]
            mean.assign_add(0.1 * (gradient - mean))
            square.assign_add(0.001 * (tf.square(gradient) - square))
            self.weights[name].assign_sub(rate * mean / (tf.sqrt(square) + 1e-7))
        return loss


def normalise(x: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def batches(size: int, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Random stretches of the standard library's source, and the same one character on."""
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    source = source[source < VOCABULARY].astype(np.int32)
    rng = np.random.default_rng(0)
    while True:
        rows = source[rng.integers(len(source) - length, size=(size, 1)) + np.arange(length + 1)]
        yield rows[:, :-1], rows[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps, compared = parser.parse_args().steps, 5

    dr.configure_cpu_devices(8)
    mesh = dr.Mesh({"data": 2, "model": 4})
    by_row = dr.Layout(["data", None], mesh)
    size = {"length": 32, "width": 64, "heads": 4, "layers": 2}
    model = Transformer(sharded_variable(mesh, MEGATRON), **size)
    step = dr.function(tf.function(model.train_step))
    plain_step = tf.function(Transformer(plain_variable, **size).train_step)

    start = time.perf_counter()
    for number, batch in zip(range(1, steps + 1), batches(32, size["length"])):
        sharded = [dr.shard(part, by_row) for part in batch]
        if number == 1:
            print(step.lower(*sharded), end="\n\n")
        loss = float(step(*sharded))
        if number <= compared:
            plain = float(plain_step(*batch))
            np.testing.assert_allclose(loss, plain, rtol=1e-4)
            print(f"step {number:4}  loss {loss:.5f}  unsharded {plain:.5f}", flush=True)
        if number == compared:
            print(f"The first {compared} steps match the unsharded run.")
        if number % 25 == 0:
            print(
                f"step {number:4}  loss {loss:.5f}  {time.perf_counter() - start:5.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
