"""Plans the training step of a Llama-shaped model of 70 billion parameters on 1,024 devices.

The mesh is abstract and the state is a nest of tf.TensorSpecs, so no weight is ever allocated.

    python examples/plan_llama_70b.py [--layers 80] [--memory_limit 80e9]
"""

import argparse
import dataclasses
import math
from collections.abc import Iterable

import tensorflow as tf

import tf_dtensor_rewrite as dr

Weights = dict[str, tf.Tensor]

MESH = dr.Mesh.abstract({"hosts": 128, "chips": 8})
HARDWARE = dr.Hardware(
    flops=4e14, flops_per_byte=150, bandwidth={"hosts": 5e10, "chips": 3e11}, latency=1e-5
)


@dataclasses.dataclass(frozen=True)
class Llama:
    layers: int = 80
    width: int = 8192
    hidden: int = 28672
    heads: int = 64
    key_heads: int = 8
    vocabulary: int = 32000
    batch: int = 128
    length: int = 1024

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        depth, group = self.width // self.heads, self.heads // self.key_heads
        return {
            "attention_norm": (self.width,),
            "query": (self.width, self.key_heads, group, depth),
            "key": (self.width, self.key_heads, depth),
            "value": (self.width, self.key_heads, depth),
            "out": (self.key_heads, group, depth, self.width),
            "mlp_norm": (self.width,),
            "gate": (self.width, self.hidden),
            "up": (self.width, self.hidden),
            "down": (self.hidden, self.width),
        }

    def specs(self) -> tuple[dict[str, Weights], tf.TensorSpec, tf.TensorSpec]:
        """The arguments of `step`: weights and Adam's moments, tokens and labels."""
        shapes = {"embed": (self.vocabulary, self.width)}
        for layer in range(self.layers):
            shapes |= {f"{layer}/{name}": shape for name, shape in self.layer_shapes().items()}
        shapes |= {"norm": (self.width,), "unembed": (self.width, self.vocabulary)}
        weights = {name: tf.TensorSpec(shape) for name, shape in shapes.items()}
        tokens = tf.TensorSpec([self.batch, self.length], tf.int32)
        return {"weights": weights, "mean": weights, "variance": weights}, tokens, tokens

    def by_hand(self) -> tuple[dict[str, Weights], dr.TensorSpec, dr.TensorSpec]:
        """The same arguments as an expert lays them out: FSDP over hosts, Megatron over chips."""
        dims = {
            "embed": ["chips", "hosts"],
            "unembed": ["hosts", "chips"],
            "out": ["chips", None, None, "hosts"],
            "down": ["chips", "hosts"],
        } | {name: ["hosts", "chips"] for name in ("query", "key", "value", "gate", "up")}

        def placed(spec: tf.TensorSpec, axes: list[str | None]) -> dr.TensorSpec:
            axes = axes + [None] * (spec.shape.rank - len(axes))
            return dr.TensorSpec(spec.shape, spec.dtype, dr.Layout(axes, MESH))

        state, tokens, _ = self.specs()
        weights = {
            n: placed(w, dims.get(n.split("/")[-1], [])) for n, w in state["weights"].items()
        }
        return dict.fromkeys(state, weights), placed(tokens, ["hosts"]), placed(tokens, ["hosts"])

    def loss(self, weights: Weights, tokens: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        w = {name: tf.cast(weight, tf.bfloat16) for name, weight in weights.items()}
        depth, places = self.width // self.heads, tf.range(float(self.length))
        angles = places[:, None] * 1e4 ** (-tf.range(0.0, depth, 2) / depth)
        cos, sin = (tf.cast(wave(angles), tf.bfloat16) for wave in (tf.cos, tf.sin))
        future = tf.cast(places[:, None] < places, tf.bfloat16) * -1e9

        def norm(x: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
            return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-5) * gain

        def rotate(x: tf.Tensor) -> tf.Tensor:
            real, imaginary = tf.split(x, 2, -1)
            return tf.concat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)

        x = tf.gather(w["embed"], tokens)
        for i in range(self.layers):
            h = norm(x, w[f"{i}/attention_norm"])
            query = rotate(tf.einsum("bsd,dkgh->bkgsh", h, w[f"{i}/query"])) * depth**-0.5
            key = rotate(tf.einsum("btd,dkh->bkth", h, w[f"{i}/key"]))
            value = tf.einsum("btd,dkh->bkth", h, w[f"{i}/value"])
            scores = tf.nn.softmax(tf.einsum("bkgsh,bkth->bkgst", query, key) + future)
            h = tf.einsum("bkgst,bkth->bkgsh", scores, value)
            x += tf.einsum("bkgsh,kghd->bsd", h, w[f"{i}/out"])
            h = norm(x, w[f"{i}/mlp_norm"])
            gate, up = (tf.einsum("bsd,df->bsf", h, w[f"{i}/{name}"]) for name in ("gate", "up"))
            x += tf.einsum("bsf,fd->bsd", gate * tf.sigmoid(gate) * up, w[f"{i}/down"])
        logits = tf.cast(tf.einsum("bsd,dv->bsv", norm(x, w["norm"]), w["unembed"]), tf.float32)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    def step(
        self, state: dict[str, Weights], tokens: tf.Tensor, labels: tf.Tensor
    ) -> tuple[dict[str, Weights], tf.Tensor]:
        """One step of Adam, without its bias correction."""
        weights = state["weights"]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = self.loss(weights, tokens, labels)
        new: dict[str, Weights] = {part: {} for part in state}
        for name, grad in tape.gradient(loss, weights).items():
            grad = tf.convert_to_tensor(grad)
            mean = new["mean"][name] = 0.9 * state["mean"][name] + 0.1 * grad
            variance = new["variance"][name] = 0.95 * state["variance"][name] + 0.05 * grad * grad
            new["weights"][name] = weights[name] - 1e-4 * mean * tf.math.rsqrt(variance + 1e-16)
        return new, loss


