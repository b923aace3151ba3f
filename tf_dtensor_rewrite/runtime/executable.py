"""Runs a per-device program: one registered function, called with every block at once."""

import contextlib
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.collectives.local import LocalBackend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Graph, Value, tf_private
from tf_dtensor_rewrite.graph.exporter import export_functions
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.lower_collectives import holders, ports
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.runtime.tracing import VariablePieces

_serial = itertools.count()


class Residual(NamedTuple):
    """A value that is different on every device, and that only another program can make sense of."""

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
        backend: LocalBackend | None = None,
    ) -> None:
        for mesh in program.meshes():
            mesh.check_runnable()
        backend = backend or pipeline.backend_for(program, config)
        graph = pipeline.finish(program, backend, config)
        # Called by name and without options, a function is not run through Grappler.
        functions = export_functions(graph, f"__partitioned_{next(_serial)}_")
        for proto in functions:
            if proto.signature.name not in graph.library or not tf_private.has_function(
                proto.signature.name
            ):
                tf_private.add_function(proto)
        names = [f.signature.name for f in functions if f.signature.name not in graph.library]
        weakref.finalize(self, _unregister, names).atexit = False
        backend.prepare()

        self._name, self._output_count = names[-1], len(graph.results)
        pickers = [_picker(param, backend) for param in program.params]
        self._pickers = pickers[: len(pickers) - len(captures)]
        self._captured: list[Any] = []
        for pick, capture in zip(pickers[len(self._pickers) :], captures):
            held = capture.handles if isinstance(capture, VariablePieces) else None
            self._captured += pick(capture.blocks if held is None else held) if pick else [capture]
        self._deferred = any(map(callable, self._captured))
        self._variables = [capture for capture in captures if isinstance(capture, VariablePieces)]
        self._results, start = [], 0
        for result, shape in zip(program.results, shapes):
            own = {device: start + i for i, device in enumerate(ports(result, backend))}
            places = [own[holder] for holder in holders(result, backend).values()]
            self._results.append((_spec(result, shape), _getter(places), result))
            start += len(own)
        # Two calls at once would mix up their collectives' keys, or lose an update of a variable.
        exclusive = any(effect(node) >= Effect.MEET for node in graph.nodes)
        self._lock = threading.RLock() if exclusive else contextlib.nullcontext()

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        inputs: list[Any] = []
        for pick, tensor in zip(self._pickers, tensors):
            inputs += pick(tensor.blocks) if pick else (tensor,)
        inputs += (
            [c() if callable(c) else c for c in self._captured]
            if self._deferred
            else self._captured
        )
        with self._lock:
            try:
                outputs = self._launch(self._name, inputs, self._output_count)
            except tf.errors.OpError:
                self._reconcile_replicas()
                raise
        return [
            ShardedTensor(spec, get(outputs))
            if type(spec) is TensorSpec
            else _measured(get(outputs), result, spec)
            for spec, get, result in self._results
        ]

    def _launch(self, name: str, inputs: Sequence[Any], outputs: int) -> list[tf.Tensor]:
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


def _getter(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _picker(param: Value, backend: LocalBackend) -> Callable[[Sequence[Any]], Sequence[Any]] | None:
    """Picks the blocks that the function takes of a sharded argument."""
    pairs = enumerate(holders(param, backend).items())
    return _getter([place for place, (d, holder) in pairs if d == holder]) if param.layout else None


def _spec(result: Value, shape: Shape | None) -> TensorSpec | Shape | None:
    """The type of a result, or as much of its shape as is known before the call."""
    if not result.layout or result.layout.pending or result.is_handle or None in (shape or ()):
        return shape
    if shape is None:
        return None
    return TensorSpec(shape, result.dtype, result.layout)


def _measured(blocks: Sequence[tf.Tensor], result: Value, shape: Any) -> Any:
    """A result whose shape depends on data. Its unknown dimensions are never sharded."""
    if result.layout and result.layout.pending:
        return Residual(blocks)
    if result.layout is None or result.is_handle:
        return blocks[0]
    layout = result.layout if shape else Layout.replicated(result.layout.mesh, blocks[0].shape.rank)
    sizes = [shape[dim] if axes else blocks[0].shape[dim] for dim, axes in enumerate(layout.dims)]
    return ShardedTensor(TensorSpec(sizes, result.dtype, layout), blocks)
