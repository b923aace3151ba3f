"""Runs a function sharded and unsharded, and on a difference finds the op at which it begins."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.graph.per_device import has_markers
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.simplify.unroll_per_device import unroll_per_device
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.runtime.function import Function, Specialisation
from tf_dtensor_rewrite.runtime.pieces import VariablePieces
from tf_dtensor_rewrite.runtime.taps import Taps, without_layouts
from tf_dtensor_rewrite.runtime.tolerance import Tolerance, distance, with_rounding_noise
from tf_dtensor_rewrite.runtime.tracing import Trace, trace


class Mismatch(AssertionError, ValueError):
    """A function gives one thing sharded and another unsharded."""


def check(
    fn: Callable[..., Any],
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Calls a function both sharded and unsharded, and compares its results and its variables.

    Variables are left as they were. Other effects, such as prints, happen in every run.

    Args:
        rtol: The error allowed, as a share of a result's largest magnitude, or of a variable's
            largest change. By default, the square root of the dtype's epsilon.
        atol: An error allowed besides. By default, what rounding is measured to explain.

    Raises:
        Mismatch: On a difference. It names the first op that diverges, and its source line.
    """
    function = fn if isinstance(fn, Function) else Function(fn)
    arguments = function.arguments(args, kwargs)
    call = _Call(trace(function.plain, arguments), arguments.tensors, function.mesh)
    _refuse_outer_iterators(call.traced.graph)
    tolerance = Tolerance(rtol, atol)
    got, wanted = call.sharded(function.config), call.unsharded()
    if isinstance(got, Exception) and type(got) is type(wanted):
        raise got
    if isinstance(got, Exception):
        finding = f"The sharded call alone raises {type(got).__name__}: {got}"
    elif isinstance(wanted, Exception):
        finding = f"The unsharded call alone raises {type(wanted).__name__}: {wanted}"
    else:
        finding = _difference(call, got, wanted, tolerance)
    if finding:
        raise Mismatch(f"{_first_divergence(call, function.config, tolerance)}\n{finding}")


_Outcome = dict[str, Any] | Exception
"""The results and the variables after a call, by name, or what it raised."""


@dataclasses.dataclass(frozen=True)
class _Call:
    """One call of a function, which can be made again and again from the same state."""

    traced: Trace
    tensors: Sequence[Any]
    mesh: Mesh | None

    def sharded(self, config: Config) -> _Outcome:
        traced = dataclasses.replace(self.traced, graph=self.traced.graph.copy())
        run = Specialisation(traced, self.mesh, config).run
        return self._outcome(lambda: run(self.tensors), traced.captures)

    def unsharded(self, graph: Graph | None = None) -> _Outcome:
        """Runs the function in plain TensorFlow, or else a graph of it on one device."""
        tensors, captures = list(map(_whole, self.tensors)), list(map(_whole, self.traced.captures))
        if graph is None and _runs_in_plain_tensorflow(self.traced.graph):
            name, count = self.traced.concrete.name, len(self.traced.graph.results)
            return self._outcome(
                lambda: tf_private.run_op(name, tensors + captures, (), count), captures
            )
        graph = without_layouts((graph or self.whole_graph).copy())
        traced = dataclasses.replace(self.traced, graph=graph, captures=captures)
        host = Mesh({"whole": 1}, tf.config.list_logical_devices("CPU")[:1])
        run = Specialisation(traced, host, Config(fuse=False)).run
        return self._outcome(lambda: run(tensors), captures)

    @functools.cached_property
    def whole_graph(self) -> Graph:
        """The function in ops on whole tensors, as those of `per_device` are not."""
        graph = self.traced.graph
        return unroll_per_device(pipeline.simplify(graph.copy())) if has_markers(graph) else graph

    def variables(self, captures: Sequence[Any]) -> dict[str, tuple[Any, tf.DType]]:
        """The variables among the captures, each with its dtype, by their names in messages."""
        params = self.traced.graph.params[len(self.tensors) :]
        return {
            f"variable {param.name!r} (capture {index})": (capture, param.content)
            for index, (param, capture) in enumerate(zip(params, captures))
            if param.is_resource and param.content
        }

    def _outcome(self, run: Callable[[], Sequence[Any]], captures: Sequence[Any]) -> _Outcome:
        variables = self.variables(captures)
        with contextlib.ExitStack() as stack:
            for capture, dtype in variables.values():
                stack.enter_context(_restored(capture, dtype))
            try:
                values = {f"result {index}": value for index, value in enumerate(run())}
            except tf.errors.OpError as error:
                return error
            values |= {name: _read(*variable) for name, variable in variables.items()}
        return {name: v for name, v in values.items() if v.dtype not in (tf.resource, tf.variant)}


