"""The work that every engine does, written once against the few ops that each engine supplies."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

Placed = tuple[np.ndarray, tuple[str | None, ...]]
"""An array, and the mesh axis that shards each of its dimensions."""

State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    """`step(ops, state, *inputs)` gives the next state and a scalar that engines must agree on.

    With `two_meshes`, the axes describe each of two meshes, and state named `far...` lies on the
    second.
    """

    axes: dict[str, int]
    state: dict[str, Placed]
    inputs: list[Placed]
    step: Callable[..., tuple[State, Any]]
    two_meshes: bool = False


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng(shape).normal(0, scale, shape).astype(np.float32)


def weight(*shape: int) -> np.ndarray:
    return normal(*shape, scale=float(np.prod(shape[:-1])) ** -0.5)


def integers(high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, high, shape, np.int32)


def adam(
    axes: dict[str, int], weights: dict[str, Placed], inputs: list[Placed], loss: Callable[..., Any]
) -> Workload:
    """One step of Adam on `loss(ops, weights, *inputs)`."""

    def step(ops: Any, state: State, *batch: Any) -> tuple[State, Any]:
        value, grads = ops.value_and_grad(
            lambda w: loss(ops, w, *batch), {n: state[n] for n in weights}
        )
        new = {"count": (count := state["count"] + 1.0)}
        rate = 1e-4 * ops.sqrt(1.0 - 0.999**count) / (1.0 - 0.9**count)
        for name, grad in grads.items():
            m = new[f"{name}/m"] = 0.9 * state[f"{name}/m"] + 0.1 * grad
            v = new[f"{name}/v"] = 0.999 * state[f"{name}/v"] + 0.001 * grad * grad
            new[name] = state[name] - rate * m / (ops.sqrt(v) + 1e-7)
        return new, value

    slots = {
        f"{n}/{s}": (np.zeros_like(w), specs) for n, (w, specs) in weights.items() for s in "mv"
    }
    return Workload(axes, weights | slots | {"count": (np.zeros((), np.float32), ())}, inputs, step)


def transformer(batch: int, length: int, width: int, heads: int, layers: int = 2) -> Workload:
    """A causal language model, data-parallel and in Megatron's layout at once."""
    vocabulary, depth = 256, width // heads
    weights: dict[str, Placed] = {
        "embed": (normal(vocabulary, width), (None, None)),
        "unembed": (weight(width, vocabulary), (None, None)),
    }
    for i in range(layers):
        for offset, name in enumerate("qkv"):
            weights[f"{i}{name}"] = (np.roll(weight(width, width), offset, 0), (None, "model"))
        weights[f"{i}out"] = (weight(width, width).T.copy(), ("model", None))
        weights[f"{i}up"] = (weight(width, 4 * width), (None, "model"))
        weights[f"{i}down"] = (weight(4 * width, width), ("model", None))
        for name in ("norm1", "norm2"):
            weights[f"{i}{name}"] = (np.ones(width, np.float32), (None,))
    future = np.triu(np.full((length, length), -1e9, np.float32), 1)

    def loss(ops: Any, w: State, tokens: Any, labels: Any) -> Any:
        def norm(x: Any, gain: Any) -> Any:
            x = x - ops.mean(x, -1, keepdims=True)
            return x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + 1e-5) * gain

        def by_head(x: Any) -> Any:
            return ops.transpose(ops.reshape(x, [batch, length, heads, depth]), [0, 2, 1, 3])

        x = ops.gather(w["embed"], tokens)
        for i in range(layers):
            h = norm(x, w[f"{i}norm1"])
            q, k, v = (by_head(ops.einsum("bsd,de->bse", h, w[f"{i}{name}"])) for name in "qkv")
            scores = ops.einsum("bhqd,bhkd->bhqk", q, k) * depth**-0.5 + future
            h = ops.transpose(ops.einsum("bhqk,bhkd->bhqd", ops.softmax(scores), v), [0, 2, 1, 3])
            x += ops.einsum("bse,ed->bsd", ops.reshape(h, [batch, length, width]), w[f"{i}out"])
            h = ops.relu(ops.einsum("bsd,df->bsf", norm(x, w[f"{i}norm2"]), w[f"{i}up"]))
            x += ops.einsum("bsf,fd->bsd", h, w[f"{i}down"])
        logits = ops.reshape(ops.einsum("bsd,dv->bsv", x, w["unembed"]), [-1, vocabulary])
        return ops.mean(ops.cross_entropy(ops.reshape(labels, [-1]), logits))

    tokens = integers(vocabulary, batch, length)
    inputs: list[Placed] = [(tokens, ("data", None)), (np.roll(tokens, -1, 1), ("data", None))]
    return adam({"data": 2, "model": 2}, weights, inputs, loss)


def mlp(batch: int, width: int, *, fsdp: bool, layers: int = 4) -> Workload:
    weights: dict[str, Placed] = {}
    for i in range(layers):
        weights[f"w{i}"] = (np.roll(weight(width, width), i, 0), ("data" if fsdp else None, None))
        weights[f"b{i}"] = (np.zeros(width, np.float32), (None,))

    def loss(ops: Any, w: State, x: Any, y: Any) -> Any:
        for i in range(layers):
            x = ops.tanh(x @ w[f"w{i}"] + w[f"b{i}"])
        return ops.mean((x - y) * (x - y))

    x = normal(batch, width)
    return adam({"data": 4}, weights, [(x, ("data", None)), (np.sin(x), ("data", None))], loss)


