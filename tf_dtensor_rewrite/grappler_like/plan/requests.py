"""The backward sweep of propagation: a value gains the axes that all its users request.

That costs no communication, since each user would have cut the value up anyway. There are two
exceptions, which trade a little of it for a greater gain.

First, a request is optional if the user could work in any layout at little cost: it reduces the
value to something smaller, or it only feeds ops that do. Optional requests are left out for a value
that comes from a partial sum, because a reduce-scatter moves half the bytes of an all-reduce:

    g = MatMul(x, dy)              a partial sum over the batch
    norm = Sum(Square(g))          requests [-, -], but optionally
    AssignSub(w: [data, -], g)     requires [data, -], so g is reduce-scattered

Second, if users divide a value over one axis but along different dimensions, it normally stays
whole. A large value that is generated from small ones, such as a dropout mask, is instead made as
its first user wants it, so that no device ever makes all of it.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import AFTERWARDS, ANNOTATIONS
from tf_dtensor_rewrite.graph.containers import is_container_op
from tf_dtensor_rewrite.graph.ir import BRANCHES, LOOPS
from tf_dtensor_rewrite.graph.ops import VIEWS
from tf_dtensor_rewrite.grappler_like.plan.assignment import (
    Port,
    applicable_rule,
    choose,
    expected_assignment,
)
from tf_dtensor_rewrite.grappler_like.plan.container_layouts import operand_layouts
from tf_dtensor_rewrite.grappler_like.plan.layout_lattice import agreed, fitted, merged
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules.notation import Factors

_LARGE_BYTES = 1 << 20
_MOVES = VIEWS | {"StridedSlice", "Transpose"}


class _Request(NamedTuple):
    layout: Layout
    is_required: bool


def add_requested_axes(graph: Graph, wanted: Sequence[Layout | None], cost: CostModel) -> None:
    """Adds to the layouts of the forward sweep, given those that are wanted of the results."""
    backward = _Backward(cost)
    backward.sweep(graph, wanted or [backward.like_parameter(graph, v) for v in graph.results])


class _Backward:
    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._requests: dict[Value, list[_Request]] = collections.defaultdict(list)
        self._operand_of: dict[Value, Value] = {}  # For the parameters of branches.
        self._without_sum: set[Value] = set()

    def sweep(self, graph: Graph, wanted: Sequence[Layout | None]) -> None:
        self._require(graph.results, wanted)
        for node in reversed(graph.nodes):
            if node.op == "Const":
                continue
            assert node.mesh is not None
            if node.op in ANNOTATIONS:
                self._require(
                    node.inputs, [None if AFTERWARDS in node.attrs else node.output.layout]
                )
            elif not node.regions and is_container_op(node.op, node.inputs):
                self._require(node.inputs, operand_layouts(node))
            else:
                for value in node.outputs:
                    self._grant_requests(value)
                self._request_operands(node)

    def like_parameter(self, graph: Graph, result: Value) -> Layout | None:
        """For a large result that is a sum over devices, the layout of the parameters of its shape.

        It is most likely the gradient of one of them, and might not fit on a device whole.
        """
        if result.nbytes < _LARGE_BYTES or not self._comes_from_partial_sum(result):
            return None
        layouts = {param.layout for param in graph.params if param.shape == result.shape}
        return layouts.pop() if len(layouts) == 1 else None

    def _grant_requests(self, value: Value) -> None:
        if value.is_handle or not (requests := self._requests.get(value)):
            return
        layout = agreed([request.layout for request in requests])
        required = [request.layout for request in requests if request.is_required]
        if required and agreed(required) != layout and self._comes_from_partial_sum(value):
            layout = agreed(required)
        first = requests[-1].layout  # Users are visited from the last to the first.
        if layout != first and _all_divide_alike(requests) and _is_large_and_generated(value):
            layout = first
        value.layout = fitted(merged(layout, value.layout), value)

    def _request_operands(self, node: Node) -> None:
        assert node.mesh is not None
        if node.op in LOOPS:
            cond, body = node.regions
            carried = [param.layout for param in body.params]
            self.sweep(cond, ())
            self.sweep(body, carried)
            self._require(node.inputs, carried)
        elif node.regions:
            for region in node.regions:
                self._operand_of.update(zip(region.params, node.region_inputs))
                self.sweep(region, [value.layout for value in node.outputs])
                for param, operand in zip(region.params, node.region_inputs):
                    for request in self._requests.get(param, ()):
                        self._request(operand, *request)
        elif not self._request_by_rule(node):
            self._require(node.inputs, [Layout.replicated(node.mesh, v.rank) for v in node.inputs])

    def _request_by_rule(self, node: Node) -> bool:
        assert node.mesh is not None
        if (found := applicable_rule(node)) is None:
            return False
        operands = tuple([Port.of(value, value.layout) for value in node.inputs])
        results = tuple([Port.of(value, value.layout) for value in node.outputs])
        if _is_elementwise(node, found[1]) or _moves_generated_value(node):
            # Pass on what is wanted of the result. An op further up may make it so for nothing.
            operands = tuple([port._replace(layout=None) for port in operands])
        if (choice := choose(found[1], node.mesh, operands, results, self._cost)) is None:
            return False
        for index, (value, layout) in enumerate(zip(node.inputs, choice.operands)):
            if value.rank:
                self._request(value, layout, not self._takes_any_layout(node, found[1], index))
        return True

    def _takes_any_layout(self, node: Node, factors: Factors, index: int) -> bool:
        """Whether an op's request for an operand is optional."""
        if len(node.outputs) != 1:
            return False
        operand, result = node.inputs[index], node.output
        if factors.operands[index] == factors.results[0]:  # It works item by item.
            return not any(request.is_required for request in self._requests.get(result, ()))
        # Or it reduces this operand alone, as Mean(g, 0) does, and MatMul(g, x) does not.
        larger = {value for value in node.inputs if value.rank and value.size > result.size}
        is_reduced = not set(factors.reduced[0]).isdisjoint("".join(factors.operands[index]))
        return is_reduced and all(value is operand or value.const is not None for value in larger)

    def _require(self, values: Sequence[Value], layouts: Sequence[Layout | None]) -> None:
        for value, layout in zip(values, layouts):
            if layout:
                self._request(value, layout, True)

    def _request(self, value: Value, layout: Layout, is_required: bool) -> None:
        if value.layout and layout.mesh == value.layout.mesh:
            self._requests[value].append(_Request(layout, is_required))

    def _comes_from_partial_sum(self, value: Value) -> bool:
        """Whether a value is likely to be a partial sum, or follows from one item by item."""
        seen, stack = {value}, [value]
        while stack:
            value = stack.pop()
            choice = expected_assignment(value.node, self._cost) if value.node else None
            if choice and choice.results[value.index].pending:
                return True
            sources = set(self._sources(value)) - seen - self._without_sum
            seen |= sources
            stack += sources
        self._without_sum |= seen
        return False

    def _sources(self, value: Value) -> Iterator[Value]:
        """The values that make this one item by item, or linearly."""
        if (node := value.node) is None:
            yield from [self._operand_of[value]] if value in self._operand_of else []
        elif node.op in BRANCHES:
            for region in node.regions:
                self._operand_of.update(zip(region.params, node.region_inputs))
                yield region.results[value.index]
        elif found := applicable_rule(node):
            rule, factors = found
            for index, (operand, term) in enumerate(zip(node.inputs, factors.operands)):
                if index in rule.linear or term == factors.results[value.index]:
                    yield operand


def _is_elementwise(node: Node, factors: Factors) -> bool:
    """Whether an op has one result, and an operand with just the same factors."""
    is_plain = len(node.outputs) == 1 and not any(value.is_handle for value in node.inputs)
    return is_plain and factors.results[0] in factors.operands and not factors.reduced[0]


def _moves_generated_value(node: Node) -> bool:
    """Whether an op only rearranges a large mask, or the like, as `mask[:, None]` does."""
    is_alike = len(node.outputs) == 1 and [v.size for v in node.inputs[:1]] == [node.output.size]
    return is_alike and node.op in _MOVES and _is_large_and_generated(node.inputs[0])


def _all_divide_alike(requests: Sequence[_Request]) -> bool:
    return len({frozenset(request.layout.axes) for request in requests}) == 1


def _is_large_and_generated(value: Value) -> bool:
    """Whether a large value follows item by item from an op whose operands are all small."""
    while value.node and value.nbytes >= _LARGE_BYTES and applicable_rule(value.node):
        least = max(_LARGE_BYTES, value.nbytes // 1024)  # A long vector is small beside its square.
        large = {operand for operand in value.node.inputs if operand.nbytes >= least}
        if len(large) != 1:
            return not large
        value = large.pop()
    return False
