"""Makes a partitioned call differentiable under a GradientTape that is outside it.

The function and its gradient are partitioned as one program, which is then cut in two. The backward
program has the gradient's own effects, and whatever needs those or the gradients of the results
(the seeds). The forward program has the rest. So each effect happens in the call in which plain
TensorFlow has it, and what the backward pass needs of the forward one stays on its devices.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import effect
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.runtime.arguments import Arguments
from tf_dtensor_rewrite.runtime.cluster.executable import executable
from tf_dtensor_rewrite.runtime.pieces import VariablePieces
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec, from_distinct_blocks
from tf_dtensor_rewrite.runtime.tracing import Trace, captures_of, trace
from tf_dtensor_rewrite.tf_private import record

Typed = tuple[Shape | None, Value]
"""A parameter or a result of a per-device program, with its whole shape."""

_BOUNDARY = "end_of_forward_pass"
"""The name of an op that stands between the two passes. No pass moves an effect across it, since it
counts as reaching outside the graph."""

# Each half is scheduled by itself, or a forward op could come to wait for a backward one.
_PASSES = [name for name in pipeline.PARTITION if name not in pipeline.SCHEDULE]


def is_watched(sources: Iterable[Any], variables: Iterable[tf.Variable]) -> bool:
    """Whether a tape watches any input of a call. Tapes hear of its variables here."""
    for variable in variables:
        tf_private.variable_accessed(variable)
    return bool(record.should_record_backprop([t for source in sources for t in _taped(source)]))


class TapedCall:
    """A function's forward and backward programs."""

    def __init__(
        self,
        concrete: Any,
        params: Sequence[Typed],
        results: Sequence[Typed],
        mesh: Mesh | None,
        config: Config,
    ) -> None:
        self._outputs = [i for i, (_, value) in enumerate(results) if _is_real(value.dtype)]
        seeds = [results[index] for index in self._outputs]
        joint, self._sources = _trace_joint(concrete, params, seeds, self._outputs)
        self._captures, self._result_count = joint.captures, len(results)
        _drop_unused_gradient_effects(joint.graph)
        graph = pipeline.simplify(joint.graph, config)
        inputs = graph.params[: len(params)] + graph.params[len(params) + len(seeds) :]
        _pin_results(graph, [v for _, v in results] + [inputs[index] for index in self._sources])
        shapes = [value.shape for value in graph.results]
        # A loop over micro-batches would run the two passes together, and could not be cut.
        job = pipeline.Job(dataclasses.replace(config, microbatches=1), mesh)
        program = pipeline.run(graph, _PASSES, job)
        halves = _split(program, program.params[len(params) :][: len(seeds)], len(results))
        forward, backward = (pipeline.run(half, pipeline.SCHEDULE, job) for half in halves)
        unknown = [None] * (len(forward.results) - len(results))
        self._forward = executable(
            forward, joint.captures, shapes[: len(results)] + unknown, config
        )
        self._backward = executable(backward, joint.captures, shapes[len(results) :], config)

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        outputs = self._forward(tensors)
        results, residuals = outputs[: self._result_count], outputs[self._result_count :]
        targets = [results[index] for index in self._outputs]
        sources = [[*tensors, *self._captures][index] for index in self._sources]
        inputs = [tensor for source in sources for tensor in _taped(source)]

        def backward(*upstream: tf.Tensor | None) -> list[tf.Tensor]:
            blocks = iter(upstream)
            seeds = [
                from_distinct_blocks(target.spec, [next(blocks) for _ in target.distinct_blocks])
                for target in targets
            ]
            gradients = [
                block
                for source, gradient in zip(sources, self._backward([*residuals, *tensors, *seeds]))
                for block in _like(source, gradient)
            ]
            record.record_operation("PartitionedGradient", gradients, inputs, _no_second_order)
            return gradients

        record.record_operation(
            "PartitionedCall", [t for x in targets for t in _taped(x)], inputs, backward
        )
        return results


def _is_real(dtype: tf.DType) -> bool:
    return bool(dtype.is_floating or dtype.is_complex)


def _taped(source: Any) -> list[tf.Tensor]:
    """The tensors by which a tape knows an argument, a capture or a result."""
    if isinstance(source, VariablePieces):
        variable = source.variable()
        return [] if variable is None else [variable.handle]
    if isinstance(source, ShardedTensor):
        return source.distinct_blocks
    return [source] if isinstance(source, tf.Tensor) else []


def _like(source: Any, gradient: ShardedTensor) -> list[tf.Tensor]:
    if isinstance(source, ShardedTensor):
        return gradient.distinct_blocks
    return [gradient.whole() for _ in _taped(source)]


def _no_second_order(*upstream: tf.Tensor) -> None:
    raise UnsupportedError(
        "The gradient of a partitioned call cannot be differentiated again from outside. Put the "
        "inner GradientTape inside the partitioned function."
    )


