"""Runs a per-device program: one registered function, called with every block at once."""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Graph, Value
from tf_dtensor_rewrite.graph.exporter import export_functions
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.lower.lower_collectives import holders, ports
from tf_dtensor_rewrite.grappler_like.lower.order_failures import order_failures_across_processes
from tf_dtensor_rewrite.grappler_like.lower.span_processes import is_shared
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.runtime import packed_handles
from tf_dtensor_rewrite.runtime.large_constants import lift_large_constants
from tf_dtensor_rewrite.runtime.locks import VariableLock
from tf_dtensor_rewrite.runtime.pauses import Pauses, may_wait
from tf_dtensor_rewrite.runtime.pieces import VariablePieces
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec

_serial = itertools.count()
_Getter = Callable[[Sequence[Any]], Sequence[Any]]
_Launcher = Callable[..., list[tf.Tensor]]
"""Calls its first argument with the others, under whatever locks that needs."""


class Residual(NamedTuple):
    """What a forward program hands to its backward program. It differs on every device."""

    blocks: Sequence[tf.Tensor]


class Executable:
    """A per-device program, ready to run on this process's devices.

    Args:
        captures: What feeds the program's last parameters, as in a Trace.
        shapes: The whole shape of each result.
    """

    def __init__(
        self,
        program: Graph,
        captures: Sequence[Any],
        shapes: Sequence[Shape | None],
        config: Config,
        backend: Backend | None = None,
    ) -> None:
        for mesh in program.meshes():
            mesh.check_runnable()
        backend = backend or pipeline.backend_for(program, config)
        if is_shared(program):
            program = order_failures_across_processes(program.copy())
        backend.query_devices(program)
        program, constants = lift_large_constants(program)
        captures = [*captures, *constants]
        graph = pipeline.finish(program, backend, config, portable=False)
        count = len(program.params) - len(captures)
        self._feeders = [_feeder(param, backend) for param in program.params[:count]]
        self._captured = _bind(graph, list(zip(program.params[count:], captures)), backend)
        # Called by name and without these attributes, a function is not run through Grappler.
        runs_grappler = pipeline.target_for(program, config).runs_grappler
        self._attrs = tf_private.grappler_attrs() if runs_grappler else ()
        self._variables = [capture for capture in captures if isinstance(capture, VariablePieces)]
        self._run = self._with_locks(graph, is_shared(program))
        self._name, self._output_count = self._register(graph), len(graph.results)
        backend.prepare()
        self._is_deferred = any(map(callable, self._captured))
        self._results, start = [], 0
        for result, shape in zip(program.results, shapes):
            own = {device: start + i for i, device in enumerate(ports(result, backend))}
            places = [own[holder] for holder in holders(result, backend).values()]
            self._results.append((_wrapper(result, shape), _getter(places)))
            start += len(own)

    def _with_locks(self, graph: Graph, in_cluster: bool) -> _Launcher:
        """Chooses how a call keeps out of the way of other threads. May add pauses to the graph."""
        effects = {effect(node) for node in graph.walk()}
        run: _Launcher = _unlocked
        if self._variables:
            lock = VariableLock.merge(held.lock for held in self._variables)
            if any(map(may_wait, graph.walk())):
                self._pauses, run = Pauses(graph, lock), lock.run_with_pauses
            elif in_cluster or max(effects, default=Effect.NONE) > Effect.READ:
                run = lock.run
            else:
                run = lock.run_read_only
        if Effect.MEET in effects:  # Two calls at once would mix up their collectives' keys.
            return functools.partial(_exclusively, threading.RLock(), run)
        return run

    def _register(self, graph: Graph) -> str:
        """Hands the graph to the runtime as a function, for as long as this object lives."""
        own = []
        for proto in export_functions(graph, f"__partitioned_{next(_serial)}_"):
            name = proto.signature.name
            if name not in graph.library:
                own.append(name)
            if not tf_private.has_function(name):
                tf_private.add_function(proto)
        weakref.finalize(self, _unregister, own).atexit = False
        return str(own[-1])

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        inputs: list[Any] = []
        for feed, tensor in zip(self._feeders, tensors):
            inputs += feed(tensor.blocks) if feed else (tensor,)
        if self._is_deferred:
            inputs += [capture() if callable(capture) else capture for capture in self._captured]
        else:
            inputs += self._captured
        try:
            outputs = self._run(self._launch, self._name, inputs, self._output_count)
        except tf.errors.OpError:
            for held in self._variables:
                held.lock.write(_reconcile_replicas, held)
            raise
        return [wrap(get(outputs)) for wrap, get in self._results]

    def _launch(self, name: str, inputs: Sequence[Any], outputs: int) -> list[tf.Tensor]:
        return tf_private.run_op(name, inputs, self._attrs, outputs)


