"""Ops that write items by index, in a tensor or in place in a variable.

The indexed dimensions may stay sharded: each device applies the updates that fall in its block, in
their order. A sparse update thus costs what its rows do, however large the table.
"""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.ops import op_def
from tf_dtensor_rewrite.rules.indexing import (
    BY_EXAMPLE,
    local_indices,
    local_points,
    points_by_example,
)
from tf_dtensor_rewrite.rules.notation import LETTERS, letters
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site
from tf_dtensor_rewrite.targets.traits import traits_of


def _own(site: Site, hit: Value, local: Value, updates: Value) -> tuple[Value, Value]:
    """The local indices that hit this device's block, and their updates."""
    b = site.b
    if traits_of(site.mesh).needs_static_shapes:  # That is XLA, which skips an index out of range.
        return local, updates
    places = b.Reshape(b.Where(b.Reshape(hit, [-1])), [-1])

    def picked(value: Value) -> Value:
        item = b.Slice(b.shape(value), [hit.rank], [-1])
        count = b.ExpandDims(b.Size(hit, out_type=tf.int64), 0)
        return b.GatherV2(b.Reshape(value, b.concat([count, item], 0)), places, 0)

    return picked(local), updates if updates.rank < hit.rank else picked(updates)


def _update_rows(site: Site, indices: int, updates: int, new: Value) -> list[Value]:
    """Runs an op that updates rows of variables, given the places of two of its operands."""
    if "r" not in site.axes:
        return site.apply({updates: new})
    local, hit = local_indices(site, site.inputs[indices], "r", check=True)
    local, new = _own(site, hit, local, new)
    return site.apply({indices: local, updates: new}, Tindices=local.dtype)


@rule("""
    ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub ResourceScatterMul
    ResourceScatterDiv ResourceScatterMin ResourceScatterMax""")
def scatter_rows(node: Node) -> Rule | None:
    table, indices, updates = node.inputs
    if not table.rank or updates.rank not in (0, indices.rank + table.rank - 1):
        return None

    def lower(site: Site) -> list[Value]:
        new = site.masked(2, 1) if node.op == "ResourceScatterDiv" else site.inputs[2]
        return _update_rows(site, 1, 2, new)

    given = f"{'_' * indices.rank}..." if updates.rank else "*"
    return Rule(f"r...,*,{given}->", lower=lower)


@rule("""
    ResourceSparseApplyAdadelta ResourceSparseApplyAdagrad ResourceSparseApplyAdagradDA
    ResourceSparseApplyAdagradV2 ResourceSparseApplyCenteredRMSProp ResourceSparseApplyFtrl
    ResourceSparseApplyFtrlV2 ResourceSparseApplyKerasMomentum ResourceSparseApplyMomentum
    ResourceSparseApplyProximalAdagrad ResourceSparseApplyProximalGradientDescent
    ResourceSparseApplyRMSProp""")
def sparse_optimizer_step(node: Node) -> Rule | None:
    names = [arg.name for arg in op_def(node.op).input_arg]
    indices, grad = names.index("indices"), names.index("grad")
    if not node.inputs[0].rank or node.inputs[grad].rank != node.inputs[0].rank:
        return None
    terms = ["r..." if value.is_resource else "*" for value in node.inputs]
    terms[grad] = "_..."
    return Rule(
        f"{','.join(terms)}->",
        lower=lambda site: _update_rows(site, indices, grad, site.inputs[grad]),
    )


def _point_terms(
    node: Node, rank: int, points: Value, updates: Value
) -> tuple[str, str, str] | None:
    """The letters of the indexed dimensions, of the others, and of the list of updates."""
    depth = points.sizes[-1] if points.rank > 1 else None
    if depth is None or updates.rank != points.rank - 1 + rank - depth:
        return None
    dims, items = letters(rank), LETTERS[rank : rank + points.rank - 1]
    if BY_EXAMPLE in node.attrs:
        items = dims[0] + items[1:]
    return dims[:depth], dims[depth:], items


def _own_points(site: Site, indexed: str, operand: int, updates: Value) -> tuple[Value, Value]:
    """The points of an operand that fall in this device's block, and their updates."""
    points = site.masked(operand, 0)
    if BY_EXAMPLE in site.node.attrs:
        points, indexed = points_by_example(site, operand, indexed[0]), "_" + indexed[1:]
    if not any(factor in site.axes for factor in indexed):
        return points, updates
    local, hit = local_points(site, points, indexed)
    return _own(site, hit, local, updates)


@rule("""
    TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax
    ScatterNdNonAliasingAdd ResourceScatterNdUpdate ResourceScatterNdAdd ResourceScatterNdSub
    ResourceScatterNdMin ResourceScatterNdMax""")
def scatter_points(node: Node) -> Rule | None:
    table, points, updates = node.inputs
    if (terms := _point_terms(node, table.rank, points, updates)) is None:
        return None
    indexed, rest, items = terms

    def lower(site: Site) -> list[Value]:
        local, new = _own_points(site, indexed, 1, site.inputs[2])
        return site.apply({1: local, 2: new}, Tindices=local.dtype)

    mapping = f"{indexed}{rest},{items}_,{items}{rest}->{indexed}{rest}"
    if BY_EXAMPLE in node.attrs:
        return Rule(mapping, whole=items[1:], lower=lower)
    adds = node.op in ("TensorScatterAdd", "TensorScatterSub") and table.dtype.is_numeric
    if adds and table.is_static and updates.size > 2 * table.size:
        # So many updates are cheaper to add up where they are than to gather.
        return Rule(mapping, lower=lower, awkward=items, decompose=_add_densely)
    return Rule(mapping, whole=items, lower=lower)


def _add_densely(b: Builder, node: Node, table: Value, points: Value, updates: Value) -> Value:
    shape, policy = b.const(table.sizes, points.dtype), node.attrs["bad_indices_policy"]
    change = b.ScatterNd(points, updates, shape, bad_indices_policy=policy)
    return b.op("AddV2" if node.op == "TensorScatterAdd" else "Sub", table, change)


@rule("ScatterNd")
def scatter_into_zeros(node: Node) -> Rule | None:
    if (terms := _point_terms(node, node.output.rank, *node.inputs[:2])) is None:
        return None
    indexed, rest, items = terms

    def lower(site: Site) -> list[Value]:
        local, new = _own_points(site, indexed, 0, site.masked(1, 0, items))
        shape = site.b.cast(site.shape_vector(site.inputs[2]), local.dtype)
        return site.apply({0: local, 1: new, 2: shape}, Tindices=local.dtype)

    return Rule(
        f"{items}_,{items}{rest}->{indexed}{rest}",
        whole="" if node.output.dtype.is_numeric else items,
        lower=lower,
    )


@rule("SparseToDense")
def sparse_to_dense(node: Node) -> Rule | None:
    """Each device makes its own block, unless the order of all indices has to be checked."""
    points, dims = node.inputs[0], letters(node.output.rank)
    if node.attrs["validate_indices"] or points.sizes[1:] != (len(dims),):
        return None

    def lower(site: Site) -> list[Value]:
        local, new = _own_points(site, dims, 0, site.inputs[2])
        shape = site.b.cast(site.shape_vector(site.inputs[1]), local.dtype)
        return site.apply({0: local, 1: shape, 2: new}, Tindices=local.dtype)

    return Rule(f"*->{dims}", lower=lower)
