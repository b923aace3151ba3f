"""Runs a per-device program: one registered function, called with every block at once."""

import contextlib
import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Graph, Value, tf_private
from tf_dtensor_rewrite.graph.exporter import export_functions
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.lower.lower_collectives import holders, ports
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.runtime import parcels
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.runtime.tracing import VariablePieces

_serial = itertools.count()
_Getter = Callable[[Sequence[Any]], Sequence[Any]]


class Residual(NamedTuple):
    """A value that differs on every device, and that only another program can make sense of."""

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
        graph = pipeline.finish(program, backend, config, portable=False)
        count = len(program.params) - len(captures)
        self._feeders = [_feeder(param, backend) for param in program.params[:count]]
        self._captured = _bind(graph, list(zip(program.params[count:], captures)), backend)
        self._name, self._output_count = self._register(graph), len(graph.results)
        backend.prepare()
        self._is_deferred = any(map(callable, self._captured))
        self._variables = [capture for capture in captures if isinstance(capture, VariablePieces)]
        self._results, start = [], 0
        for result, shape in zip(program.results, shapes):
            own = {device: start + i for i, device in enumerate(ports(result, backend))}
            places = [own[holder] for holder in holders(result, backend).values()]
            self._results.append((_wrapper(result, shape), _getter(places)))
            start += len(own)
        # Two calls at once would mix up their collectives' keys, or lose an update of a variable.
        exclusive = any(effect(node) >= Effect.MEET for node in graph.nodes)
        self._lock = threading.RLock() if exclusive else contextlib.nullcontext()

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
        with self._lock:
            try:
                outputs = self._launch(self._name, inputs, self._output_count)
            except tf.errors.OpError:
                self._reconcile_replicas()
                raise
        return [wrap(get(outputs)) for wrap, get in self._results]

    def _launch(self, name: str, inputs: Sequence[Any], outputs: int) -> list[tf.Tensor]:
        # Called by name and without options, a function is not run through Grappler.
        return tf_private.run_op(name, inputs, (), outputs)

    def _reconcile_replicas(self) -> None:
        """After a failed call, some replicas of a variable may have been updated and others not."""
        for held in self._variables:
            for handle, first in zip(held.handles, held.spec.layout.first_holders()):
                if handle is not held.handles[first]:
                    value = tf.raw_ops.ReadVariableOp(
                        resource=held.handles[first], dtype=held.spec.dtype
                    )
                    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _unregister(names: Sequence[str]) -> None:
    for name in reversed(names):
        tf_private.remove_function(name)


def _getter(places: Sequence[int]) -> _Getter:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _feeder(param: Value, backend: Backend) -> _Getter | None:
    """Picks the blocks that the function takes of a sharded argument."""
    pairs = enumerate(holders(param, backend).items())
    return _getter([place for place, (d, holder) in pairs if d == holder]) if param.layout else None


def _bind(graph: Graph, captures: Sequence[tuple[Value, Any]], backend: Backend) -> list[Any]:
    """What feeds the graph's last parameters. Blocks in this process's memory go in parcels."""
    first = len(graph.params) - sum(len(ports(param, backend)) for param, _ in captures)
    params, loose, packed = iter(graph.params[first:]), list[Any](), []
    for param, capture in captures:
        feed = _feeder(param, backend)
        tensors = feed(_blocks(capture)) if feed else [capture]
        items = list(map(parcels.Item, tensors, ports(param, backend), params))
        if param.layout and param.layout.mesh.shares_memory:
            packed += items
        else:
            loose += tensors
    return loose + parcels.pack(graph, packed)


def _blocks(capture: ShardedTensor | VariablePieces) -> Sequence[tf.Tensor]:
    return capture.handles if isinstance(capture, VariablePieces) else capture.blocks


def _wrapper(result: Value, shape: Shape | None) -> Callable[[Sequence[tf.Tensor]], Any]:
    """What makes a result of its blocks."""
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