def _unlocked(launch: _Launcher, *args: Any) -> list[tf.Tensor]:
    return launch(*args)


def _exclusively(lock: Any, run: _Launcher, *args: Any) -> list[tf.Tensor]:
    with lock:
        return run(*args)


def _reconcile_replicas(held: VariablePieces) -> None:
    """A call that was cancelled or ran out of memory may have updated only some replicas."""
    firsts = held.spec.layout.first_holders()
    if any(handle is not held.handles[first] for handle, first in zip(held.handles, firsts)):
        blocks = held.read().blocks
        held.write([blocks[first] for first in firsts])


def _unregister(names: Sequence[str]) -> None:
    for name in reversed(names):
        tf_private.remove_function(name)


def _getter(places: Sequence[int]) -> _Getter:
    """Picks the items at these places, always as a sequence."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _feeder(param: Value, backend: Backend) -> _Getter | None:
    """Picks the blocks that the function takes of a sharded argument."""
    pairs = enumerate(holders(param, backend).items())
    return _getter([place for place, (d, holder) in pairs if d == holder]) if param.layout else None


def _bind(graph: Graph, captures: Sequence[tuple[Value, Any]], backend: Backend) -> list[Any]:
    """What feeds the graph's last parameters. Blocks in this process's memory are packed."""
    first = len(graph.params) - sum(len(ports(param, backend)) for param, _ in captures)
    params = iter(graph.params[first:])
    unpacked: list[Any] = []
    packed = []
    for param, capture in captures:
        feed = _feeder(param, backend)
        tensors = feed(_blocks(capture)) if feed else [capture]
        items = list(map(packed_handles.Captured, tensors, ports(param, backend), params))
        if param.layout and param.layout.mesh.shares_memory:
            packed += items
        else:
            unpacked += tensors
    return unpacked + packed_handles.pack(graph, packed)


def _blocks(capture: ShardedTensor | VariablePieces) -> Sequence[tf.Tensor]:
    return capture.handles if isinstance(capture, VariablePieces) else capture.blocks


def _wrapper(result: Value, shape: Shape | None) -> Callable[[Sequence[tf.Tensor]], Any]:
    """The function that turns the blocks of a result into what the caller gets."""
    layout = result.layout
    if layout and layout.pending:
        return Residual
    if layout is None or result.is_handle:
        return operator.itemgetter(0)
    if layout.mesh.local and (shape is None or None in shape):
        return functools.partial(_measured, layout, shape)
    shape = shape or (None,) * layout.rank  # Only processes that hold a block learn its shape.
    return functools.partial(ShardedTensor, TensorSpec(shape, result.dtype, layout))


def _measured(layout: Layout, shape: Shape | None, blocks: Sequence[tf.Tensor]) -> ShardedTensor:
    """A result whose shape depends on data. Its unknown dimensions are never sharded."""
    block = blocks[0]
    if shape is None:
        layout, shape = Layout.replicated(layout.mesh, block.shape.rank), tuple(block.shape)
    sizes = [size if size is not None else block.shape[dim] for dim, size in enumerate(shape)]
    return ShardedTensor(TensorSpec(sizes, block.dtype, layout), blocks)
