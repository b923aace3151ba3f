"""The engines that are compared. Each turns a workload into a function that runs one step."""

import functools
import math
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from benchmarks.workloads import Placed, State, Workload

DEVICES = 4
Ops = SimpleNamespace
dtensor = tf.experimental.dtensor
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", DEVICES)


class TensorFlow:
    """Unsharded TensorFlow, and what the two partitioners for TensorFlow have in common.

    Args:
        variables: Whether the state is variables, or tensors that go in and come out.
    """

    def __init__(self, work: Workload, variables: bool) -> None:
        self.work = work
        self.inputs = [self.place(each, far=False) for each in work.inputs]
        placed = {n: self.place(each, far=n.startswith("far")) for n, each in work.state.items()}
        self.variables = {name: self.variable(placed[name]) for name in placed if variables}
        self.state = {} if variables else placed
        ops = self.ops()

        def step(state: State, *inputs: Any) -> tuple[State, Any]:
            state = state | {name: held.read_value() for name, held in self.variables.items()}
            new, out = work.step(ops, state, *inputs)
            for name, held in self.variables.items():
                held.assign(new.pop(name))
            return new, out

        self.step = self.wrap(tf.function(step, autograph=False))

    def __call__(self) -> float:
        self.state, out = self.step(self.state, *self.inputs)
        return float(out.numpy())

    def ops(self) -> Ops:
        def value_and_grad(loss: Callable[[State], Any], weights: State) -> tuple[Any, State]:
            with tf.GradientTape() as tape:
                tape.watch(weights)
                value = loss(weights)
            return value, tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(value, weights))

        return Ops(
            value_and_grad=value_and_grad,
            copy_far=self.copy_far,
            conv=lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME"),
            cross_entropy=tf.nn.sparse_softmax_cross_entropy_with_logits,
            mean=tf.reduce_mean,
            rsqrt=tf.math.rsqrt,
            **{name: getattr(tf.nn, name) for name in ("relu", "softmax")},
            **{
                n: getattr(tf, n)
                for n in "concat einsum gather reshape sqrt tanh transpose".split()
            },
        )

    def devices(self, far: bool) -> list[str]:
        count = math.prod(self.work.axes.values())
        return [f"CPU:{far * count + index}" for index in range(count)]

    def place(self, placed: Placed, far: bool) -> Any:
        return tf.constant(placed[0])

    def variable(self, value: Any) -> Any:
        return tf.Variable(value)

    def wrap(self, step: Any) -> Any:
        return step

    def copy_far(self, x: Any, specs: tuple[str | None, ...]) -> Any:
        return x


class Rewrite(TensorFlow):
    config = dr.Config()

    def layout(self, specs: tuple[str | None, ...], far: bool) -> dr.Layout:
        return dr.Layout(specs, dr.Mesh(self.work.axes, self.devices(far)))

    def place(self, placed: Placed, far: bool) -> Any:
        return dr.shard(placed[0], self.layout(placed[1], far))

    def variable(self, value: Any) -> Any:
        return dr.Variable(value, value.layout)

    def wrap(self, step: Any) -> Any:
        return dr.function(step, config=self.config)

    def copy_far(self, x: Any, specs: tuple[str | None, ...]) -> Any:
        return dr.copy_to_mesh(x, self.layout(specs, far=True))

    def bytes_per_device(self) -> float:
        return self.step.lower(self.state, *self.inputs).bytes_per_device


class RawOps(Rewrite):
    config = dr.Config(collectives="raw_ops")


