"""Ops that reduce rows into segments or bins. Rows and segments may both stay sharded.

The sorted and the sparse kinds are written with the unsorted one when their rows are sharded.
"""

import functools

import tensorflow as tf

from tf_dtensor_rewrite.collectives.dispatch import Round, flattened
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.indexing import BY_EXAMPLE, local_indices, usable
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.routes import Route, dispatch_at, route_at, routing
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site, run_on_blocks

SPARSE_SEGMENT_OPS = """SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN
    SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments
    SparseSegmentSqrtNWithNumSegments""".split()


@rule("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def unsorted_segment(node: Node) -> Rule:
    """The kernel drops a negative segment, so padding and other devices' segments become -1."""
    if BY_EXAMPLE in node.attrs:
        lower_examples = functools.partial(run_on_blocks, run=_sum_by_example)
        return Rule("nk...,nk->(nc)...", whole="c", lower=lower_examples, padding={1: -1})
    items = letters(node.inputs[1].rank)
    columns = LETTERS[len(items) : node.inputs[0].rank]
    kind = node.op.removeprefix("UnsortedSegment")

    def lower(site: Site) -> list[Value]:
        b, segments = site.b, site.masked(1, -1)
        if "S" not in site.axes:
            return site.apply({1: segments})
        if (route := route_at(site)) and route.is_routed:
            return [_sum_at_owners(site, route, segments)]
        local, hit = local_indices(site, b.Maximum(segments, 0), "S", check=True)
        local = b.SelectV2(b.LogicalAnd(hit, b.GreaterEqual(segments, 0)), local, -1)
        count = b.const(site.local_shape()[0], node.inputs[2].dtype)
        return site.apply({1: local, 2: count}, Tindices=local.dtype)

    plain = Rule(
        f"{items}{columns},{items}->S{columns}",
        whole="" if node.output.sizes[0] else "S",
        reduction={"Sum": "Add", "Prod": "Mul"}.get(kind, kind),
        linear=(0,) if kind == "Sum" else (),
        lower=lower,
    )
    return routing(plain, node, "S", items, columns) if kind == "Sum" else plain


def _sum_at_owners(site: Site, route: Route, segments: Value) -> Value:
    """Sends each row to the device that has its segment, as for a table's dense gradient."""
    b, count = site.b, site.local_shape()[0]
    valid = usable(site, b.Maximum(segments, 0), "S")
    dispatch = dispatch_at(site, route, b.SelectV2(b.GreaterEqual(segments, 0), valid, -1))

    def add(turn: Round, so_far: Value | None, rows: Value) -> Value:
        sums = turn.b.UnsortedSegmentSum(turn.deliver(rows), turn.asked, count)
        return sums if so_far is None else turn.b.AddV2(so_far, sums)

    total = dispatch.run(b, add, flattened(b, site.inputs[0], segments.sizes))
    assert total is not None
    return total


def _sum_by_example(site: Site) -> list[Value]:
    b, segments = site.b, site.inputs[1]
    each = site.node.output.sizes[0] // site.node.inputs[1].sizes[0]
    start = b.Mul(site.offset("n", segments.dtype), each)
    return [b.UnsortedSegmentSum(site.inputs[0], b.Sub(segments, start), site.local_shape()[0])]


def segment_sizes(b: Builder, segments: Value, *count: Value) -> Value:
    """How many rows each segment has, found by a kernel that raises if they are not sorted."""
    op = "SparseSegmentSumWithNumSegments" if count else "SparseSegmentSum"
    return b.op(op, [1.0], b.ZerosLike(segments), segments, *count)


def zero_after(b: Builder, floats: Value) -> Value:
    """An int32 zero that needs some finite numbers. Adding it keeps their checks in the graph."""
    return b.cast(b.Mul(b.Sum(floats, list(range(floats.rank))), 0), tf.int32)


def _by_row(b: Builder, vector: Value, rank: int) -> Value:
    return b.Reshape(vector, [-1] + [1] * (rank - 1))


def averaged(b: Builder, op: str, rows: Value, sizes: Value) -> Value:
    """Divides each segment's row as a mean, or a square root of n, calls for."""
    if "Mean" not in op and "SqrtN" not in op:
        return rows
    sizes = b.cast(_by_row(b, b.Maximum(sizes, 1), rows.rank), rows.dtype)
    divisors = b.Sqrt(sizes) if "SqrtN" in op else sizes
    means = b.Div(rows, divisors)
    if rows.symbolic:
        divisors.symbolic, means.symbolic = (rows.dims[0], *divisors.sizes[1:]), rows.symbolic
    return means


def _widened(b: Builder, rows: Value) -> Value:
    """The sparse kernels add short floats up in 32 bits."""
    return b.cast(rows, tf.float32) if rows.dtype in (tf.float16, tf.bfloat16) else rows


def _sorted_segment(b: Builder, node: Node, rows: Value, segments: Value) -> Value:
    sizes = segment_sizes(b, segments)
    kind = node.op.removeprefix("Segment").replace("Mean", "Sum")
    reduced = b.op(f"UnsortedSegment{kind}", rows, segments, b.Size(sizes))
    if kind in ("Max", "Min"):  # An empty segment is 0 here, not the identity.
        return b.SelectV2(_by_row(b, b.Greater(sizes, 0), rows.rank), reduced, 0)
    return averaged(b, node.op, reduced, sizes)


def _sparse_segment(
    b: Builder, node: Node, table: Value, indices: Value, segments: Value, *count: Value
) -> Value:
    sizes = segment_sizes(b, segments, *count)
    rows = _widened(b, b.GatherV2(table, indices, 0))
    checked = b.AddV2(segments, b.cast(zero_after(b, sizes), segments.dtype))
    total = b.UnsortedSegmentSum(rows, checked, count[0] if count else b.Size(sizes))
    return b.cast(averaged(b, node.op, total, sizes), table.dtype)


def _sparse_segment_gradient(
    b: Builder, node: Node, grad: Value, indices: Value, segments: Value, rows: Value
) -> Value:
    ones, count = b.cast(b.OnesLike(segments), tf.float32), b.GatherV2(b.shape(grad), 0, 0)
    shares = averaged(b, node.op, _widened(b, grad), b.UnsortedSegmentSum(ones, segments, count))
    return b.cast(b.UnsortedSegmentSum(b.GatherV2(shares, segments, 0), indices, rows), grad.dtype)


register_rule(
    "SegmentSum SegmentProd SegmentMax SegmentMin SegmentMean",
    Rule("r...->_...", awkward="r", decompose=_sorted_segment),
)
register_rule(
    " ".join(SPARSE_SEGMENT_OPS),
    Rule("r...->_...", awkward="r", decompose=_sparse_segment),
)
register_rule(
    "SparseSegmentSumGrad SparseSegmentMeanGrad SparseSegmentSqrtNGrad",
    Rule("_...->r...", awkward="r", decompose=_sparse_segment_gradient),
)
register_rule(
    "SparseSegmentSumGradV2 SparseSegmentMeanGradV2 SparseSegmentSqrtNGradV2",
    Rule("_...->_...", reduction=None),
)


@rule("Bincount DenseBincount")
def bincount(node: Node) -> Rule:
    """A value beyond the last bin is not counted, which hides padding."""
    values, _, weights = node.inputs
    items = letters(values.rank)
    batch = items[: node.output.rank - 1]
    return Rule(
        f"{items},*,{items if weights.shape == values.shape else '*'}->{batch}_",
        whole="" if weights.shape == values.shape or 0 in weights.sizes else items,
        reduction="Max" if node.attrs.get("binary_output") else "Add",
        padding={0: values.dtype.max},
    )
