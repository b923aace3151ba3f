"""Fills in the shapes that a GraphDef does not record, and changes no op.

    x = Placeholder[8, 4]; y = Tanh(x)      ->      y: [8, 4]

A recorded shape stays as it is, even a wrong one: that is for the verifiers to find.
"""

import contextlib
import functools

import tensorflow as tf

from tf_dtensor_rewrite.graph import Graph, Node, inference
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.shapes import common_shape, merge_shapes, shape_of


def infer_shapes(graph: Graph) -> Graph:
    for node in graph.nodes:
        if node.regions:
            _infer_regions(node)
        elif node.inputs:
            # An op that does not fit its operands raises its error when, and if, it runs.
            with contextlib.suppress(ValueError, TypeError):
                for value, found in zip(
                    node.outputs, inference.infer(node.op, node.inputs, node.attrs)
                ):
                    if value.dtype is tf.variant:
                        continue  # What a list holds takes a fixed point: see `fold_constants`.
                    value.shape = merge_shapes(value.shape, found.shape)
                    value.content = value.content or found.content
                    value.const, value.partial = found.const, found.partial
    return graph


def _infer_regions(node: Node) -> None:
    for value, shape in zip(node.outputs, node.attrs.get("output_shapes", ())):
        if not value.is_handle:
            value.shape = merge_shapes(value.shape, shape_of(shape))
    for region in node.regions:
        for index, (param, operand) in enumerate(zip(region.params, node.region_inputs)):
            # Of what a loop carries, only the shape invariant holds on every trip.
            source = node.outputs[index] if node.op in LOOPS and not param.is_resource else operand
            param.shape = merge_shapes(param.shape, source.shape)
            param.content = param.content or operand.content
        infer_shapes(region)
    if node.op not in LOOPS:
        for value, *results in zip(node.outputs, *(region.results for region in node.regions)):
            shape = functools.reduce(common_shape, [result.shape for result in results])
            value.shape = merge_shapes(value.shape, shape)