class DTensor(TensorFlow):
    def layout(self, specs: tuple[str | None, ...], far: bool) -> Any:
        mesh = dtensor.create_mesh(list(self.work.axes.items()), devices=self.devices(far))
        return dtensor.Layout([axis or dtensor.UNSHARDED for axis in specs], mesh)

    def place(self, placed: Placed, far: bool) -> Any:
        array, specs = placed
        boxes = dr.Layout(specs, dr.Mesh.abstract(self.work.axes)).blocks(array.shape)
        return dtensor.pack([tf.constant(array[box]) for box in boxes], self.layout(specs, far))

    def variable(self, value: Any) -> Any:
        return dtensor.DVariable(value)

    def copy_far(self, x: Any, specs: tuple[str | None, ...]) -> Any:
        # DTensor copies only replicated values between meshes.
        whole = (None,) * len(specs)
        x = dtensor.copy_to_mesh(
            dtensor.relayout(x, self.layout(whole, False)), self.layout(whole, True)
        )
        return dtensor.relayout(x, self.layout(specs, far=True))


class Jax:
    """JAX's sharded `jit` on host devices. With `variables`, it donates the state's buffers."""

    def __init__(self, work: Workload, variables: bool) -> None:
        count = math.prod(work.axes.values())

        def sharding(specs: tuple[str | None, ...], far: bool = False) -> Any:
            devices = np.reshape(jax.devices()[far * count :][:count], list(work.axes.values()))
            mesh = jax.sharding.Mesh(devices, tuple(work.axes))
            return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*specs))

        def cross_entropy(labels: Any, logits: Any) -> Any:
            picked = jnp.where(labels[:, None] == jnp.arange(logits.shape[1]), logits, 0.0).sum(-1)
            return jax.nn.logsumexp(logits, -1) - picked

        ops = Ops(
            value_and_grad=lambda loss, weights: jax.value_and_grad(loss)(weights),
            copy_far=lambda x, specs: jax.device_put(x, sharding(specs, far=True)),
            concat=jnp.concatenate,
            conv=lambda x, k: jax.lax.conv_general_dilated(
                x, k, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            ),
            cross_entropy=cross_entropy,
            gather=lambda table, indices: table[indices],
            rsqrt=jax.lax.rsqrt,
            **{name: getattr(jax.nn, name) for name in ("relu", "softmax")},
            **{n: getattr(jnp, n) for n in "einsum mean reshape sqrt tanh transpose".split()},
        )
        places = {n: sharding(specs, n.startswith("far")) for n, (_, specs) in work.state.items()}
        self.state = {n: jax.device_put(array, places[n]) for n, (array, _) in work.state.items()}
        self.inputs = [jax.device_put(array, sharding(specs)) for array, specs in work.inputs]
        self.step = functools.partial(work.step, ops)
        if not work.two_meshes:  # One `jit` cannot span two meshes, so there it runs op by op.
            donated = (0,) if variables else ()
            self.step = jax.jit(self.step, out_shardings=(places, None), donate_argnums=donated)
        self.wait = jax.block_until_ready

    def __call__(self) -> float:
        self.state, out = self.wait(self.step(self.state, *self.inputs))
        return float(out)

    def bytes_per_device(self) -> float:
        """From the collectives of the compiled program, counted as `Program` counts them."""
        if not hasattr(self.step, "lower"):
            return math.nan
        total = 0.0
        text = self.step.lower(self.state, *self.inputs).compile().as_text()
        kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
        for result, kind, rest in re.findall(rf"= (.*?) ({kinds})\((.*)", text):
            shapes = re.findall(r"[fs]32\[([\d,]*)\]", result)
            size = sum(4 * math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)
            k = _group_size(rest)
            shares = {
                "all-reduce": 2 * (k - 1) / k,
                "reduce-scatter": k - 1,
                "collective-permute": 1,
            }
            total += size * shares.get(kind, (k - 1) / k)
        return total


def _group_size(attributes: str) -> int:
    """HLO writes replica groups as lists, as a reshaped range, or as some axes of a mesh."""
    if match := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return match[1].count(",") + 1
    if match := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(match[1])
    if match := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", match[1]))
        return math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", match[2]))
    return DEVICES


ENGINES = {
    "rewrite": Rewrite,
    "raw_ops": RawOps,
    "dtensor": DTensor,
    "jax": Jax,
    "plain": TensorFlow,
}
