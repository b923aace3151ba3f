"""Lets flattened rows stay where they are, by listing them in the order of their devices.

    y = Reshape(Tanh(Reshape(x: [2, 8@model, 4], [16, 4])), [2, 8, 4])
    ->  the same, with a Transpose [2, model, 2] <-> [model, 2, 2] after x and before y

A block of x's second dimension is not one run of the 16 rows. But an op that treats each row apart
does not mind their order, and on a device these transposes only move a dimension of size 1.

So each flattened value gets a reordered copy. An op that treats rows apart runs on the copies,
unless more bytes would have to be put back in order after it than before it. Whatever is left
unused of the original ops is pruned. This pass only offers the planner a better graph: like any
other, its layouts are decided by `plan_sharding`.
"""

import collections
import math
from typing import NamedTuple

from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule
from tf_dtensor_rewrite.grappler_like.plan.conflicts import Conflicts
from tf_dtensor_rewrite.grappler_like.plan.decisions import Decisions
from tf_dtensor_rewrite.grappler_like.plan.propagate_layouts import (
    inherit_layouts,
    propagate_layouts,
)
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules.segments import BY_EXAMPLE

# A rule with no lowering of its own cannot tell rows apart. These have one, and cannot either.
_KEEP_ROWS = (
    *("Softmax", "LogSoftmax", "SparseSoftmax", "Arg", "TopK", "InTopK", "LowerBound"),
    *("UpperBound", "Gather", "OneHot", "Squeeze", "Tile", "Concat", "Split", "MaxPool", "AvgPool"),
)
_KEEP_OR_ADD_ROWS = ("Sum", "Mean", "UnsortedSegment", "Conv", "Depthwise")
_PATCHES = ("SpaceToBatchND", "BatchToSpaceND")


