"""Bags are pooled before they travel, and their gradients stay one row for each bag."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests import lookups
from tests.lookups import ROWS, descent, ids, table
from tests.oracle import X4, XY, T, compare, kinds, layout
from tests.varying import compare_sizes, padded_as_for_a_tpu
from tf_dtensor_rewrite.runtime.context import is_partitioning

BAGS = [lookups.pooled, lookups.averaged, lookups.masked, lookups.twice]


@pytest.mark.parametrize("look_up", BAGS)
def test_no_row_is_made_or_moved_for_each_id(config, look_up):
    program = compare(
        descent(look_up), table(shape=(4001, 6)), ids((8, 40), "x-", rows=4001), config=config
    )
    made = [v for node in program.graph.walk() if node.op != "ReadVariableOp" for v in node.outputs]
    assert max(value.size for value in made) < 2 * 8 * 40
    assert not program.caveats


@pytest.mark.parametrize(
    ("rows", "batch"), [("--", "--"), ("--", "xy"), ("-x", "x-"), ("xy", "y-"), ("x-", "yx")]
)
def test_bags_may_lie_in_any_way(rows, batch):
    def both(w, i):
        return lookups.masked(w, i) + lookups.pooled(w, i)

    compare(descent(both), table(rows, (401, 5)), ids((7, 3), batch, rows=401), mesh=XY)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("look_up", [lookups.pooled, lookups.masked])
def test_a_large_update_is_compiled(look_up, fuse):
    w, batch = table(shape=(40_001, 4)), ids((64, 20), "x-", "zipf", 40_001, "int64")
    program = compare(descent(look_up), w, batch, config=dr.Config(fuse=fuse), mesh={"x": 2})
    functions = program.graph_def.library.function
    assert any(n.op == "ResourceScatterSub" for f in functions for n in f.node_def) == fuse


@pytest.mark.parametrize(("rows", "kind"), [("--", "all_reduce"), ("x-", "reduce_scatter")])
def test_a_batch_with_more_rows_than_the_table_is_summed_before_it_moves(config, rows, kind):
    def update(w, i, change):
        w.scatter_add(tf.IndexedSlices(change, i))
        return ()

    program = compare(update, table(rows), ids((802,), "x"), T((802, 6), "x-"), config=config)
    assert kinds(program) == [kind]
    assert program.bytes_per_device <= 1.5 * 64 * 6 * 4


def test_rows_that_are_used_unpooled_too_are_looked_up_once():
    def both(w, i):
        rows = tf.gather(w, i)
        return tf.reduce_sum(rows, 1), rows

    program = compare(both, table(), ids((8, 3), "x-"))
    assert "PoolRows" not in {node.op for node in program.graph.walk()}


def test_a_lookup_sees_the_table_as_it_was_when_it_gathered():
    def late_sum(w, i):
        rows = tf.gather(w, i)
        w.scatter_add(tf.IndexedSlices(tf.ones([8, 6]), i[:, 0]))
        return tf.reduce_sum(rows, 1), lookups.pooled(w, i)

    compare(late_sum, table(), ids((8, 3), "x-"))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (2, 3, 4)])
def test_bags_may_have_any_shape(shape):
    compare(descent(lambda w, i: tf.reduce_sum(tf.gather(w, i), -2)), table(), ids(shape, ""))


@pytest.mark.parametrize("bad", [-1, ROWS, 2**32])
def test_a_bad_id_in_a_bag_raises_and_changes_nothing(bad):
    mesh, batch = dr.Mesh(X4), lookups.skewed("uniform", (8, 3))
    batch[5, 1], w = bad, table().sharded(mesh)
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{bad} is not in \[0, {ROWS}\)"):
        dr.function(descent(lookups.pooled))(w, dr.shard(batch, layout("x-", mesh)))
    np.testing.assert_array_equal(w.numpy(), table().array())


@pytest.mark.parametrize("bag", [1, 20])
def test_many_tables_share_their_collectives(bag):
    mesh = dr.Mesh.abstract({"x": 4})

    def collectives(count):
        tables = [
            dr.Variable(lambda: tf.zeros([10**5, 32]), layout("x-", mesh)) for _ in range(count)
        ]

        def step(batch):
            with tf.GradientTape() as tape:
                found = [lookups.pooled(w, batch[:, k]) for k, w in enumerate(tables)]
                loss = tf.reduce_sum(tf.sin(tf.concat(found, 1)))
            for w, change in zip(tables, tape.gradient(loss, tables)):
                w.scatter_sub(change)

        examples = 512 if bag == 1 else 64
        spec = dr.TensorSpec([examples, count, bag], tf.int64, layout("x--", mesh))
        return kinds(dr.function(step, config=dr.Config(collectives="raw_ops")).lower(spec))

    assert len(collectives(6)) == len(collectives(1))


@pytest.mark.parametrize("padded", [False, True], ids=["any size", "as on a TPU"])
@pytest.mark.parametrize(("rows", "batch"), [("x-", "x-"), ("xy", "y-"), ("x-", "yx")])
@pytest.mark.parametrize("look_up", [lookups.pooled, lookups.masked])
def test_bags_are_pooled_whatever_their_number_and_length(config, look_up, rows, batch, padded):
    w, sizes = table(rows, (401, 5)), [(8, 4), (5, 3), (9, 7), (1, 1), (13, 2), (3, 5)]
    plain, sharded = w.plain(), w.sharded(dr.Mesh(XY))

    def step(i):
        return look_up(sharded if is_partitioning() else plain, i)

    with padded_as_for_a_tpu() if padded else contextlib.nullcontext():
        made = compare_sizes(step, lambda size: [ids(size, batch, rows=401)], sizes, XY, config)
    assert made.general or padded
    assert all("PoolRows" in {node.op for node in each.walk()} for each in made.general)


def test_a_compiled_update_skips_an_id_outside_the_table_as_xla_does():
    def update(w, i, change):
        compiled = tf.function(lambda: w.scatter_add(tf.IndexedSlices(change, i)), jit_compile=True)
        return compiled() + 0

    outside = T((8,), "x", "int32", value=np.array([0, 5, ROWS, 7, ROWS + 9, 5, 1, 60]))
    compare(update, table(), outside, T((8, 6), "x-"))


@pytest.mark.parametrize("skew", ["one row", "one owner", "zipf"])
@pytest.mark.parametrize(
    "sizes",
    [[(8, 4), (5, 3), (0, 2), (3, 0), (9, 1)], [(4, 2, 3), (5, 3, 2), (7, 1, 5), (2, 0, 1)]],
    ids=["bags", "lists of bags"],
)
@pytest.mark.parametrize("row", [(16,), (3, 2), ()], ids=str)
def test_bags_of_any_size_may_have_no_ids_on_a_device(row, sizes, skew):
    w = table("x" + "-" * len(row), (ROWS, *row))
    plain, sharded = w.plain(), w.sharded(dr.Mesh(X4))

    def step(i):
        rows = tf.gather(sharded if is_partitioning() else plain, i)
        return tf.reduce_sum(rows, i.shape.rank - 1)

    def arguments(size):
        return [ids(size, "x" + "-" * (len(size) - 1), skew)]

    made = compare_sizes(step, arguments, sizes, X4, dr.Config())
    assert made.general
    assert all("PoolRows" in {node.op for node in each.walk()} for each in made.general)