def gigabytes(counts: Iterable[float]) -> str:
    return f"{sum(counts) / 1e9:9.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=Llama.layers)
    parser.add_argument("--memory_limit", type=float, default=80e9)
    flags = parser.parse_args()
    model = Llama(layers=flags.layers)
    specs = model.specs()
    count = sum(math.prod(spec.shape) for spec in specs[0]["weights"].values())
    print(f"{count / 1e9:.1f} billion parameters on {MESH.size:,} devices")

    step = tf.function(model.step, autograph=False)
    plan = dr.auto_plan(step, *specs, mesh=MESH, memory_limit=flags.memory_limit, hardware=HARDWARE)

    state, tokens, _ = plan.arguments
    shown = [f"{model.layers // 2}/{name}" for name in model.layer_shapes()]
    print(f"\n{'tokens':20}{list(tokens.specs)}")
    for name in ["embed", *shown, "norm", "unembed"]:
        print(f"{name:20}{list(state['weights'][name].specs)}")
    program = plan.program
    print("\nPer device and step")
    print(f"{'memory at the peak':32}{gigabytes([program.peak_bytes_per_device])}")
    print(f"{'traffic':32}{gigabytes([program.bytes_per_device])}")
    for kind, axes in sorted({(each.kind, each.axes) for each in program.collectives}):
        moved = (c.bytes * c.runs for c in program.collectives if (c.kind, c.axes) == (kind, axes))
        print(f"  {kind + ' ' + '+'.join(axes):30}{gigabytes(moved)}")
    print(f"{'arithmetic':32}{program.flops_per_device / 1e12:9.2f} TFLOPs")
    print(f"{'estimated time':32}{plan.seconds:9.3f} s")
    if plan.solver_seconds:
        print(f"{'  as the solver expected it':32}{plan.solver_seconds:9.3f} s")
    by_hand = HARDWARE.seconds(dr.function(step).lower(*model.by_hand()))
    print(f"{'  with FSDP and Megatron by hand':32}{by_hand:9.3f} s")


if __name__ == "__main__":
    main()
