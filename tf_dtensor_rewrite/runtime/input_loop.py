"""Runs a function that reads distributed datasets: the reads in Python, all else partitioned.

A program is made for fixed shapes, but only a read tells the shape of a batch, and in a cluster a
read is a meeting of all processes. So the traced graph is cut at each read. The ops between two
reads are a segment, which is partitioned for the shapes that reach it, like any function. Python
runs the reads, and the loops and branches that contain one:

    for _ in tf.range(n):              while segment_1(i, n):         # i < n
        x = next(iterator)       ->        x = epoch.read()
        total += step(x)                   i, total = segment_2(i, total, x)

A short last batch is then just another shape of `x`, and a read past the end raises its error after
exactly the steps that came before it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.components import components
from tf_dtensor_rewrite.graph.ir import BRANCHES, LOOPS
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.microbatch.sweeps import NoBatchError
from tf_dtensor_rewrite.grappler_like.simplify.fold_constants import fold_constants
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import inline_calls
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.sizes import static_shape
from tf_dtensor_rewrite.runtime import blocks, gradient
from tf_dtensor_rewrite.runtime.arguments import sizeless_key
from tf_dtensor_rewrite.runtime.general import GeneralProgram, general_program, needs_static_sizes
from tf_dtensor_rewrite.runtime.patterns import Pattern, Sample
from tf_dtensor_rewrite.runtime.pieces import VariablePieces
from tf_dtensor_rewrite.runtime.programs import Programs
from tf_dtensor_rewrite.runtime.specialisation import Specialisation
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.runtime.tracing import Trace

_Values = dict[Value, Any]
"""What each value of a graph is in one run: a tensor, a variable, a Reader, an Epoch or a batch."""

_GIVES_BATCH = frozenset({"IteratorGetNext", "IteratorGetNextSync", "OptionalGetValue"})


def specialise(traced: Trace, tensors: Sequence[Any], mesh: Mesh | None, config: Config) -> Any:
    """What runs a traced function on arguments like these."""
    pairs = zip(traced.graph.params, [*tensors, *traced.captures])
    sources = {param: x.sharded_source for param, x in pairs if hasattr(x, "sharded_source")}
    if not sources:
        return Specialisation(traced, mesh, config)
    readers = {param: getattr(source, "reader", source) for param, source in sources.items()}
    return InputLoop(traced, readers, mesh or next(iter(readers.values())).layouts[0].mesh, config)


def generalise(
    traced: Trace, tensors: Sequence[Any], pattern: Pattern, mesh: Mesh | None, config: Config
) -> GeneralProgram:
    """What runs a traced function on arguments of all the sizes of a pattern."""
    if any(hasattr(x, "sharded_source") for x in [*tensors, *traced.captures]):
        raise UnsupportedError("the function reads a distributed dataset")
    return general_program(traced, pattern, mesh, config)


class InputLoop:
    """Stands in for the Specialisation of a function that reads distributed datasets.

    Args:
        readers: The Reader behind each parameter that is a distributed dataset or iterator.
    """

    def __init__(self, traced: Trace, readers: _Values, mesh: Mesh, config: Config) -> None:
        graph = prune(fold_constants(inline_calls(traced.graph)))
        self.pack, self.mesh, self.config = traced.pack, mesh, config
        self._traced = dataclasses.replace(traced, graph=graph)
        self._readers = {graph.params[traced.graph.params.index(p)]: r for p, r in readers.items()}
        self.handles = _handles_of(graph, self._readers)
        if not self.handles.keys().isdisjoint(graph.results):
            raise UnsupportedError("A function cannot return a distributed dataset or iterator.")
        self._body = _Region(graph, self, is_outermost=True)

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        """The flat results for a call's tensors."""
        operands = [*tensors, *self._traced.captures]
        variables = self._traced.concrete.trainable_variables
        if tf_private.could_possibly_record() and gradient.is_watched(operands, variables):
            raise UnsupportedError(
                "A GradientTape cannot watch a function that reads a distributed dataset. Open the "
                "tape inside the function, or read the batch outside and pass it in."
            )
        return self._body(
            [x() if callable(x) else getattr(x, "sharded_source", x) for x in operands]
        )

    def part(self, graph: Graph, captures: Sequence[Any]) -> Trace:
        """The trace with another graph, which is made of the function's ops."""
        graph.library = self._traced.graph.library
        return dataclasses.replace(self._traced, graph=graph, captures=captures)

    def partition(self, part: Trace) -> Specialisation:
        if self.config.microbatches > 1:
            with contextlib.suppress(NoBatchError):  # Only some segments take a batch.
                copy = dataclasses.replace(part, graph=part.graph.copy())
                return Specialisation(copy, self.mesh, self.config)
        return Specialisation(part, self.mesh, dataclasses.replace(self.config, microbatches=1))

    @functools.cached_property
    def _plan(self) -> Specialisation:
        """The whole function as one program, in which every read gives a typical batch."""
        graph = self._traced.graph.copy()
        own = dict(zip(self._traced.graph.params, graph.params))
        handles = _handles_of(graph, {own[param]: r for param, r in self._readers.items()})

        def visit(b: Builder, node: Node) -> list[Value] | None:
            if node.op not in _GIVES_BATCH or node.inputs[0] not in handles:
                return None
            b.nodes.append(node)
            batch = []
            for value, spec in zip(node.outputs, handles[node.inputs[0]].typical_specs()):
                value.shape = tuple(spec.shape)
                attrs = {"T": value.dtype, "layout": spec.layout}
                batch.append(b.add("Relayout", [value], attrs, [value.like()]).output)
            return batch

        return self.partition(self.part(rewrite_nodes(graph, visit), self._traced.captures))

    program = property(lambda self: self._plan.program)
    graph = property(lambda self: self._plan.graph)
    shapes = property(lambda self: self._plan.shapes)


