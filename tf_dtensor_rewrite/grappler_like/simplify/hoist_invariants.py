"""Moves reads of the sharded variables that a loop leaves alone, and views of them, out of it.

    While { w = Read(v); h = MatMul(h, Transpose(w)) }
    ->  t = Transpose(Read(v)); While { h = MatMul(h, t) }

Expansion then reshards such a value once, not in each iteration. Only ops that cannot fail are
moved, as the loop may not run at all. Where the loop saved a copy in each iteration for its
gradient, the gradient's loop is given the value itself.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Set

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.ops import Effect, effect

_SAFE = frozenset(
    """Cast ConcatV2 ExpandDims Mul Pack Relayout Reshape Slice Split Squeeze StridedSlice
    Transpose Unpack""".split()
)


def hoist_invariants(graph: Graph) -> Graph:
    return _hoist(graph, {value for value in graph.params if value.is_resource and value.layout})


def _hoist(graph: Graph, sharded: Set[Value]) -> Graph:
    repeated: dict[Value, Value] = {}  # Lists that hold nothing but copies of one value.

    def visit(b: Builder, node: Node) -> list[Value] | None:
        for region in node.regions:
            _hoist(region, {p for p, v in zip(region.params, node.region_inputs) if v in sharded})
        if node.op in LOOPS:
            _replace_pops(node, repeated)
            _hoist_from(b, node, sharded - _written(node))
            repeated.update(_repeated_pushes(node))
        return None

    has_regions = any(node.regions for node in graph.nodes)
    return rewrite_nodes(graph, visit, regions=False) if has_regions else graph


def _written(node: Node) -> set[Value]:
    """The operands that a node may change, if they are variables."""
    if not node.regions:
        return set(node.inputs) if effect(node) > Effect.READ else set()
    written: set[Value] = set()
    for region in node.regions:
        inner = set().union(*map(_written, region.nodes))
        written.update(v for p, v in zip(region.params, node.region_inputs) if p in inner)
    calls_python = any("PyFunc" in each.op for region in node.regions for each in region.walk())
    return set(node.inputs) if calls_python else written


def _hoist_from(b: Builder, loop: Node, readable: Set[Value]) -> None:
    body, outside = loop.regions[1], _invariants(loop)
    kept, moved = [], []
    for node in body.nodes:
        if not _can_move(node, outside, readable):
            kept.append(node)
            continue
        b.at(node)
        inputs = [outside.get(value) or b.const(value.const, value.dtype) for value in node.inputs]
        outputs = b.add(node.op, inputs, node.attrs, [v.like() for v in node.outputs]).outputs
        outside.update(zip(node.outputs, outputs))
        moved += node.outputs
    body.nodes = kept
    for value in moved:  # Those that nothing reads are pruned later.
        _pass_in(loop, outside[value], value)


def _invariants(loop: Node) -> dict[Value, Value]:
    """The parameters that the body leaves as they are, and their operands."""
    ports = zip(loop.regions[1].params, loop.regions[1].results, loop.inputs)
    return {param: operand for param, result, operand in ports if param is result}


def _pass_in(loop: Node, operand: Value, inner: Value) -> None:
    """Makes a value of the body a parameter that stands for an operand."""
    cond, body = loop.regions
    inner.node = None
    body.params.append(inner)
    body.results.append(inner)
    cond.params.append(inner.like())
    loop.inputs.append(operand)
    loop.outputs.append(dataclasses.replace(inner, node=loop, index=len(loop.outputs)))


def _list_steps(loop: Node, op: str) -> Iterator[tuple[int, Node]]:
    """The carried lists to which each iteration applies just this op."""
    body = loop.regions[1]
    for index, (param, result) in enumerate(zip(body.params, body.results)):
        step = result.node
        if step and step.op == op and step.inputs[0] is param and result is step.output:
            yield index, step


def _repeated_pushes(loop: Node) -> Iterator[tuple[Value, Value]]:
    outside = _invariants(loop)
    for index, push in _list_steps(loop, "TensorListPushBack"):
        start = loop.inputs[index].node
        if start and start.op == "EmptyTensorList" and push.inputs[1] in outside:
            yield loop.outputs[index], outside[push.inputs[1]]


def _replace_pops(loop: Node, repeated: Mapping[Value, Value]) -> None:
    for index, pop in list(_list_steps(loop, "TensorListPopBack")):
        saved, popped = repeated.get(loop.inputs[index]), pop.outputs[1]
        if saved and saved.shape == popped.shape:
            pop.outputs[1] = dataclasses.replace(popped)
            _pass_in(loop, saved, popped)


def _can_move(node: Node, outside: dict[Value, Value], readable: Set[Value]) -> bool:
    if node.op == "ReadVariableOp":
        return outside.get(node.inputs[0]) in readable
    if node.op not in _SAFE or not all(v.is_static for v in (*node.inputs, *node.outputs)):
        return False
    # An integer that is not a constant could be a bad index.
    return all(
        value.const is not None or (value in outside and value.dtype.is_floating)
        for value in node.inputs
    )
