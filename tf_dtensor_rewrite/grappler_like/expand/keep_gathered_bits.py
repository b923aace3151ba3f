"""Adds the parts of a lookup as integers, so that every item arrives bit for bit.

    y = AllReduce(SelectV2(is_mine, rows, -0.0))
    ->  y = Bitcast(AllReduce(Bitcast(SelectV2(is_mine, rows, 0.0), int32)), float32)

In a gather from a sharded table, one device has each item and the others give zeros. The sum only
moves data, but TensorFlow's float additions flush subnormal numbers to zero. Integer additions do
not, and adding zeros never carries, so several short floats can share one integer.
"""

import dataclasses

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.abstract import ALL_REDUCE, REDUCE_SCATTER
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import VIEWS
from tf_dtensor_rewrite.rules.indexing import ONE_OWNER
from tf_dtensor_rewrite.targets.traits import traits_of

_SUMS = (ALL_REDUCE, REDUCE_SCATTER)
_MOVES = {*VIEWS, *abstract.KINDS, abstract.ALL_SCATTER} | set(
    "ConcatV2 Identity Pack ReverseV2 Roll Slice StridedSlice Transpose".split()
)
_INTEGERS = {2: tf.int16, 4: tf.int32, 8: tf.int64}


def keep_gathered_bits(program: Graph) -> Graph:
    for node in program.nodes:
        for region in node.regions:
            keep_gathered_bits(region)
    lookups = {node for node in program.nodes if ONE_OWNER in node.attrs}
    if not lookups:
        return program
    sums = _sums_of_lookups(program, lookups)
    masks = set().union(*sums.values())

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node in masks:  # The bits of -0.0 are not all zero.
            node.inputs[2] = b.const(0, node.output.dtype)
        return [_sum_as_integers(b, node)] if node in sums else None

    return rewrite_nodes(program, visit, regions=False)


def _sums_of_lookups(program: Graph, lookups: set[Node]) -> dict[Node, set[Node]]:
    """The sums whose operands have only been moved since lookups masked them, and those masks."""
    masks: dict[Value, set[Node]] = {}
    sums = {}
    for node in program.nodes:
        if node in lookups:
            masks[node.output] = {node}
        elif node.op in _MOVES:
            data = [v for v in node.inputs if v.dtype == node.output.dtype and not _is_zero(v)]
            if not data or not all(value in masks for value in data):
                continue
            found = set().union(*(masks[value] for value in data))
            if node.op in _SUMS:
                sums[node] = found
            masks[node.output] = found
    return sums


def _is_zero(value: Value) -> bool:
    """Whether the value is all zero bits, as the padding that evens out a reduce-scatter is."""
    const = value.node.inputs[1].const if value.node and value.node.op == "Fill" else value.const
    return const is not None and not any(const.tobytes())


def _sum_as_integers(b: Builder, node: Node) -> Value:
    operand, result = node.inputs[0], node.output
    item, integer = result.dtype.size, _integer_for(node)
    per_integer = max(integer.size // item, 1)
    if per_integer > 1:  # Bitcast joins the items of a last dimension of just this size.
        *leading, last = operand.sizes
        operand = b.reshape(operand, [*leading, last // per_integer, per_integer])
    bits = b.Bitcast(operand, type=integer)
    shape = bits.shape
    if node.op == REDUCE_SCATTER:
        assert node.mesh is not None
        dim, count = node.attrs["_split"], node.mesh.count(abstract.axes_of(node))
        shape = tuple(n and n // count if d == dim else n for d, n in enumerate(bits.sizes))
    total = dataclasses.replace(result, dtype=integer, shape=shape, layout=None)
    b.add(node.op, [bits, *node.inputs[1:]], node.attrs | {"T": integer}, [total])
    floats = b.Bitcast(total, type=result.dtype)
    floats = b.reshape(floats, result.sizes) if per_integer > 1 else floats
    floats.layout = result.layout
    return floats


def _integer_for(node: Node) -> tf.DType:
    """The integer that the device adds best, if whole rows fit it, or else one of item size."""
    result, best = node.output, traits_of(node.mesh).integer_bytes
    fits = result.is_static and result.rank and not result.sizes[-1] * result.dtype.size % best
    return _INTEGERS[best if fits else min(best, result.dtype.size)]