def classifier(batch: int, width: int, classes: int) -> Workload:
    def loss(ops: Any, w: State, x: Any, labels: Any) -> Any:
        return ops.mean(ops.cross_entropy(labels, x @ w["w"]))

    inputs: list[Placed] = [
        (normal(batch, width), (None, None)),
        (integers(classes, batch), (None,)),
    ]
    return adam({"model": 4}, {"w": (weight(width, classes), (None, "model"))}, inputs, loss)


def convnet(batch: int, side: int, channels: int) -> Workload:
    sizes = [3, channels, channels, channels]
    weights: dict[str, Placed] = {"head": (weight(channels, 10), (None, None))}
    for i in range(3):
        weights[f"k{i}"] = (weight(3, 3, sizes[i], sizes[i + 1]), (None,) * 4)

    def loss(ops: Any, w: State, x: Any, labels: Any) -> Any:
        for i in range(3):
            x = ops.relu(ops.conv(x, w[f"k{i}"]))
        return ops.mean(ops.cross_entropy(labels, ops.mean(x, (1, 2)) @ w["head"]))

    images: Placed = (normal(batch, side, side, 3), ("data", None, None, None))
    return adam({"data": 4}, weights, [images, (integers(10, batch), ("data",))], loss)


def stencil(rows: int, columns: int) -> Workload:
    """Heat spreading along the sharded dimension, between fixed ends."""

    def step(ops: Any, state: State) -> tuple[State, Any]:
        u = state["u"]
        for _ in range(4):
            u = ops.concat([u[:1], 0.5 * u[1:-1] + 0.25 * (u[2:] + u[:-2]), u[-1:]], 0)
        return {"u": u}, ops.mean(u * u)

    return Workload({"x": 4}, {"u": (normal(rows, columns), ("x", None))}, [], step)


def cross_mesh(rows: int, columns: int) -> Workload:
    """Rows on one pair of devices are added to columns on another."""

    def step(ops: Any, state: State, x: Any) -> tuple[State, Any]:
        far = 0.5 * state["far"] + ops.copy_far(x * 2.0, (None, "x"))
        return {"far": far}, ops.mean(far * far)

    x = normal(rows, columns)
    return Workload({"x": 2}, {"far": (x, (None, "x"))}, [(x, ("x", None))], step, two_meshes=True)


def many_arguments(count: int) -> Workload:
    """Next to no work, on `count` sharded tensors."""

    def step(ops: Any, state: State, x: Any) -> tuple[State, Any]:
        return {name: value + 1.0 for name, value in state.items()}, x + 1.0

    state: dict[str, Placed] = {f"x{i}": (normal(8, 4), ("x", None)) for i in range(count)}
    return Workload({"x": 4}, state, [(np.ones((), np.float32), ())], step)


STEPS: dict[str, Callable[[], Workload]] = {
    "transformer/small": lambda: transformer(8, 32, 64, 4),
    "transformer/large": lambda: transformer(16, 64, 256, 8, layers=4),
    "long_sequence/small": lambda: transformer(4, 256, 64, 4),
    "long_sequence/large": lambda: transformer(4, 1024, 128, 4),
    "wide/small": lambda: transformer(4, 32, 512, 8),
    "wide/large": lambda: transformer(8, 32, 1024, 16),
    "data_parallel_mlp/small": lambda: mlp(64, 128, fsdp=False),
    "data_parallel_mlp/large": lambda: mlp(512, 1024, fsdp=False),
    "fsdp_mlp/small": lambda: mlp(64, 128, fsdp=True),
    "fsdp_mlp/large": lambda: mlp(512, 1024, fsdp=True),
    "classifier/small": lambda: classifier(64, 64, 2048),
    "classifier/large": lambda: classifier(256, 256, 32768),
    "convnet/small": lambda: convnet(8, 16, 16),
    "convnet/large": lambda: convnet(32, 32, 64),
    "stencil/small": lambda: stencil(256, 64),
    "stencil/large": lambda: stencil(4096, 1024),
    "cross_mesh/small": lambda: cross_mesh(64, 64),
    "cross_mesh/large": lambda: cross_mesh(2048, 2048),
    "call/tiny": lambda: many_arguments(1),
    "call/1000_arguments": lambda: many_arguments(1000),
}

OTHER_SIZES: dict[str, Callable[[], Workload]] = {
    "transformer/small": lambda: transformer(6, 48, 96, 6),
    "transformer/large": lambda: transformer(12, 96, 384, 6, layers=3),
    "long_sequence/large": lambda: transformer(2, 1536, 96, 6, layers=1),
    "data_parallel_mlp/small": lambda: mlp(200, 200, fsdp=False),
    "data_parallel_mlp/large": lambda: mlp(1200, 720, fsdp=False),
    "fsdp_mlp/large": lambda: mlp(360, 1400, fsdp=True),
    "classifier/large": lambda: classifier(192, 320, 20000),
    "convnet/large": lambda: convnet(24, 40, 40),
}
"""Training steps of sizes to which nothing has been tuned."""
