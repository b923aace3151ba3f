"""Keeps large buffers from being made long before the schedule needs them.

TensorFlow runs an op as soon as its operands are there. The zeros that a loop of the backward pass
adds to have no operands, so every layer's would be made when the call starts. And the products of
the backward pass could run ahead of those for the weights' gradients, which free the activations.
The plan's memory would then say little about a run. So an op that makes a large buffer waits for
the latest large product or loop before it, unless it depends on that anyway:

    dx = MatMul(dy, w)
    dw = MatMul(x, dy), once dx is made
    total = Fill(shape, 0), once dw is made

A product is large if it makes a large buffer, or reads one that the step has made. So `dw` counts
even where the weight is small: left to itself it may run last, and keep `x` and `dy` until then.

Ops of that size keep a device busy, so nothing is lost by running them one at a time. An all-gather
waits for the product before the latest, and so still has one to overlap with.
"""

import collections
from collections.abc import Sequence

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.flops import is_product
from tf_dtensor_rewrite.cost.memory import ALIASING_OPS
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.graph.ops import effect
from tf_dtensor_rewrite.grappler_like.schedule.live_buffers import NEVER_FREED
from tf_dtensor_rewrite.layouts import Mesh

_LARGE_BYTES = 1 << 22


def hold_back(nodes: Sequence[Node]) -> None:
    """Adds control edges to ops that are in their final order. Each mesh goes at its own pace."""
    milestones: dict[Mesh | None, list[Node]] = collections.defaultdict(list)
    passed: dict[Node, int] = {}  # How many milestones of its mesh are done once an op is.
    temporaries = _large_temporaries(nodes)
    for node in nodes:
        own = milestones[node.mesh]
        done = max((passed[need] for need in node.needs if need.mesh == node.mesh), default=0)
        reads_large = not temporaries.isdisjoint(node.inputs) and _is_heavy(node)
        if (reads_large or _makes_large_buffer(node)) and not (node.once or effect(node)):
            wanted = len(own) - 1 if node.op == abstract.ALL_GATHER else len(own)
            if done < wanted and not (node.op == abstract.ALL_GATHER and node.controls):
                node.controls, done = (*node.controls, own[wanted - 1]), wanted
            if _is_heavy(node):
                own.append(node)
                done = len(own)
        passed[node] = done


def _is_heavy(node: Node) -> bool:
    return bool(node.regions) or is_product(node)


def _is_large(value: Value) -> bool:
    return value.nbytes >= _LARGE_BYTES and not value.is_handle


def _makes_large_buffer(node: Node) -> bool:
    if node.op == "Const" or node.op in ALIASING_OPS:
        return False
    if node.op in abstract.KINDS and node.op != abstract.ALL_GATHER:
        return False
    return any(map(_is_large, node.outputs))


def _large_temporaries(nodes: Sequence[Node]) -> set[Value]:
    """The large values that are freed after their last reader, unlike arguments and variables."""
    found: set[Value] = set()
    for node in nodes:
        is_view_of_kept = node.op in ALIASING_OPS and node.inputs[0] not in found
        if node.op not in NEVER_FREED and not is_view_of_kept:
            found.update(filter(_is_large, node.outputs))
    return found
