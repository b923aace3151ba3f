"""Traces a Python function on whole tensors, and imports the GraphDef with its layouts."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Value, inference
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.graph.inference import FOLD_LIMIT
from tf_dtensor_rewrite.layouts.sizes import static_shape
from tf_dtensor_rewrite.runtime.arguments import Arguments, tensor_paths
from tf_dtensor_rewrite.runtime.context import mark_partitioning
from tf_dtensor_rewrite.runtime.nests import packer
from tf_dtensor_rewrite.runtime.patterns import Pattern
from tf_dtensor_rewrite.runtime.pieces import VariablePieces, pieces_behind
from tf_dtensor_rewrite.runtime.source_lines import source_locator
from tf_dtensor_rewrite.runtime.tensor import Capture, ShardedTensor


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced function.

    Attributes:
        graph: Its parameters are the call's tensors, and then the captures.
        captures: For each, a tensor, VariablePieces, a ShardedTensor, or a function to call for it.
        pack: Puts results into the structure that the function returns.
        concrete: The same function for plain TensorFlow.
    """

    graph: Graph
    captures: Sequence[Any]
    pack: Callable[[Sequence[Any]], Any]
    concrete: Any

    def captured_variables(self) -> dict[int, tf.Variable]:
        """The variables among the captures, by their places among the graph's parameters."""
        plain = {id(variable.handle): variable for variable in self.concrete.variables}
        found = (c.variable() if _is_pieces(c) else plain.get(id(c)) for c in self.captures)
        start = len(self.graph.params) - len(self.captures)
        return {index: each for index, each in enumerate(found, start) if each is not None}


def trace(fn: Callable[..., Any], arguments: Arguments, pattern: Pattern | None = None) -> Trace:
    """Traces `fn` on whole tensors. The parameters get the layouts of what feeds them.

    Args:
        pattern: If given, the sizes that vary in it are unknown to the trace.
    """
    held = [arguments]  # The concrete function must not keep the first call's values alive.

    def traced(*tensors: tf.Tensor) -> Any:
        args, kwargs = held[0].rebuild(tensors, pattern.types if pattern else ())
        mark_partitioning()
        return tf.nest.map_structure(_as_traced, fn(*args, **kwargs))

    shapes = map(static_shape, pattern.shapes) if pattern else (x.shape for x in arguments.tensors)
    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, arguments.tensors)]
    concrete = tf.function(traced, autograph=False).get_concrete_function(*specs)
    held.clear()
    traced_graph, captures = concrete.graph, captures_of(concrete.graph)
    owners = {id(variable.handle): variable.name for variable in concrete.variables}
    names = _argument_names(fn, arguments)
    names += [c.name if _is_pieces(c) else owners.get(id(c), "captured") for c in captures]
    params = {}
    for tensor, source, name in zip(
        traced_graph.inputs, [*arguments.tensors, *captures], names, strict=True
    ):
        param = params[tensor.op.name] = inference.describe(tensor)
        param.name = name.removesuffix(":0")
        param.layout = getattr(getattr(source, "spec", source), "layout", None)
    for param, capture in zip(list(params.values())[len(specs) :], captures):
        # A captured tensor never changes, and a small one may well be a shape or an axis.
        if isinstance(capture, tf.Tensor) and param.dtype.is_numeric and param.size <= FOLD_LIMIT:
            param.const = np.asarray(capture)
    graph = import_traced(traced_graph, params)
    pack = packer(traced_graph.structured_outputs, by_row=arguments.has_sharded_composites)
    return Trace(graph, captures, pack, concrete)


def import_traced(traced: tf.Graph, params: Mapping[str, Value]) -> Graph:
    """The graph of a concrete function, with these parameters for its inputs, by their names."""
    outputs = [tensor.name for tensor in traced.outputs]
    outputs += [f"^{op.name}" for op in traced.control_outputs]
    graph_def = traced.as_graph_def(add_shapes=True)
    return import_graph(graph_def, outputs, inputs=params, locate=source_locator(traced))


def _as_traced(result: Any) -> Any:
    return tf.convert_to_tensor(result) if isinstance(result, ShardedTensor) else result


def _is_pieces(capture: Any) -> bool:
    return isinstance(capture, VariablePieces)


def captures_of(graph: tf.Graph) -> list[Any]:
    """What feeds each input of a traced graph that is not an argument."""
    eager = [pieces_behind(tensor) or tensor for tensor in graph.external_captures]
    captured = set(map(id, eager))
    for held in filter(_is_pieces, eager):
        if not captured.isdisjoint(map(id, held.handles)):
            raise UnsupportedError(
                f"The variable {held.name!r} is also used by a concrete function that was traced "
                "outside dr.function. Call the tf.function itself."
            )
    deferred: list[Any] = []
    for key, closure in zip(tf_private.call_time_captures(graph), graph.deferred_external_captures):
        if isinstance(key, Capture):
            deferred.append(key.tensor)
        else:
            count = len(tf.nest.flatten(closure.output_spec, expand_composites=True))
            deferred += [lambda get=closure, i=i: get()[i] for i in range(count)]
    return eager + deferred


def _argument_names(fn: Callable[..., Any], arguments: Arguments) -> list[str]:
    """A name for each tensor, such as `state/w`, after the function's own parameters."""
    args, kwargs = arguments.nest
    try:
        declared = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        declared = []
    names = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
    named = {names[i] if i < len(names) else f"arg{i}": arg for i, arg in enumerate(args)}
    return list(tensor_paths(named | kwargs))