class _Order(NamedTuple):
    """The sizes that were merged into rows, and the number of blocks of each."""

    sizes: tuple[int, ...]
    counts: tuple[int, ...]

    def factors(self) -> tuple[list[int], list[int]]:
        """The sizes split into blocks and their items, and the order that has blocks first."""
        pairs = [(n, 1) if n % k else (k, n // k) for n, k in zip(self.sizes, self.counts)]
        parts = [(n, is_item) for pair in pairs for is_item, n in enumerate(pair) if n > 1]
        return [n for n, _ in parts], sorted(range(len(parts)), key=lambda part: parts[part][1])

    def apply(self, b: Builder, x: Value, rest: tuple[int | None, ...]) -> Value:
        return b.reshape(_permuted(b, x, *self.factors(), rest), (math.prod(self.sizes), *rest))

    def undo(self, b: Builder, rows: Value) -> Value:
        """The tensor that the rows stand for, with its merged dimensions apart."""
        (parts, order), rest = self.factors(), rows.sizes[1:]
        inverse = [order.index(part) for part in range(len(parts))]
        ordered = _permuted(b, rows, [parts[part] for part in order], inverse, rest)
        return b.reshape(ordered, (*self.sizes, *rest))


class _Reordered(NamedTuple):
    """A value with its rows in another order."""

    rows: Value
    order: _Order


def reorder_rows(graph: Graph, cost: CostModel) -> Graph:
    """Takes a graph whose layouts have been propagated, and leaves it so."""
    if not any(map(_merged_order, graph.walk())) or Decisions.made_for(graph):
        return graph
    to_restore, reordered = _bytes_to_restore(graph), dict[Value, _Reordered]()
    conflicts = Conflicts(graph, cost)

    def visit(b: Builder, node: Node) -> list[Value] | None:
        start = len(b.nodes)
        outputs = _rewrite(b, node, reordered, to_restore)
        for made in (*b.nodes[start:], node):
            _infer_layouts(made, cost, conflicts)
        return outputs

    return propagate_layouts(prune(rewrite_nodes(graph, visit)), cost)


def _rewrite(
    b: Builder, node: Node, reordered: dict[Value, _Reordered], to_restore: dict[Value, int]
) -> list[Value] | None:
    """What replaces a node, if it can work on reordered rows. Notes new copies in `reordered`."""
    given = reordered.get(node.inputs[0]) if node.inputs else None
    if order := _merged_order(node):
        x, rest = node.inputs[0], node.output.sizes[1:]
        if node.op == "Reshape":
            x = given.order.undo(b, given.rows) if given else x
            reordered[node.output] = _Reordered(order.apply(b, x, rest), order)
        else:
            reordered[node.output] = _Reordered(_by_block(b, node, x, order), order)
        return None
    if given and node.op == "BatchToSpaceND" and _is_patch_order(node, given.order):
        return [_by_block(b, node, given.rows, given.order)]
    if reordered.keys().isdisjoint(node.inputs):
        return None
    if not (ports := _row_wise(node)):
        if given and node.op == "Reshape":
            node.inputs[0] = given.order.undo(b, given.rows)
        return None

    operands, results = ports
    flat = [node.inputs[index] for index in operands]
    if not (moved := [value for value in flat if value in reordered]):
        return None
    order = reordered[max(moved, key=lambda value: value.nbytes)].order
    ready = [value for value in moved if reordered[value].order == order]
    others = [v for v in flat if v not in ready and (v in reordered or _count(v, 0) > 1)]
    later = sum(to_restore[node.outputs[index]] for index in results)
    if later + sum(value.nbytes for value in others) > sum(value.nbytes for value in ready):
        return None
    inputs = list(node.inputs)
    for index, value in zip(operands, flat):
        rest = value.sizes[1:]
        inputs[index] = reordered[value].rows if value in ready else order.apply(b, value, rest)
    outputs = b.add(node.op, inputs, node.attrs, [v.like() for v in node.outputs]).outputs[:]
    for index in results:
        rows = outputs[index]
        outputs[index] = b.Reshape(order.undo(b, rows), rows.sizes)
        reordered[outputs[index]] = _Reordered(rows, order)
    return outputs


def _merged_order(node: Node) -> _Order | None:
    """The order of the rows that a node makes, if they would not lie in runs otherwise."""
    if node.op not in ("Reshape", "SpaceToBatchND") or not _is_plain(node):
        return None
    x, rows = node.inputs[0], node.output.sizes[:1]
    if node.op == "SpaceToBatchND":
        order = _Order((rows[0] // x.sizes[0], x.sizes[0]), (1, _count(x, 0)))
        return order if _count(x, 0) > 1 and _is_patch_order(node, order) else None
    for rank in range(2, x.rank + 1):
        if (math.prod(x.sizes[:rank]),) == rows:
            order = _Order(x.sizes[:rank], tuple(_count(x, dim) for dim in range(rank)))
            return order if order.factors()[1] != sorted(order.factors()[1]) else None
    return None


def _is_patch_order(node: Node, order: _Order) -> bool:
    """Whether each device has whole images, and all the patches that were made of them."""
    images = min(node.inputs[0].sizes[0], node.output.sizes[0]) if _is_plain(node) else 0
    return order.sizes[1:] == (images,) and order.counts[0] == 1 and not images % order.counts[1]


def _by_block(b: Builder, node: Node, x: Value, order: _Order) -> Value:
    """Runs one of `_PATCHES` on each block of the batch apart, as if the blocks were channels."""
    blocks, rank = order.counts[1], x.rank
    x = b.reshape(x, (blocks, x.sizes[0] // blocks, *x.sizes[1:]))
    (y,) = b.emit(node.op, [b.Transpose(x, [*range(1, rank + 1), 0]), *node.inputs[1:]], node.attrs)
    return b.reshape(b.Transpose(y, [rank, *range(rank)]), node.output.sizes)


def _row_wise(node: Node) -> tuple[list[int], list[int]] | None:
    """The operands and results that share a first dimension, if its order is nothing to the op."""
    if effect(node) > Effect.NONE or not node.outputs or not _is_plain(node):
        return None
    if node.op == "Reshape":
        return ([0], [0]) if node.inputs[0].sizes[:1] == node.output.sizes[:1] != () else None
    if node.regions or BY_EXAMPLE in node.attrs or not (found := applicable_rule(node)):
        return None
    rule, factors = found
    terms, values = factors.operands + factors.results, node.inputs + node.outputs
    factor = next((term[0] for term in factors.operands if term and term[0]), "")
    if node.op.startswith("Gather"):  # The rows are those of the indices.
        factor = "".join(factors.operands[1][:1])
    if factor not in factors.sizes or any(factor in "".join(term[1:]) for term in terms):
        return None
    having = [index for index, term in enumerate(terms) if term and factor in term[0]]
    if any(values[index].sizes[0] != factors.sizes[factor] for index in having):
        return None
    operands = [index for index in having if index < len(node.inputs)]
    results = [index - len(node.inputs) for index in having[len(operands) :]]
    keeps = len(results) == len(node.outputs) and node.op.startswith(_KEEP_ROWS)
    ignores_order = (
        not (rule.lower or rule.decompose) or keeps or node.op.startswith(_KEEP_OR_ADD_ROWS)
    )
    return (operands, results) if ignores_order else None


def _bytes_to_restore(graph: Graph) -> dict[Value, int]:
    """For each value, the bytes that would have to be put back in order if its rows were not."""
    to_restore: dict[Value, int] = collections.defaultdict(int)
    for value in graph.results:
        to_restore[value] = value.nbytes
    for node in reversed(graph.nodes):
        for region in node.regions:
            to_restore.update(_bytes_to_restore(region))
        operands, results = _row_wise(node) or ([], [])
        later = sum(to_restore[node.outputs[index]] for index in results)
        for index, value in enumerate(node.inputs):
            if index in operands:
                to_restore[value] = min(value.nbytes, to_restore[value] + later)
            elif node.op not in ("Reshape", *_PATCHES):
                to_restore[value] = value.nbytes
    return to_restore


def _permuted(
    b: Builder, x: Value, parts: list[int], order: list[int], rest: tuple[int | None, ...]
) -> Value:
    x = b.reshape(x, (*parts, *rest))
    return b.Transpose(x, [*order, *range(len(parts), x.rank)])


def _infer_layouts(node: Node, cost: CostModel, conflicts: Conflicts) -> None:
    """Enough of a forward sweep for the next Reshape to know how its operand lies."""
    assert node.mesh is not None
    for value in node.outputs:
        if not value.is_handle:
            value.layout = value.layout or Layout.replicated(node.mesh, value.rank)
    if _is_plain(node):
        inherit_layouts(node, cost, conflicts)


def _is_plain(node: Node) -> bool:
    return node.has_fixed_sizes and not any(v.is_handle for v in (*node.inputs, *node.outputs))


def _count(value: Value, dim: int) -> int:
    return value.layout.counts[dim] if value.layout and value.sizes[dim] != 1 else 1
