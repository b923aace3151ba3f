"""Times the layout search for a GPT-2 training step with Adam, on an abstract mesh of two axes.

    python -m benchmarks.search [--layers 12] [--memory_limit BYTES]

It also compares the plan with the solver's own estimate, and with plans written by hand.
"""

import argparse
import time
from typing import Any

import tensorflow as tf

import tf_dtensor_rewrite as dr

BATCH, LENGTH, WIDTH, HEADS, VOCABULARY = 8, 1024, 768, 12, 50257
TARGET_SECONDS = 30


def weight_specs(layers: int) -> dict[str, tf.TensorSpec]:
    kernels = dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
    kernels |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH), "norm1": (WIDTH,)}
    kernels |= {"norm2": (WIDTH,)}
    shapes = {f"{i}/{name}": shape for i in range(layers) for name, shape in kernels.items()}
    shapes["norm"] = (WIDTH,)
    shapes |= {f"{name}/bias": shape[-1:] for name, shape in shapes.items()}
    shapes |= {"tokens": (VOCABULARY, WIDTH), "positions": (LENGTH, WIDTH)}
    return {name: tf.TensorSpec(shape) for name, shape in shapes.items()}


def gpt2_loss(w: dict[str, Any], tokens: Any, labels: Any) -> Any:
    def norm(x: Any, name: str) -> Any:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * w[name] + w[f"{name}/bias"]

    def dense(x: Any, name: str) -> Any:
        return x @ w[name] + w[f"{name}/bias"]

    future = tf.cast(tf.range(LENGTH)[:, None] < tf.range(LENGTH), tf.float32) * -1e9
    x = tf.gather(w["tokens"], tokens) + w["positions"]
    for i in range(sum(name.endswith("/up") for name in w)):
        h = norm(x, f"{i}/norm1")
        query, key, value = (
            tf.reshape(dense(h, f"{i}/{name}"), [BATCH, LENGTH, HEADS, -1])
            for name in ("query", "key", "value")
        )
        scores = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", query, key) / 8 + future)
        x += dense(tf.reshape(tf.einsum("bhqk,bkhd->bqhd", scores, value), x.shape), f"{i}/out")
        x += dense(tf.nn.gelu(dense(norm(x, f"{i}/norm2"), f"{i}/up"), True), f"{i}/down")
    logits = tf.einsum("bsd,vd->bsv", norm(x, "norm"), w["tokens"])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def step(weights: Any, means: Any, variances: Any, tokens: Any, labels: Any) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss = gpt2_loss(weights, tokens, labels)
    grads = tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(loss, weights))
    means = {name: 0.9 * means[name] + 0.1 * g for name, g in grads.items()}
    variances = {name: 0.999 * variances[name] + 0.001 * g * g for name, g in grads.items()}
    steps = {name: means[name] / (tf.sqrt(variances[name]) + 1e-7) for name in grads}
    return {name: weights[name] - 1e-4 * steps[name] for name in grads}, means, variances, loss


def by_hand(specs: Any, mesh: dr.Mesh) -> dict[str, Any]:
    """The arguments under data parallelism, FSDP, and Megatron's layout over the second axis."""
    both, columns, rows = tuple(mesh.axes), ("query", "key", "value", "up"), ("out", "down")

    def megatron(name: str, rank: int) -> list[Any]:
        kind = name.removesuffix("/bias").rpartition("/")[2]
        return (
            [None, "y"][-rank:] if kind in columns else ["y", None][-rank:] if kind in rows else []
        )

    def placed(spec: tf.TensorSpec, dims: list[Any]) -> dr.TensorSpec:
        dims = dims + [None] * (spec.shape.rank - len(dims))
        return dr.TensorSpec(spec.shape, spec.dtype, dr.Layout(dims, mesh))

    def plan(batch: Any, dims: Any) -> list[Any]:
        weights = {
            name: placed(spec, dims(name, spec.shape.rank)) for name, spec in specs[0].items()
        }
        return [weights] * 3 + [placed(specs[3], [batch])] * 2

    return {
        "data parallelism": plan(both, lambda name, rank: []),
        "FSDP": plan(both, lambda name, rank: [both] * (rank > 1)),
        "Megatron": plan("x", megatron),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--memory_limit", type=float)
    flags = parser.parse_args()
    weights, tokens = weight_specs(flags.layers), tf.TensorSpec([BATCH, LENGTH], tf.int32)
    specs, mesh = (weights, weights, weights, tokens, tokens), dr.Mesh.abstract({"x": 2, "y": 4})

    wall, cpu = time.perf_counter(), time.process_time()
    plan = dr.auto_plan(step, *specs, mesh=mesh, memory_limit=flags.memory_limit)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"Trace and search: {wall:.1f} s ({cpu:.1f} s of CPU); the target is {TARGET_SECONDS} s")
    print(f"Estimated step: {plan.seconds:.3f} s; the solver expected {plan.solver_seconds} s")
    print(f"Memory per device: {plan.program.peak_bytes_per_device / 1e6:,.0f} MB")
    print(f"Traffic per device: {plan.program.bytes_per_device / 1e6:,.0f} MB")
    function = dr.function(step)
    for name, arguments in by_hand(specs, mesh).items():
        print(f"By hand, {name}: {dr.Hardware().seconds(function.lower(*arguments)):.3f} s")


if __name__ == "__main__":
    main()
