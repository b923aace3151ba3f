"""Skips the columns of a chunk that a mask rules out, where that changes nothing.

Under a causal mask, the first rows of `Softmax(scores + mask)` are zero in all but their first
columns. A chunk of those rows then need not compute the other columns at all.

`mark_masks` runs on a whole chain. It writes the logits as a bias, which the mask gives, plus a
deviation, which the products give and `bounds.py` bounds. A column is not needed if its bias is so
far below its row's largest that the exponential is zero whatever the deviation:

    bias          0     0    -1e9  -1e9        deviation at most 50
    is needed     yes   yes   no    no

`zeros.py` checks that the zeros reach every result, and says what they are multiplied by.
The bounds are computed in each call. So with a NaN or an infinity among the operands, or in a row
that is masked in full, every column is needed, and the result is what it would have been.

`skip_masked` runs on one chunk. It finds the first and the last column that any row needs, and
branches to the narrowest of a few copies of the chunk's ops that covers them.
"""

import functools
from collections.abc import Sequence, Set

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.attrs import defaults
from tf_dtensor_rewrite.graph.ops import MASKED_LOGITS, ON_EACH_DEVICE
from tf_dtensor_rewrite.graph.outline import in_order
from tf_dtensor_rewrite.grappler_like.in_time.bounds import Bounds, Unbounded, nan_unless_finite
from tf_dtensor_rewrite.grappler_like.in_time.loop import builder_like
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import extract, operands_of
from tf_dtensor_rewrite.grappler_like.in_time.zeros import Columns, from_products, skippable_columns
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune

_WIDTHS = 4
"""The copies of a chunk's ops. With four, causal attention does 5/8 of the work."""

_GROUPS = 16
"""Columns are judged in this many groups of neighbours, which takes one pass over the mask."""

_UNDERFLOW = 800.0
"""The exponential of anything below the negative of this is zero, even in float64."""

_ROUNDING = 1 / 16
"""More than the share by which bfloat16 may misplace a logit."""


def mark_masks(graph: Graph) -> Graph:
    """Tells the masked logits of a chain which of their columns are needed. In place."""
    if any(node.op == MASKED_LOGITS for node in graph.nodes):
        return graph
    for place, node in enumerate(graph.nodes):
        if node.op == "Softmax" and (columns := skippable_columns(graph, node)):
            b, (logits,) = Builder().at(node), node.inputs
            try:
                is_needed = _needed_columns(b, logits, columns, from_products(graph))
            except Unbounded:
                continue
            if is_needed:
                node.inputs = [logits.like()]
                b.add(MASKED_LOGITS, [logits, is_needed], {"T": logits.dtype}, node.inputs)
                graph.nodes = in_order(graph.nodes[:place] + b.nodes + graph.nodes[place:])
                break
    return graph


def _needed_columns(b: Builder, logits: Value, columns: Columns, costly: Set[Node]) -> Value | None:
    bounds = Bounds(b)
    bias, deviation = _bias_and_deviation(b, logits, bounds, costly)
    if bias.sizes[-1:] != logits.sizes[-1:]:
        return None
    bias = b.cast(_largest_by_group(b, bias), tf.float32)
    top = b.Max(bias, -1, keep_dims=True)
    gap = b.AddV2(b.Mul(deviation, 2 * (1 + _ROUNDING)), _UNDERFLOW)
    for multiplier in columns.multipliers:  # One that is not finite makes the gap NaN.
        gap = b.AddV2(gap, nan_unless_finite(b, bounds.of(multiplier)))
    floor = b.Sub(b.Sub(top, b.Mul(b.Abs(top), _ROUNDING)), gap)
    floor = b.SelectV2(b.Any(b.IsNan(bias), -1, keep_dims=True), np.nan, floor)
    return b.LogicalNot(b.Less(bias, floor))


