"""Turns a graph on whole tensors into the one program that every device runs on its blocks.

    y = MatMul(x: [-, model], w: [model, -]); z = Tanh(y)
    ->  p = MatMul(x, w); y = AllReduce(p, model); z = Tanh(y)

`scope` keeps track of where each value lies. The other modules each expand one kind of node.
"""

from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.grappler_like.expand.by_rule import expand_by_rule
from tf_dtensor_rewrite.grappler_like.expand.containers import expand_container_op, is_per_block
from tf_dtensor_rewrite.grappler_like.expand.control_flow import (
    expand_branch,
    expand_loop,
    guarded_assert,
)
from tf_dtensor_rewrite.grappler_like.expand.scope import Placed, Scope
from tf_dtensor_rewrite.grappler_like.expand.whole import FALLBACK, expand_on_whole_tensors

__all__ = ["FALLBACK", "expand"]


def expand(graph: Graph) -> Graph:
    """The per-device program. Its parameters and results keep their layouts, with local shapes."""
    scope = Scope(graph, _visit)
    return scope.function([value.layout for value in graph.params], [None] * len(graph.results))


def _visit(scope: Scope, node: Node) -> Sequence[Placed]:
    if node.regions:
        return expand_loop(scope, node) if node.op in LOOPS else expand_branch(scope, node)
    if node.op in ANNOTATIONS:
        return [_expand_annotation(scope, node)]
    if node.op == "Assert" and (guard := guarded_assert(scope, node)):
        return expand_branch(scope, guard)
    if is_per_block(node):
        return expand_container_op(scope, node)
    by_rule = expand_by_rule(scope, node)
    return expand_on_whole_tensors(scope, node) if by_rule is None else by_rule


def _expand_annotation(scope: Scope, node: Node) -> Placed:
    like = scope.settled(node.inputs[1]) if node.op in LIKES else None
    layout = like if like and node.inputs[1].shape == node.output.shape else node.output.layout
    return Placed(scope.read(node.inputs[0], layout, "this layout was asked for"), layout)