def _handles_of(graph: Graph, readers: _Values) -> _Values:
    """The Reader behind every dataset, iterator and optional that comes from the given ones."""
    channels = [[param] for param in readers]
    for node in graph.walk():
        if node.regions or node.op in _DATA_OPS:
            channels += [[v for v in channel if v.is_handle] for channel in node.channels()]
    found: _Values = {}
    for family in components(channels):
        if reader := next((readers[value] for value in family if value in readers), None):
            found |= dict.fromkeys(family, reader)
    return found


class _Region:
    """A function, or the body of a loop or a branch, cut into segments and the ops between them."""

    def __init__(self, graph: Graph, loop: InputLoop, is_outermost: bool = False) -> None:
        self._params, self._results = graph.params, graph.results
        self._constants: _Values = {}
        groups: list[list[Node]] = [[]]
        python_nodes, cheap = [], dict[Node, None]()
        for node in graph.nodes:
            if not loop.handles.keys().isdisjoint(node.inputs + node.outputs):
                python_nodes.append(node)
                groups.append([])
            elif _is_cheap(node, cheap):
                cheap[node] = None
            else:
                groups[-1].append(node)
        # Backwards, to learn which values each segment must hand on.
        self._steps: list[Callable[[_Values], None]] = []
        needed: dict[Value, None] = {}
        for nodes, follower in zip(reversed(groups), [None, *reversed(python_nodes)]):
            wanted = follower.inputs if follower else graph.results
            if follower:
                self._steps.insert(0, _python_step(follower, loop))
            own = set(nodes)
            results = [value for value in [*needed, *wanted] if value.node in own]
            for value in wanted:
                if is_outermost and not follower:
                    results.append(value)
                elif value.node in cheap and value.const is not None:
                    self._constants[value] = _replicated(value, loop.mesh)
                elif value.node in cheap:
                    results.append(value)
            needed |= dict.fromkeys(value for value in wanted if value.node not in cheap)
            if nodes or results:
                segment = _Segment(_subgraph(graph, nodes, results, cheap), loop)
                self._steps.insert(0, segment)
                needed |= dict.fromkeys(segment.graph.params)

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        values = self._constants | dict(zip(self._params, operands))
        for step in self._steps:
            step(values)
        return [values[result] for result in self._results]


def _is_cheap(node: Node, cheap: dict[Node, None]) -> bool:
    """Whether an op computes only with shapes and constants.

    Each segment that needs such an op repeats it, so that the result is a constant there too.
    """
    if effect(node) != Effect.NONE or any(value.is_handle for value in node.outputs):
        return False
    if node.op in ("Shape", "Size", "Rank"):
        return True
    return all(value.node in cheap for value in node.inputs)


def _subgraph(
    graph: Graph, nodes: Iterable[Node], results: Iterable[Value], cheap: dict[Node, None]
) -> Graph:
    """Some nodes of a graph, with the cheap ones that they need. Its values are the graph's own."""
    members, results = set(nodes), list(dict.fromkeys(results))
    used = {*results, *(value for node in members for value in node.inputs)}
    for node in reversed(cheap):
        if not used.isdisjoint(node.outputs):
            members.add(node)
            used.update(node.inputs)
    ordered = [node for node in graph.nodes if node in members]
    operands = [*(value for node in ordered for value in node.inputs), *results]
    return Graph(
        list(dict.fromkeys(v for v in operands if v.node not in members)), ordered, results
    )


def _replicated(constant: Value, mesh: Mesh) -> ShardedTensor:
    """A loop's first trip then takes the same types as the later ones, and shares their program."""
    spec = TensorSpec(constant.sizes, constant.dtype, Layout.replicated(mesh, constant.rank))
    with tf.init_scope(), blocks.on_host():
        whole = tf.constant(constant.const, constant.dtype)
        return ShardedTensor(spec, blocks.split(whole, spec.layout, constant.sizes))


