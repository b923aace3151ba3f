"""Sparse lookups between processes. This file is also what each process runs."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cluster.launch import launch
from tests.lookups import descent


def check(mesh):
    by_row, rng = dr.Layout(["x", None], mesh), np.random.default_rng(0)
    initial = rng.random((50, 4), np.float32)
    table, plain = dr.Variable(initial, by_row), tf.Variable(initial)
    train = descent(lambda w, ids: tf.nn.embedding_lookup_sparse(w, ids, None, combiner="mean"))
    step = dr.function(tf.function(lambda ids: train(table, ids), reduce_retracing=True))
    for lengths in ([2, 0, 3, 1, 1, 4], [1, 5, 2, 0, 0, 0], [0] * 6):
        ids = tf.RaggedTensor.from_row_lengths(rng.integers(0, 50, sum(lengths)), lengths)
        got, want = step(dr.shard(ids, by_row)), train(plain, ids).numpy()
        assert (got.layout, got.shape) == (by_row, want.shape)
        for index, shard in zip(mesh.local, got.shards):
            np.testing.assert_allclose(shard, want[by_row.blocks(want.shape)[index]], 1e-5)


@pytest.mark.slow
def test_bags_stay_sharded_when_empty_ones_are_left_out(tmp_path):
    for code, log in launch(
        ["-m", "tests.cluster.test_sparse_lookups"], {"worker": 3}, tmp_path, seconds=240
    ):
        assert code == 0, log


if __name__ == "__main__":
    dr.initialize()
    everyone = dr.Mesh({"x": 3})
    check(everyone)
    check(dr.Mesh({"x": 2}, everyone.devices[1:]))
