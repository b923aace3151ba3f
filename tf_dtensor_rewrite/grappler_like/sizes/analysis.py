"""Works out the Facts of every value of a graph, in program order. It changes nothing.

A dimension that does not follow from others gets a new symbol, so that whatever is made from it is
known to have the same size. A loop's body is gone through until the facts of its carries settle.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Graph, Node, Value, containers, inference
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.ir import BRANCHES, LOOPS
from tf_dtensor_rewrite.graph.shapes import merge_shapes
from tf_dtensor_rewrite.grappler_like.sizes.entries import broadcast_axes, entries_of
from tf_dtensor_rewrite.grappler_like.sizes.facts import Facts, Guards, holds_sizes
from tf_dtensor_rewrite.grappler_like.sizes.shapes import check_on_example, result_shapes
from tf_dtensor_rewrite.layouts.sizes import Size, Symbol, evaluate

_UNKNOWN = Facts(None)


class Analysis:
    """The facts of a graph whose parameters have symbolic shapes.

    Attributes:
        facts: Those of each value, in regions too.
    """

    def __init__(self, graph: Graph, guards: Guards) -> None:
        self.facts: dict[Value, Facts] = {}
        self._guards = guards
        self._new: dict[tuple[Value, int], Size] = {}
        sizes = [size for param in graph.params for size in param.dims if isinstance(size, Size)]
        taken = {symbol.name for size in sizes for symbol in size.symbols}
        self._names = (name for name in map("u{}".format, itertools.count()) if name not in taken)
        self._function(graph, list(map(Facts.of, graph.params)))

    def _function(self, graph: Graph, operands: Sequence[Facts]) -> list[Facts]:
        self._note(graph.params, operands, operands)
        users = graph.users()
        for node in graph.nodes:
            given = [self.facts[value] for value in node.inputs]
            if node.op in LOOPS:
                found = self._loop(node, given)
            elif node.op in BRANCHES:
                each = [self._function(region, given[1:]) for region in node.regions]
                found = [functools.reduce(Facts.either, results) for results in zip(*each)]
            elif node.op in ANNOTATIONS:
                found = given[:1]
            elif containers.is_container_op(node.op, node.inputs):
                found = _container_op(node, given)
            elif node.op == "Range" and (count := self._counted(node)):
                found = [Facts((count,))]
            elif _only_steers_sums(node, users) and (axes := broadcast_axes(given)):
                found = [Facts((len(each),), each) for each in axes]
            else:
                found = self._op(node, given)
            self._note(node.outputs, found, given)
        return [self.facts[value] for value in graph.results]

    def _note(self, values: Sequence[Value], found: Sequence[Facts], near: Sequence[Facts]) -> None:
        """Records facts, with a symbol for each unknown size. Its example is from those nearby."""
        for value, facts in zip(values, found, strict=True):
            if value.dtype is not tf.variant:
                own = Facts.of(value)
                shape = merge_shapes(value.shape, facts.shape)
                if shape and None in shape:
                    shape = tuple(
                        self._symbol(value, dim, near) if size is None else size
                        for dim, size in enumerate(shape)
                    )
                entries = merge_shapes(own.entries, facts.entries)
                facts = Facts(shape, entries if holds_sizes(value.dtype, shape) else None)
            self.facts[value] = facts

    def _symbol(self, value: Value, dim: int, near: Sequence[Facts]) -> Size | None:
        if value.is_resource:  # A variable of unknown shape may change it.
            return None
        if (value, dim) not in self._new:
            sizes = [size for facts in near for size in facts.shape or () if isinstance(size, Size)]
            example = max((evaluate(size, {}) for size in sizes), default=1)
            self._new[value, dim] = Size.of(Symbol(next(self._names), example))
        return self._new[value, dim]

    def _op(self, node: Node, operands: Sequence[Facts]) -> list[Facts]:
        if not _may_vary(node):
            return [_UNKNOWN] * len(node.outputs)
        try:
            inputs = list(map(Facts.as_operand, operands, node.inputs))
            outputs = inference.infer(node.op, inputs, node.attrs)
            static = [merge_shapes(new.shape, old.shape) for new, old in zip(outputs, node.outputs)]
            shapes = result_shapes(node, operands, static, self._guards)
            entries = entries_of(node, operands) or [None] * len(outputs)
        except ValueError:  # The operands do not fit, which the kernel says if it runs.
            return [_UNKNOWN] * len(node.outputs)
        check_on_example(node, operands, shapes)
        return [
            Facts(shape, merge_shapes(Facts.of(value).entries, known))
            for value, shape, known in zip(outputs, shapes, entries)
        ]

    def _counted(self, node: Node) -> Size | None:
        """The n of `range(cast(n, float32))`, which is how positions are often made."""
        start, limit, step = node.inputs
        is_cast = limit.node is not None and limit.node.op == "Cast"
        if not is_cast or limit.dtype.size < 4 or (start.tolist(), step.tolist()) != (0, 1):
            return None
        (count,) = self.facts[limit.node.inputs[0]].entries or (None,)  # type: ignore[union-attr]
        return count if isinstance(count, Size) and self._guards.ordered(0, count) else None

    def _loop(self, node: Node, operands: Sequence[Facts]) -> list[Facts]:
        cond, body = node.regions
        carries, changed = list(operands), True
        while changed:  # This ends, since a carry only ever loses facts.
            widened = list(map(Facts.either, carries, self._function(body, carries)))
            carries, changed = widened, widened != carries
        self._function(cond, carries)
        return carries


def _may_vary(node: Node) -> bool:
    """Whether an op has tensors as results, and more could be known of it than the graph says."""
    if node.regions or not node.outputs or any(v.dtype is tf.variant for v in node.outputs):
        return False
    return any(
        not value.is_static or (value.const is None and holds_sizes(value.dtype, value.shape))
        for value in (*node.inputs, *node.outputs)
    )


def _only_steers_sums(node: Node, users: dict[Value, list[Node]]) -> bool:
    """Whether this is the BroadcastGradientArgs of a gradient, as in Reshape(Sum(dy, axes), s)."""
    if node.op != "BroadcastGradientArgs":
        return False
    sums = [user for value in node.outputs for user in users[value]]
    return bool(sums) and all(
        each.op == "Sum"
        and each.inputs[0].node is not node
        and (each.attrs["keep_dims"] or {user.op for user in users[each.output]} == {"Reshape"})
        for each in sums
    )


def _container_op(node: Node, operands: Sequence[Facts]) -> list[Facts]:
    """A container's facts are those that all the tensors that entered it have in common."""
    access, found = containers.access_of(node.op), [_UNKNOWN] * len(node.outputs)
    is_nested = node.attrs.get("element_dtype") is tf.variant
    is_bundle = node.op.startswith("Optional") and max(len(node.inputs), len(found)) > 1
    if is_nested or is_bundle or access.joined:
        return found
    lists = [facts for facts, value in zip(operands, node.inputs) if value.dtype is tf.variant]
    held = functools.reduce(Facts.either, lists) if lists else Facts(None, is_empty=True)
    length = _length(node, operands)
    if access.put is not None:
        # A symbol that is not given may have another value in each trip of a loop.
        new = operands[access.put].mapped(lambda size: size if size.is_given else None)
        new = Facts(new.shape and new.shape[1:]) if access.stacked else new
        held = held.either(_UNKNOWN if node.inputs[access.put].is_handle else new)
    if node.op not in containers.WITHOUT_GAPS:
        held = dataclasses.replace(held, has_gaps=True)
    for index, value in enumerate(node.outputs):
        if value.dtype is tf.variant and index != access.get:
            found[index] = dataclasses.replace(held, length=length)
        elif index == access.get and held.shape is not None:
            count = operands[0].length if node.op == "TensorListStack" else None
            entries = None if held.has_gaps else held.entries
            found[index] = Facts((count,) * access.stacked + held.shape, entries)
    if node.op == "TensorListLength":
        return [Facts((), (operands[0].length,))]
    return found


def _length(node: Node, operands: Sequence[Facts]) -> int | Size | None:
    """The length of the list that an op makes."""
    if node.op == "TensorListReserve":
        return next(iter(operands[1].entries or ()), None)
    if node.op == "TensorListFromTensor":
        return next(iter(operands[0].shape or ()), None)
    may_grow = node.attrs.get("resize_if_index_out_of_bounds")
    return operands[0].length if node.op in containers.KEEPS_LENGTH and not may_grow else None