def _difference(
    call: _Call, got: dict[str, Any], wanted: dict[str, Any], tolerance: Tolerance
) -> str:
    """Describes the first result or variable that differs. Empty if none does."""
    variables = call.variables(call.traced.captures)

    @functools.cache
    def perturbed() -> list[_Outcome]:
        return [call.unsharded(with_rounding_noise(call.whole_graph)) for _ in range(3)]

    for name in wanted:
        start = _read(*variables[name]) if name in variables else None
        how = tolerance.difference(got[name], wanted[name], start)
        if how and not tolerance.difference(got[name], wanted[name], start, noise=np.inf):
            # The error is small, but so is the value. Did it lose its digits to cancellation?
            samples = [None if isinstance(run, Exception) else run[name] for run in perturbed()]
            noise = max(distance(sample, wanted[name]) for sample in samples)
            how = tolerance.difference(got[name], wanted[name], start, noise)
        if how:
            return f"The {name} differs: {how}."
    return ""


def _first_divergence(call: _Call, config: Config, tolerance: Tolerance) -> str:
    """Runs the call both ways again, this time keeping what every op gives."""
    taps, tapped = Taps(), []

    def add_taps(name: str, graph: Graph) -> None:
        if name == "propagate_layouts":  # Any earlier, and they would change the layouts.
            tapped.append(taps.insert(graph).copy())

    # The taps take memory, and each trial of a fit would get its own.
    call.sharded(dataclasses.replace(config, after_pass=add_taps, memory_limit=None))
    sharded = taps.drain()
    call.unsharded(unroll_per_device(tapped[0]))
    pairs = list(zip(sharded, taps.drain()))
    # A small difference may be rounding, so an op is blamed for one only if none has a large one.
    for noise, ((node, got), (_, wanted)) in itertools.product([np.inf, 0.0], pairs):
        if how := tolerance.difference(got, wanted, noise=noise):
            is_random = effect(node) == Effect.DRAW
            hint = " It draws new numbers in each call: use a stateless op." if is_random else ""
            return f"The first op that diverges is {node.origin}: {how}.{hint}"
    return "No op diverges when it runs by itself, without fusion and with its sums taken at once."


def _refuse_outer_iterators(graph: Graph) -> None:
    """An iterator that the function makes for itself starts anew in each run, and is fine."""
    reads = [node for node in graph.walk() if node.op.startswith("IteratorGetNext")]
    if reads and not any(node.op == "MakeIterator" for node in graph.walk()):
        raise UnsupportedError(
            f"dr.check runs a function several times, and {reads[0].origin} would read another "
            "batch in each run. Read a batch outside, and pass it in."
        )


def _runs_in_plain_tensorflow(graph: Graph) -> bool:
    """DTensor's annotations have no kernels, where ours are Identity ops. Nor has `per_device`."""
    annotations = (node for node in graph.walk() if node.op in ANNOTATIONS)
    return not has_markers(graph) and not any(n.origin.op in ANNOTATIONS for n in annotations)


def _whole(source: Any) -> tf.Tensor:
    """An argument or a capture for plain TensorFlow. A sharded variable is copied."""
    if isinstance(source, VariablePieces):
        return tf.Variable(_read(source, source.spec.dtype).whole()).handle
    return source() if callable(source) else tf.convert_to_tensor(source)


def _read(variable: Any, dtype: tf.DType) -> Any:
    if isinstance(variable, VariablePieces):
        return variable.read()
    return tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype)


@contextlib.contextmanager
def _restored(variable: Any, dtype: tf.DType) -> Iterator[None]:
    saved = _read(variable, dtype)
    try:
        yield
    finally:
        if isinstance(variable, VariablePieces):
            variable.write(saved.blocks)
        else:
            tf.raw_ops.AssignVariableOp(resource=variable, value=saved)