def _trace_joint(
    concrete: Any, params: Sequence[Typed], seeds: Sequence[Typed], outputs: Sequence[int]
) -> tuple[Trace, list[int]]:
    """Traces the results and the gradients. Also says which arguments and captures have one."""
    connected: list[int] = []

    def joint(tensors: list[tf.Tensor], upstream: list[tf.Tensor]) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        flat = tf.nest.flatten(concrete(*tensors), expand_composites=True)
        results = [result for result in flat if result is not None]
        tf.timestamp(name=_BOUNDARY)
        by_value, captured = len(graph.internal_captures), len(captures_of(graph))
        sources = [*tensors, *graph.internal_captures, *graph.deferred_internal_captures]
        gradients = (
            tf.gradients([results[i] for i in outputs], sources, upstream) if outputs else []
        )
        # Captures that the gradient adds come before those that are fetched at each call.
        added, first_deferred = len(captures_of(graph)) - captured, len(tensors) + by_value
        places = [i + added * (i >= first_deferred) for i in range(len(sources))]
        connected[:] = [place for place, g in zip(places, gradients) if g is not None]
        return results + [tf.convert_to_tensor(g) for g in gradients if g is not None]

    def spec(typed: Typed) -> Any:
        shape, value = typed
        if value.layout is None or shape is None:
            return tf.TensorSpec(shape, value.dtype)
        return TensorSpec(shape, value.dtype, value.layout)

    return trace(joint, Arguments((list(map(spec, params)), list(map(spec, seeds))), {})), connected


def _is_boundary(node: Node) -> bool:
    return node.op == "Timestamp" and node.origin.name == _BOUNDARY


def _drop_unused_gradient_effects(joint: Graph) -> None:
    """Under an eager tape, TensorFlow runs only what a function's gradients depend on.

    So a block under `tf.recompute_grad` updates its running statistics once, not twice. The
    gradient that is traced here would run every effect. It is a call of the gradient of `trace`'s
    wrapper, which calls the gradient of the user's function.
    """
    backward = itertools.dropwhile(lambda node: not _is_boundary(node), joint.nodes)
    for wrapper in (region for call in backward for region in call.regions):
        for gradient in (region for call in wrapper.nodes for region in call.regions):
            needed = {value.node for value in gradient.results if value.node}
            for returned in needed:  # An Identity that tf.function makes wait for all effects.
                returned.controls = ()
            for node in reversed(gradient.nodes):
                needed.update(node.needs if node in needed else ())
            gradient.nodes = [node for node in gradient.nodes if node in needed]
            gradient.targets = []


def _pin_results(graph: Graph, likes: Sequence[Value]) -> None:
    b = Builder(graph.nodes)
    for index, (value, like) in enumerate(zip(graph.results, likes)):
        if like.layout and value.shape is not None and not value.is_handle:
            attrs = {"T": value.dtype, "layout": like.layout}
            graph.results[index] = b.add("Relayout", [value], attrs, [value.like()]).output


def _split(program: Graph, seeds: Sequence[Value], result_count: int) -> tuple[Graph, Graph]:
    """The part that runs in the forward call, and the part that runs in the backward one."""
    late = set(seeds)
    forward = Graph([p for p in program.params if p not in late], library=program.library)
    backward = Graph(library=program.library)
    is_past_boundary = False
    for node in program.nodes:
        if _is_boundary(node):
            is_past_boundary = True
            continue
        is_late = (is_past_boundary and effect(node)) or not late.isdisjoint(node.inputs)
        (backward if is_late else forward).nodes.append(node)
        late.update(node.outputs if is_late else ())
    forward.results = program.results[:result_count]
    constants = Builder()
    passed: dict[Value, Value] = {}

    def carried(value: Value) -> Value:
        """The backward program's stand-in for a value, which may come from the forward one."""
        if value.node is None or value in late:
            return value
        if value not in passed and value.const is not None:
            passed[value] = constants.at(value.node).const(value.const, value.dtype)
        elif value not in passed:
            mesh = value.node.mesh
            assert mesh is not None
            per_device = Layout.of(mesh, ((),) * value.rank, mesh.axes)
            forward.results.append(_labelled(forward, value, per_device))
            passed[value] = dataclasses.replace(value.like(), layout=per_device)
            backward.params.append(passed[value])
        return passed[value]

    for node in backward.nodes:
        node.inputs = list(map(carried, node.inputs))
    for value in program.results[result_count:]:
        assert value.layout is not None
        backward.results.append(_labelled(backward, carried(value), value.layout))
    backward.params += program.params
    backward.nodes[:0] = constants.nodes
    return forward, backward


def _labelled(graph: Graph, value: Value, layout: Layout) -> Value:
    """A copy of a local value that has this layout, at the end of the graph."""
    copy = dataclasses.replace(value.like(), layout=layout)
    Builder(graph.nodes, layout.mesh).add("Identity", [value], {"T": value.dtype}, [copy])
    return copy
