"""Flattens a graph into one list of ops in program order, with regions only for control flow.

    y = PartitionedCall[f](x); z = Identity(y)      ->      z = Tanh(x)

Control edges go too: from here on the order of the list is the order of effects, until
`order_effects` turns it back into edges.
"""

import dataclasses
import posixpath
from collections.abc import Sequence

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ir import CALLS
from tf_dtensor_rewrite.graph.ops import COMPILED
from tf_dtensor_rewrite.graph.per_device import BODY_MESH
from tf_dtensor_rewrite.graph.shapes import merge_shapes
from tf_dtensor_rewrite.grappler_like.simplify.draw_apart import draw_apart
from tf_dtensor_rewrite.grappler_like.simplify.xla_meaning import keep_xla_meaning
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.rules.row_loops import ROW_FUNCTION
from tf_dtensor_rewrite.tf_private import MUST_COMPILE

_COPIES = frozenset(
    {"Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "NoOp"}
)
_TF1 = frozenset({"Switch", "Merge", "Enter", "RefSwitch", "RefEnter", "Variable", "VariableV2"})

# Other private attributes describe the graph as it was: colocation, gradients, compilation.
_KEPT = frozenset({"_same_mesh", "_kernel", COMPILED, ROW_FUNCTION})


def inline_calls(graph: Graph) -> Graph:
    # A function's attributes go, so `jit_compile` is first noted on each call of it.
    for node in without_edges(graph).walk():
        for region in node.regions:
            if region.attrs.get(MUST_COMPILE):
                node.attrs = node.attrs | {MUST_COMPILE: True}
            region.attrs = {}
    return rewrite_nodes(graph, _visit)


def without_edges(graph: Graph) -> Graph:
    """Drops all control edges, which leaves the order of effects to the node list."""
    graph.targets = []
    for node in graph.nodes:
        node.controls = ()
        for region in node.regions:
            without_edges(region)
    return graph


def inline(b: Builder, region: Graph, operands: Sequence[Value]) -> list[Value]:
    """Moves a region's nodes out to the builder, and returns its results."""
    outer = dict(zip(region.params, operands, strict=True))
    for node in region.nodes:
        node.inputs = [outer.get(value, value) for value in node.inputs]
    b.nodes += region.nodes
    return [outer.get(value, value) for value in region.results]


def _add_scope(callee: Graph, scope: str) -> None:
    """A function's ops are named without the scope of its call, which would now be lost."""
    for node in callee.nodes if scope else ():
        inner = node.origin.scope
        node.origin = dataclasses.replace(node.origin, scope=f"{scope}/{inner}" if inner else scope)


def _visit(b: Builder, node: Node) -> list[Value] | None:
    if node.op in _TF1:
        raise UnsupportedError(
            f"{node.origin} is TensorFlow 1 control flow or state, which cannot be partitioned. "
            "Write it with tf.cond, tf.while_loop and tf.Variable in a tf.function."
        )
    if node.op in CALLS:
        if node.attrs.get(MUST_COMPILE):
            keep_xla_meaning(node.regions[0])
        if BODY_MESH in node.attrs:
            draw_apart(node.regions[0], Mesh.from_string(node.attrs[BODY_MESH]))
        _add_scope(node.regions[0], posixpath.dirname(node.origin.name))
        values = inline(b, node.regions[0], node.inputs)
    elif node.op in _COPIES:
        values = node.inputs
    else:
        node.attrs = {k: v for k, v in node.attrs.items() if k[0] != "_" or k in _KEPT}
        return None
    for value, output in zip(values, node.outputs):
        value.shape = merge_shapes(value.shape, output.shape)
    return values
