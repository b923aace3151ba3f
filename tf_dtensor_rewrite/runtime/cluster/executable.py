"""Runs a per-device program in all the processes of a cluster at once."""

import functools
import random
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.collectives.exchange import exchange
from tf_dtensor_rewrite.collectives.raw_ops import RawOpsBackend
from tf_dtensor_rewrite.collectives.routing import Piece, Routing
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Builder, Graph, Value
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.lower.span_processes import all_hosts, is_shared
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.runtime.cluster.fingerprints import (
    fingerprint_program,
    fingerprint_tensors,
)
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster
from tf_dtensor_rewrite.runtime.executable import Executable
from tf_dtensor_rewrite.runtime.pieces import VariablePieces
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec

_NCCL_IS_LOST = (
    "An earlier call failed while GPUs were communicating, and NCCL cannot connect processes "
    "after that. Save a checkpoint if you need one, restart all processes, and resume."
)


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
        self._plain_variables = _plain_variables(program, captures)
        self._own: _OwnPart | None = None
        self._uses_nccl = self._uses_nccl_between_processes = False

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        with cluster().lock:
            self._own = self._own or self._build()
            self._check_nccl()
            self._own.doing = self._doing + _plain_values(tensors)
            self._meet_with_equal_variables(self._own.doing)
            try:
                return self._own(tensors)
            except tf.errors.OpError:
                cluster().has_lost_nccl |= self._uses_nccl
                self._own = None  # Messages that were on their way would reach the next call.
                self._reconcile_sharded_variables()
                self._meet_with_equal_variables("recovering from an error")
                raise

    def _build(self) -> "_OwnPart":
        notes = cluster().meet(
            f"{self._doing} for the first time, on {_signature(self._program)}",
            [cluster().next_key, secrets.randbits(63)],
        )
        backend = _DeferredBackend(max(key for key, _ in notes))
        program = _seeded(self._program, random.Random(notes[0][1]))
        with cluster().together("lowering"):
            own = _OwnPart(program, self._captures, self._shapes, self._config, backend)
        cluster().next_key = backend.instances.next_shared_key
        kernels = backend.kernels
        uses = cluster().meet(
            "choosing kernels", [kernels.uses_nccl, kernels.uses_nccl_between_processes]
        )
        self._uses_nccl, self._uses_nccl_between_processes = map(any, zip(*uses))
        self._check_nccl()
        with cluster().together("warming up the collectives"):
            backend.warm_up()
        return own

    def _check_nccl(self) -> None:
        if self._uses_nccl_between_processes and cluster().has_lost_nccl:
            raise tf.errors.FailedPreconditionError(None, None, _NCCL_IS_LOST)

    def _meet_with_equal_variables(self, doing: str) -> None:
        """Meets the others. A plain variable that differs among them takes the leader's value.

        Each process has its own copy of such a variable, and Python may have changed just one.
        """
        variables = self._plain_variables
        values = [tf.raw_ops.ReadVariableOp(resource=h, dtype=dtype) for h, dtype in variables]
        if len(set(cluster().meet(doing, fingerprint_tensors(values)))) == 1:
            return
        own = [fingerprint_tensors([value]) for value in values]
        by_variable = zip(*cluster().meet("comparing plain variables", own))
        for (handle, _), value, fingerprints in zip(variables, values, by_variable):
            if len(set(fingerprints)) > 1:
                leaders = leaders_value(value, Layout.replicated(all_hosts(), value.shape.rank))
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
                blocks = dict(zip(mesh.local, held.read().blocks))
                own = [blocks[first] for first in firsts if first in blocks]
                value = ShardedTensor(TensorSpec(held.spec.shape, held.spec.dtype, holders), own)
                held.write(_copy(value, layout).blocks)


class _DeferredBackend(RawOpsBackend):
    """Warms up its collectives only when told to, once all processes have built their parts."""

    warm_up = RawOpsBackend.prepare

    def prepare(self) -> None:
        pass


class _OwnPart(Executable):
    """This process's part of a program. It is called after the processes have met."""

    doing: str

    def _launch(self, name: str, inputs: Sequence[Any], outputs: int) -> list[tf.Tensor]:
        with cluster().sharing_failure(self.doing) as manager:
            return tf_private.run_cancellable(name, inputs, self._attrs, outputs, manager)


def _plain_variables(program: Graph, captures: Sequence[Any]) -> list[tuple[tf.Tensor, tf.DType]]:
    """The handle and the dtype of each ordinary tf.Variable that a program uses."""
    params = program.params[len(program.params) - len(captures) :]
    return [
        (handle, param.content)
        for param, handle in zip(params, captures)
        if isinstance(handle, tf.Tensor) and param.is_resource
        if param.content is not None and param.content not in (tf.variant, tf.resource)
    ]


def _plain_values(items: Sequence[Any]) -> str:
    """Plain tensors count as replicated. Unequal ones could send processes down other branches."""
    plain = [x for x in items if isinstance(x, tf.Tensor) and x.dtype.is_numpy_compatible]
    return f" with plain tensors {fingerprint_tensors(plain)}" if plain else ""


def leaders_value(whole: tf.Tensor, layout: Layout) -> ShardedTensor:
    """The leader's tensor, of which each process is sent its own blocks."""
    shape = cluster().meet("taking the leader's value", whole.shape.as_list())[0]
    leader = Mesh({"process": 1}, cluster().hosts[:1])
    spec = TensorSpec(shape, whole.dtype, Layout.replicated(leader, len(shape)))
    return _copy(ShardedTensor(spec, [whole] if leader.local else []), layout)


def _copy(value: ShardedTensor, layout: Layout) -> ShardedTensor:
    if value.layout == layout:
        return value
    pieces = Routing.whole(value.layout, layout, tuple(value.shape)).pieces
    return send_pieces(value, pieces, TensorSpec(value.shape, value.dtype, layout))


def send_pieces(value: ShardedTensor, pieces: Sequence[Piece], result: TensorSpec) -> ShardedTensor:
    """Builds a tensor from pieces of another, which may lie on another mesh."""
    return _exchanger(value.spec, tuple(pieces), result)([value])[0]


@functools.lru_cache(maxsize=256)
def _exchanger(
    source: TensorSpec, pieces: tuple[Piece, ...], result: TensorSpec
) -> Callable[[Sequence[Any]], list[Any]]:
    local_shape = source.layout.local_shape(tuple(source.shape))
    program = Graph([Value(source.dtype, local_shape, layout=source.layout)])
    block = Block(program.params[0], source.layout, tuple(source.shape))
    b, shape = Builder(program.nodes, result.layout.mesh), tuple(result.shape)
    program.results = [exchange(b, [block], pieces, result.layout, shape).value]
    program.results[0].layout = result.layout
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
