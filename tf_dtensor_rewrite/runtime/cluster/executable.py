"""Runs a per-device program in all the processes of a cluster at once."""

import functools
import random
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.collectives.raw_ops import RawOpsBackend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Builder, Graph, Value, tf_private
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.lower.span_processes import all_hosts, copy_block, is_shared
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.devices import spans_processes
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.cluster.fingerprints import (
    fingerprint_program,
    fingerprint_tensors,
)
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster
from tf_dtensor_rewrite.runtime.executable import Executable
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.runtime.tracing import VariablePieces


def executable(
    program: Graph, captures: Sequence[Any], shapes: Sequence[Shape | None], config: Config
) -> Callable[[Sequence[Any]], list[Any]]:
    """What runs a program: this process alone, or all of its cluster."""
    kind = ClusterExecutable if is_shared(program) else Executable
    return kind(program, captures, shapes, config)


class ClusterExecutable:
    """Takes the arguments of an Executable, and is called like one, by every process."""

    def __init__(
        self,
        program: Graph,
        captures: Sequence[Any],
        shapes: Sequence[Shape | None],
        config: Config,
    ) -> None:
        pipeline.backend_for(program, config)  # Refuses one that cannot reach other processes.
        self._program, self._captures, self._shapes = program, captures, shapes
        self._config = config
        self._doing = f"calling program {fingerprint_program(program)}{_plain_values(captures)}"
        self._own: _OwnPart | None = None

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        with cluster().lock:
            self._own = self._own or self._build()
            self._own.doing = self._doing + _plain_values(tensors)
            try:
                return self._own(tensors)
            except tf.errors.OpError:
                self._own = None  # Messages that were on their way would reach the next call.
                self._reconcile_sharded_variables()
                self._reconcile_plain_variables()
                raise

    def _build(self) -> "_OwnPart":
        notes = cluster().meet(
            f"{self._doing} for the first time, on {_signature(self._program)}",
            [cluster().next_key, secrets.randbits(63)],
        )
        backend = _WaryBackend(max(key for key, _ in notes))
        program = _seeded(self._program, random.Random(notes[0][1]))
        with cluster().together("lowering"):
            own = _OwnPart(program, self._captures, self._shapes, self._config, backend)
        cluster().next_key = backend.instances.next_shared_key
        with cluster().together("greeting"):
            backend.greet()
        self._reconcile_plain_variables()
        return own

    def _reconcile_plain_variables(self) -> None:
        """Each process has its own. Once they are equal, the same updates keep them so."""
        params = self._program.params[len(self._program.params) - len(self._captures) :]
        plain = [
            (handle, param.content)
            for param, handle in zip(params, self._captures)
            if isinstance(handle, tf.Tensor) and param.is_resource and param.content is not None
        ]
        plain = [(h, dtype) for h, dtype in plain if dtype not in (tf.variant, tf.resource)]
        values = [tf.raw_ops.ReadVariableOp(resource=h, dtype=dtype) for h, dtype in plain]
        if not _is_alike(values, "comparing plain variables"):
            for (handle, _), value in zip(plain, values):
                leaders = _leaders(value, Layout.replicated(all_hosts(), value.shape.rank))
                tf.raw_ops.AssignVariableOp(resource=handle, value=leaders.blocks[0])

    def _reconcile_sharded_variables(self) -> None:
        """After a failed call, some replicas of a variable may have been updated and others not."""
        for held in self._captures:
            if not isinstance(held, VariablePieces):
                continue
            layout, mesh = held.spec.layout, held.spec.layout.mesh
            if mesh.count(layout.axes) < mesh.size:
                firsts = mesh.groups(layout.axes)[0].tolist()
                axes = {axis: mesh.axes[axis] for axis in layout.axes}
                holders = Layout(layout.specs, Mesh(axes, [mesh.devices[i] for i in firsts]))
                own = [
                    tf.raw_ops.ReadVariableOp(
                        resource=held.handles[mesh.local.index(i)], dtype=held.spec.dtype
                    )
                    for i in firsts
                    if i in mesh.local
                ]
                value = ShardedTensor(TensorSpec(held.spec.shape, held.spec.dtype, holders), own)
                for handle, block in zip(held.handles, _copy(value, layout).blocks):
                    tf.raw_ops.AssignVariableOp(resource=handle, value=block)


