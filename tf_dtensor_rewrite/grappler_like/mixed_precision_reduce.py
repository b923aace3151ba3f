"""Adds bfloat16 values in float32 when the group is large, where 8 bits of mantissa lose too much.

y = AllReduce(x: bfloat16)      ->      y = Cast(AllReduce(Cast(x, float32)), bfloat16)
"""

import dataclasses

import tensorflow as tf

from tf_dtensor_rewrite.collectives.abstract import ALL_REDUCE, REDUCE_SCATTER, Collective
from tf_dtensor_rewrite.cost.model import is_widened
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes


def mixed_precision_reduce(graph: Graph, max_group_size: int) -> Graph:
    """Widens the all-reduces and reduce-scatters that add over more devices than this."""

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op not in (ALL_REDUCE, REDUCE_SCATTER) or node.output.dtype != tf.bfloat16:
            return None
        # Only the collectives that expansion made are lowered by a target, and held to its traits.
        mesh = node.mesh if Collective.of(node) else None
        if not is_widened(mesh, _group_size(node), max_group_size):
            return None
        if node.attrs["reduce_op"] != "Add":
            return None
        operand, *others = node.inputs
        wide = [_cast(b, operand, tf.float32), *others]
        total = dataclasses.replace(node.output, dtype=tf.float32)
        b.add(node.op, wide, node.attrs | {"T": tf.float32}, [total])
        result = _cast(b, total, tf.bfloat16)
        b.nodes[-1].name = node.name
        return [result]

    return rewrite_nodes(graph, visit)


def _group_size(node: Node) -> int:
    groups = node.inputs[1].const
    if groups is None or groups.ndim != 2:
        found = "are not constant" if groups is None else f"have rank {groups.ndim}"
        raise UnsupportedError(
            f"The groups of {node.origin} {found}. Give group_assignment as a constant table of "
            "rank 2, with one row of devices for each group."
        )
    return int(groups.shape[1])


def _cast(b: Builder, value: Value, dtype: tf.DType) -> Value:
    result = b.cast(value, dtype)
    result.layout = value.layout
    return result