def _largest_by_group(b: Builder, bias: Value) -> Value:
    """Each row's largest bias in each group of columns, or NaN if the group holds one."""
    *rows, width = bias.sizes
    size = _group_size(width)
    shape, margins = [*rows, -(-width // size), size], [[0, 0]] * len(rows) + [[0, -width % size]]
    groups = b.reshape(b.PadV2(bias, margins, -np.inf) if width % size else bias, shape)
    return b.SelectV2(b.IsNan(b.Sum(groups, -1)), np.nan, b.Max(groups, -1))


def _group_size(width: int) -> int:
    return -(-width // _GROUPS)


def _bias_and_deviation(
    b: Builder, value: Value, bounds: Bounds, costly: Set[Node]
) -> tuple[Value, Value]:
    """What a value would be if the products were zero, and the most by which it differs."""
    node = value.node
    if node is None or node not in costly:
        return value, b.const(0.0)
    is_wider = node.op == "Cast" and value.dtype.size > node.inputs[0].dtype.size
    selects = node.op == "SelectV2" and node.inputs[0].node not in costly
    scales = node.op in ("Mul", "RealDiv") and isinstance(node.inputs[1].tolist(), float)
    if not (is_wider or selects or scales or node.op in ("Add", "AddV2", "Sub")):
        return b.const(0, value.dtype), bounds.of(value)
    biases, deviations = zip(*(_bias_and_deviation(b, v, bounds, costly) for v in node.inputs))
    deviation = b.AddN(deviations)
    if scales:
        deviation = b.op(node.op, deviation, abs(node.inputs[1].tolist()))
    if node.op in ("Add", "AddV2") and len(others := [v for v in biases if v.tolist() != 0]) == 1:
        return others[0], deviation
    return b.emit(node.op, biases, node.attrs)[0], deviation


def unmark(graph: Graph) -> Graph:
    """Removes the marks that no chunk has used, as when a softmax is the same for every chunk."""
    return rewrite_nodes(graph, lambda b, n: n.inputs[:1] if n.op == MASKED_LOGITS else None)


def skip_masked(chunk: Graph) -> Graph:
    """Makes a chunk compute only the columns that it needs, if it has marked logits. In place."""
    if (marker := next((n for n in chunk.nodes if n.op == MASKED_LOGITS), None)) is None:
        return chunk
    (softmax,), (logits, is_needed) = chunk.users()[marker.output], marker.inputs
    unmark(chunk)
    if (columns := skippable_columns(chunk, softmax)) is None:
        return prune(chunk)
    inside, width = set(columns.nodes), logits.sizes[-1]
    following = from_products(chunk) - inside
    later = [node for node in chunk.nodes if node in following]
    b = Builder([n for n in chunk.nodes if n not in inside and n not in later]).at(softmax)
    size = _group_size(width)
    starts, others = np.arange(0, width, size, dtype=np.int32), list(range(is_needed.rank))
    first = b.Min(b.SelectV2(is_needed, starts, width), others)
    last = b.Max(b.SelectV2(is_needed, np.minimum(starts + size, width) - 1, 0), others)

    operands = [first, *operands_of(columns.nodes)]
    results = [v for v in operands_of(later, chunk.results) if v.node in inside]
    step = size * _GROUPS // _WIDTHS
    widths = [*range(step, width, step), width]
    branches = tuple(_on_columns(b, columns, operands, results, each, width) for each in widths)
    attrs = defaults("Case") | {ON_EACH_DEVICE: True}
    b.add("Case", [b.FloorDiv(b.Sub(last, first), step), *operands], attrs, results, branches)
    chunk.nodes = b.nodes + later
    return prune(chunk)


def _on_columns(
    outer: Builder,
    columns: Columns,
    operands: Sequence[Value],
    results: Sequence[Value],
    width: int,
    full_width: int,
) -> Graph:
    """The ops on `width` columns, from the one that the first operand gives if they fit there."""
    if width == full_width:
        return extract(columns.nodes, operands, results)
    branch = Graph([value.like() for value in operands])
    b, spare = builder_like(outer, branch), full_width - width
    start = b.Minimum(branch.params[0], spare)
    new, narrow_dims = dict(zip(operands, branch.params)), {}

    def window(value: Value, dim: int, begin: Value, size: int) -> Value:
        begins = b.Mul(begin, [int(each == dim) for each in range(value.rank)])
        return b.Slice(value, begins, b.shape(value, {dim: size}))

    @functools.cache
    def read(value: Value, dim: int | None) -> Value:
        held = new.get(value) or b.const(value.const, value.dtype)
        return held if dim is None or value in narrow_dims else window(held, dim, start, width)

    for node in columns.nodes:
        ports = columns.ports.get(node) or [(v, None) for v in (*node.inputs, node.outputs[0])]
        inputs, dim = [read(*port) for port in ports[:-1]], ports[-1][1]
        if dim is not None:
            narrow_dims[node.output] = dim
            if node.op == "Reshape":
                inputs[1] = b.shape(node.output, {dim: width})
        new.update(zip(node.outputs, b.at(node).emit(node.op, inputs, node.attrs)))
    for value in results:
        result = new[value]
        if (dim := narrow_dims.get(value)) is not None:
            margins = [[spare * (each == dim)] * 2 for each in range(value.rank)]
            result = window(b.Pad(result, margins), dim, b.Sub(spare, start), full_width)
        branch.results.append(result)
    return branch