class _WaryBackend(RawOpsBackend):
    """Greets the others only when told to, once it is sure that all have built their parts."""

    greet = RawOpsBackend.prepare

    def prepare(self) -> None:
        pass


class _OwnPart(Executable):
    doing: str

    def _launch(self, name: str, inputs: Sequence[Any], outputs: int) -> list[tf.Tensor]:
        with cluster().together(self.doing) as manager:
            return tf_private.run_cancellable(name, inputs, outputs, manager)


def shard_agreed(
    wholes: Sequence[tf.Tensor], layouts: Sequence[Layout], doing: str
) -> list[ShardedTensor]:
    """Shards values that every process has made. If they came out differently, the leader's."""
    specs = [TensorSpec(w.shape, w.dtype, layout) for w, layout in zip(wholes, layouts)]
    for layout in layouts:
        layout.mesh.check_runnable()
    is_joint = spans_processes(device for layout in layouts for device in layout.mesh.devices)
    if is_joint and not _is_alike(wholes, f"{doing} in {layouts}"):
        return list(map(_leaders, wholes, layouts))
    return [
        ShardedTensor(spec, blocks.split(whole, spec.layout, tuple(whole.shape)))
        for whole, spec in zip(wholes, specs)
    ]


def _is_alike(tensors: Sequence[tf.Tensor], doing: str) -> bool:
    """Whether the tensors are the same in every process."""
    dtypes = [tensor.dtype.name for tensor in tensors]
    return len(set(cluster().meet(f"{doing} of {dtypes}", fingerprint_tensors(tensors)))) == 1


def _plain_values(items: Sequence[Any]) -> str:
    """Plain tensors count as replicated. Unequal ones could send processes down other branches."""
    plain = [x for x in items if isinstance(x, tf.Tensor) and x.dtype.is_numpy_compatible]
    return f" with plain tensors {fingerprint_tensors(plain)}" if plain else ""


def _leaders(whole: tf.Tensor, layout: Layout) -> ShardedTensor:
    """The leader's tensor, of which each process is sent its own blocks."""
    shape = cluster().meet("taking the leader's value", whole.shape.as_list())[0]
    leader = Mesh({"process": 1}, cluster().hosts[:1])
    spec = TensorSpec(shape, whole.dtype, Layout.replicated(leader, len(shape)))
    return _copy(ShardedTensor(spec, [whole] if leader.local else []), layout)


def _copy(value: ShardedTensor, layout: Layout) -> ShardedTensor:
    return value if value.layout == layout else _copier(value.spec, layout)([value])[0]


@functools.lru_cache(maxsize=256)
def _copier(spec: TensorSpec, layout: Layout) -> Callable[[Sequence[Any]], list[Any]]:
    shape = tuple(spec.shape)
    program = Graph([Value(spec.dtype, spec.layout.local_shape(shape), layout=spec.layout)])
    block = Block(program.params[0], spec.layout, shape)
    program.results = [copy_block(Builder(program.nodes, layout.mesh), block, layout)]
    return executable(program, [], [shape], Config())


def _seeded(program: Graph, rng: random.Random) -> Graph:
    """The program with seeds for the random ops that have none, so that all draw the same."""
    program = program.copy()
    for node in program.walk():
        is_unseeded = node.attrs.get("seed") == node.attrs.get("seed2") == 0
        if is_unseeded and effect(node) == Effect.DRAW:
            node.attrs = node.attrs | {name: rng.randrange(1, 2**62) for name in ("seed", "seed2")}
    return program


def _signature(program: Graph) -> str:
    """Tells people which program it is."""
    return ", ".join(f"{v.dtype.name}{list(v.sizes)}" for v in program.params) or "nothing"