class _Segment:
    """The ops between two reads, with their programs."""

    def __init__(self, graph: Graph, loop: InputLoop) -> None:
        # As in any trace, a program's variables are its last parameters, and are bound once.
        self._variables = [p for p in graph.params if p.is_resource and p.content is not None]
        self._arguments = [p for p in graph.params if not p.is_resource or p.content is None]
        self.graph = dataclasses.replace(graph, params=self._arguments + self._variables)
        self._loop = loop
        self._programs = Programs(patience=None if needs_static_sizes(loop.config) else 2)

    def __call__(self, values: _Values) -> None:
        arguments = [values[param] for param in self._arguments]
        variables = [values[param] for param in self._variables]
        results, _ = self._programs.run(_Operands(arguments, variables), self)
        values.update(zip(self.graph.results, results))

    def specialise(self, call: _Operands) -> Specialisation:
        traced = self._traced(call, [tuple(tensor.shape) for tensor in call.tensors])
        return self._loop.partition(traced)

    def generalise(self, call: _Operands, pattern: Pattern) -> GeneralProgram:
        traced = self._traced(call, list(map(static_shape, pattern.shapes)))
        return general_program(traced, pattern, self._loop.mesh, self._loop.config)

    def _traced(self, call: _Operands, shapes: Sequence[Shape]) -> Trace:
        graph = self.graph.copy()
        for param, operand in zip(graph.params, call.tensors + call.variables):
            param.node, param.index = None, 0
            is_sharded = isinstance(operand, ShardedTensor | VariablePieces)
            param.layout = operand.spec.layout if is_sharded else None
        for param, shape in zip(graph.params, shapes):
            param.shape = param.shape if param.is_handle else shape
        return self._loop.part(graph, call.variables)


class _Operands:
    """The call of a segment. Its programs keep the variables alive, so their ids stay theirs."""

    def __init__(self, tensors: list[Any], variables: list[Any]) -> None:
        self.tensors, self.variables, self.objects = tensors, variables, list[Any]()
        self.key = (*map(_type_key, tensors), *map(id, variables))

    def without_sizes(self) -> tuple[Hashable, Sample]:
        key = (*map(sizeless_key, self.tensors), *map(id, self.variables))
        return key, Sample(tuple([tuple(tensor.shape) for tensor in self.tensors]))


def _type_key(tensor: Any) -> Hashable:
    is_sharded = isinstance(tensor, ShardedTensor)
    return tensor.spec.key if is_sharded else (tensor.dtype, tuple(tensor.shape))


def _python_step(node: Node, loop: InputLoop) -> Callable[[_Values], None]:
    """What runs an op that has a distributed dataset, iterator or optional among its values."""
    run: Callable[..., Sequence[Any]]
    if node.op in LOOPS or node.op in BRANCHES:
        regions = [_Region(region, loop) for region in node.regions]
        run = functools.partial(_CONTROL_FLOW[node.op.removeprefix("Stateless")], regions)
    elif node.op in _DATA_OPS:
        run = _DATA_OPS[node.op]
    else:
        raise UnsupportedError(
            f"{node.origin} cannot take a distributed dataset or iterator. Inside a function, read "
            "one with `for`, `next`, `get_next` or `get_next_as_optional`."
        )
    # MakeIterator has no result: it changes the iterator that is its second operand.
    outputs = node.inputs[1:] if node.op == "MakeIterator" else node.outputs
    return lambda values: values.update(zip(outputs, run(*(values[v] for v in node.inputs))))


def _run_loop(regions: Sequence[_Region], *operands: Any) -> Sequence[Any]:
    condition, body = regions
    carried: Sequence[Any] = operands
    while condition(carried)[0].numpy():
        carried = body(carried)
    return carried


def _run_if(regions: Sequence[_Region], condition: Any, *operands: Any) -> list[Any]:
    then_branch, else_branch = regions
    return then_branch(operands) if condition.numpy() else else_branch(operands)


def _run_case(regions: Sequence[_Region], choice: Any, *operands: Any) -> list[Any]:
    index = int(choice.numpy())
    return regions[index if 0 <= index < len(regions) else -1](operands)


_CONTROL_FLOW: dict[str, Callable[..., Sequence[Any]]] = {
    "While": _run_loop,
    "If": _run_if,
    "Case": _run_case,
}


def _next_batch(epoch: Any) -> list[ShardedTensor]:
    if (batch := epoch.read()) is None:
        raise tf.errors.OutOfRangeError(None, None, "End of sequence")
    return batch


def _value_of(batch: list[ShardedTensor] | None) -> list[ShardedTensor]:
    if batch is None:
        raise tf.errors.InvalidArgumentError(None, None, "The optional has no value.")
    return batch


_DATA_OPS: dict[str, Callable[..., Sequence[Any]]] = {
    "AnonymousIteratorV3": lambda: [None],
    "MakeIterator": lambda reader, iterator: [reader.start()],
    "IteratorGetNext": _next_batch,
    "IteratorGetNextSync": _next_batch,
    "IteratorGetNextAsOptional": lambda epoch: [epoch.read()],
    "OptionalNone": lambda: [None],
    "OptionalHasValue": lambda batch: [tf.constant(batch is not None)],
    "OptionalGetValue": _value_of,
}
"""The results of each tf.data op, from its operands. An optional is a batch or None."""
