"""Takes the gradient of a sparse or a ragged lookup back to one row for each bag.

TensorFlow repeats each bag's row for each of its ids, and adds up the rows of equal ids. An update
that only scales the gradient needs neither, since a scatter adds up repeats by itself:

    u, i = Unique(ids); ScatterSub(v, u, Mul(SparseSegmentSumGrad(dy, i, segments), rate))
    ->  UpdateSegments(v, ids, Mul(dy, rate), segments)

Each device then makes rows only for the ids that it owns.
"""

from typing import NamedTuple

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.grappler_like.simplify.count_bags import CUT, rows_of
from tf_dtensor_rewrite.grappler_like.simplify.tables import gathers_rows, maker
from tf_dtensor_rewrite.rules.segments import averaged, segment_sizes


class BagGradient(NamedTuple):
    """For each id, the row of `bags` that its segment names, times its weight if it has one.

    Attributes:
        drops: Whether an id with a negative segment has no gradient, as in an unsorted sum.
    """

    ids: Value
    bags: Value
    segments: Value
    weights: Value | None = None
    drops: bool = False


_Part = tuple[int, int] | None
"""Which of how many concatenated gradients is wanted, until their concatenation has been found."""


def gradients_by_bag(b: Builder, ids: Value, rows: Value) -> list[BagGradient]:
    """The same updates with a row for each bag, or none. It may leave unused nodes behind.

    There are several if the table has several lookups, whose gradients TensorFlow concatenates.
    """
    lists = concat.inputs[:-1] if (concat := maker(ids, "ConcatV2")) else [ids]
    parts = [(index, len(lists)) if concat else None for index in range(len(lists))]
    found = [_by_bag(b, each, rows, part) for each, part in zip(lists, parts)]
    return list(filter(None, found)) if all(found) else []


def _by_bag(b: Builder, ids: Value, rows: Value, part: _Part = None) -> BagGradient | None:
    ids, node = _unreshaped(ids), rows.node
    if node is None or ids.rank != 1:
        return None
    if _changes_nothing(node):
        return _by_bag(b, ids, node.inputs[0], part)
    if node.op in ("Mul", "RealDiv", "Neg"):
        return _scaled(b, ids, node, part)
    if part:
        is_list = node.op == "ConcatV2" and node.inputs[-1].tolist() == 0
        is_list = is_list and node.attrs["N"] == part[1]
        return _by_bag(b, ids, node.inputs[part[0]]) if is_list else None
    if node.op == "UnsortedSegmentSum" and (repeated := _with_repeats(ids, node.inputs[1])):
        return _by_bag(b, repeated, node.inputs[0])
    if node.op.startswith("SparseSegment") and "Grad" in node.op:
        return _of_sparse_segments(b, ids, node)
    if node.op == "SelectV2":
        return _of_unsorted_sum(ids, node)
    if node.op == "GatherV2" and gathers_rows(node) and node.inputs[1].rank == 1:
        return BagGradient(ids, _uncut(node.inputs[0]), node.inputs[1])
    return None


def _unreshaped(vector: Value) -> Value:
    while (reshape := maker(vector, "Reshape")) and reshape.inputs[0].rank == vector.rank == 1:
        vector = reshape.inputs[0]
    return vector


def _changes_nothing(node: Node) -> bool:
    """Whether an op only restores the shape that the rows have anyway, as after a broadcast."""
    if node.op == "Reshape":
        source = node.inputs[0]
        is_summed = maker(source, "Sum") is not None and _changes_nothing(source.node or node)
        return is_summed or (source.rank > 0 and source.sizes[1:] == node.output.sizes[1:])
    return node.op == "Sum" and maker(node.inputs[1], "BroadcastGradientArgs") is not None


def _scaled(b: Builder, ids: Value, node: Node, part: _Part) -> BagGradient | None:
    """A scalar scales the bags, and a weight for each id is kept apart."""
    rows, *factors = node.inputs
    if node.op == "Mul" and rows.shape == ():
        factors, rows = [rows], factors[0]
    if rows.sizes[1:] != node.output.sizes[1:] or not (found := _by_bag(b, ids, rows, part)):
        return None
    if all(factor.shape == () for factor in factors):
        return found._replace(bags=b.op(node.op, found.bags, *factors))
    is_by_id = factors[0].rank == rows.rank and set(factors[0].sizes[1:]) <= {1}
    if (
        node.op == "Mul"
        and is_by_id
        and found.ids is ids
        and not (part or found.weights or found.drops)
    ):
        return found._replace(weights=factors[0])
    return None


def _with_repeats(distinct: Value, places: Value) -> Value | None:
    """The ids that `Unique` has made these two of."""
    unique = maker(distinct, "Unique")
    return (
        unique.inputs[0] if unique and unique.outputs == [distinct, _unreshaped(places)] else None
    )


def _of_sparse_segments(b: Builder, ids: Value, node: Node) -> BagGradient | None:
    """The newer kernels find the distinct ids themselves, and return them too."""
    bags, (indices, segments) = _uncut(node.inputs[0]), node.inputs[1:3]
    repeated = indices if node.outputs[1:] == [ids] else None
    repeated = repeated if node.op.endswith("V2") else _with_repeats(ids, indices)
    if repeated is None:
        return None
    sizes = segment_sizes(b, segments, rows_of(b, bags))
    return BagGradient(repeated, averaged(b, node.op, bags, sizes), segments)


def _of_unsorted_sum(ids: Value, select: Node) -> BagGradient | None:
    """Finds `SelectV2(segments >= 0, Gather(bags, Maximum(segments, 0)), 0)`."""
    mask, rows, zeros = select.inputs
    gather = maker(rows, "GatherV2")
    clip = maker(gather.inputs[1], "Maximum") if gather and gathers_rows(gather) else None
    if (spread := maker(mask, "LogicalAnd")) and _is_filled_with(spread.inputs[1], True):
        mask = spread.inputs[0]
    column = maker(mask, "Reshape") if mask.rank == rows.rank else None
    test = maker(column.inputs[0], "GreaterEqual") if column else None
    if not (gather and clip and test and clip.inputs[0] is test.inputs[0]):
        return None
    has_zeros = all(_is_filled_with(each, 0) for each in (zeros, clip.inputs[1], test.inputs[1]))
    if not has_zeros or set(mask.sizes[1:]) - {1} or test.output.rank != 1:
        return None
    return BagGradient(ids, _uncut(gather.inputs[0]), test.inputs[0], drops=True)


def _is_filled_with(value: Value, item: int) -> bool:
    if maker(value, "ZerosLike"):
        return item == 0
    const = fill.inputs[1].const if (fill := maker(value, "Fill")) else value.const
    return const is not None and bool((const == item).all())


def _uncut(bags: Value) -> Value:
    """No segment names a row of padding, so that need not be cut off."""
    cut = bags.node
    is_cut = cut and CUT in cut.attrs and cut.inputs[0].sizes[1:] == bags.sizes[1:]
    return cut.inputs[0] if cut and is_cut else bags
