"""Estimates the floating-point operations of an op from its shapes and its sharding rule."""

import functools
import math
import re

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Node, Value, ops
from tf_dtensor_rewrite.graph.trips import runs
from tf_dtensor_rewrite.rules import rule_for
from tf_dtensor_rewrite.rules.row_loops import ROW_FUNCTION

_CONVOLUTION = re.compile(r"(Depthwise)?Conv(?:\d[Dd])?(?:Native)?(?:Backprop(Input|Filter))?(V2)?")


def flops(node: Node) -> int:
    """Two for each multiply-add of a product, and for other arithmetic one an element."""
    if node.op == ops.MAP_ROWS:
        one_row = sum(flops(op) * times for op, times in runs(node.attrs[ROW_FUNCTION].body))
        return node.inputs[1].sizes[0] * one_row
    operands = [value for value in node.inputs if _is_real(value)]
    if not operands or node.regions or node.op in abstract.KINDS:
        return 0
    if convolution := _CONVOLUTION.fullmatch(node.op):
        return 2 * _convolution_terms(node, bool(convolution[1]), convolution[2])
    if len(operands) > 1 and node.outputs and (terms := _product_terms(node)):
        return 2 * terms
    if not _does_arithmetic(node.op):
        return 0
    return max([value.size for value in (*operands, *node.outputs)])


def _is_real(value: Value) -> bool:
    return bool(value.dtype.is_floating or value.dtype.is_complex)


@functools.cache
def _does_arithmetic(op: str) -> bool:
    """An op that only moves data takes any dtype; one that computes lists those that it knows."""
    return any(a.name == "T" and a.HasField("allowed_values") for a in ops.op_def(op).attr)


def _product_terms(node: Node) -> int:
    """The multiply-adds of an op that sums over a factor that two operands share, else 0."""
    found = rule_for(node)
    if found is None or not (reduced := found[1].reduced[0]):
        return 0
    terms = [term for term, v in zip(found[1].operands, node.inputs) if _is_real(v)]
    if not any(sum(factor in term for term in terms) > 1 for factor in reduced):
        return 0
    return node.output.size * math.prod([found[1].sizes.get(factor, 1) for factor in reduced])


def _convolution_terms(node: Node, depthwise: bool, gradient: str | None) -> int:
    """Each element of the forward result meets one output channel's part of the filter."""
    kernel = node.output if gradient == "Filter" else node.inputs[1]
    result = node.inputs[2] if gradient else node.output
    return result.size * math.prod([n or 1 for n in kernel.sizes[: -2 if depthwise else -1]])
