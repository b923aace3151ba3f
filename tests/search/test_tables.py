"""The search places each table by its size: whole, or sharded by row or by column."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.lookups import pooled
from tests.oracle import layout

pytest.importorskip("scipy")


def searched(devices, bag, rows, **options):
    mesh = dr.Mesh.abstract({"x": devices})
    tables = [dr.Variable(lambda n=n: tf.zeros([n, 32]), layout("--", mesh)) for n in rows]

    def step(batches):
        with tf.GradientTape() as tape:
            bags = tf.concat(list(map(pooled, tables, batches)), 1)
            loss = tf.reduce_sum(tf.nn.softmax(bags) ** 2)
        for table, change in zip(tables, tape.gradient(loss, tables)):
            table.scatter_sub(change)

    batches = [dr.TensorSpec([512 * devices, bag], tf.int64, layout("x-", mesh))] * len(rows)
    return dr.auto_plan(step, batches, mesh=mesh, variables=tables, **options)


def specs(plan):
    return [chosen.specs for _, chosen in plan.variables]


def test_a_small_table_stays_whole_and_a_large_one_is_routed_by_row():
    plan = searched(64, 1, [50, 10**6, 10**7])
    assert specs(plan) == [(None, None), ("x", None), ("x", None)]
    assert plan.program.bytes_per_device < 2**20


def test_long_bags_on_few_devices_are_pooled_by_column():
    plan = searched(4, 20, [10**6] * 6, memory_limit=2.5e8)
    assert specs(plan) == [(None, "x")] * 6
    assert {each.kind for each in plan.program.collectives} == {"all_gather", "all_to_all"}
