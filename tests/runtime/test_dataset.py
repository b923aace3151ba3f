import collections

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, assert_holds, layout

Pair = collections.namedtuple("Pair", "left right")


def test_every_example_comes_once_an_epoch_the_short_batch_too():
    dataset = tf.data.Dataset.range(18).shuffle(18).batch(8)
    batches = dr.distribute_dataset(dataset, layout("x", dr.Mesh(X4)))
    assert len(batches) == 3
    for _ in range(2):
        shards = [shard.numpy() for batch in batches for shard in batch.shards]
        assert list(map(len, shards)) == [2] * 8 + [1, 1, 0, 0]
        assert sorted(np.concatenate(shards)) == list(range(18))


def test_padding_of_the_short_batch_stays_out_of_a_mean():
    dataset = tf.data.Dataset.range(11, output_type=tf.float32).batch(6)
    mean = dr.function(tf.reduce_mean)
    batches = dr.distribute_dataset(dataset, layout("x", dr.Mesh(X4)))
    assert [float(mean(batch)) for batch in batches] == [2.5, 8]


def test_each_tensor_of_a_nest_gets_its_layout():
    mesh, rows = dr.Mesh(XY), np.arange(15).reshape(5, 3)
    examples = {"b": Pair(rows, -rows), "a": (rows * 0.5, list("abcde"))}
    dataset = tf.data.Dataset.from_tensor_slices(examples).batch(3)
    layouts = {"b": layout("xy", mesh), "a": [layout("-y", mesh), layout("(xy)", mesh)]}
    for got, want in zip(dr.distribute_dataset(dataset, layouts), dataset, strict=True):
        assert got["b"].right.layout == layouts["b"]
        assert [value.layout for value in got["a"]] == layouts["a"]
        tf.nest.map_structure(lambda x, y: assert_holds(x, y, 0), got, want)


def test_a_checkpoint_keeps_an_iterators_position(tmp_path):
    batches = dr.distribute_dataset(tf.data.Dataset.range(9).batch(4), layout("x", dr.Mesh(X4)))
    first, second = iter(batches), iter(batches)
    next(first)
    tf.train.Checkpoint(it=second).read(tf.train.Checkpoint(it=first).write(tmp_path / "c"))
    assert [batch.numpy().tolist() for batch in second] == [[4, 5, 6, 7], [8]]


def test_refuses_what_does_not_fit_before_reading_anything():
    rows, numbers = layout("x", dr.Mesh(X4)), tf.data.Dataset.range(8)
    named = numbers.batch(4).map(lambda x: {"x": x, "y": x})
    ragged = numbers.map(tf.range).ragged_batch(4)
    for dataset, layouts, message in [
        (numbers, rows, "batch has rank 0"),
        (named, {"x": rows}, r"entries \['x', 'y'\]"),
        (named, {"x": rows, "y": None}, "Expected a Layout"),
        (ragged, rows, "batch has rank 2"),
        (ragged, layout("-x", rows.mesh), "Only the rows"),
        (numbers.window(2), rows, "only dense"),
        ([1, 2], rows, "Expected a tf.data.Dataset"),
        (named, layout("x", dr.Mesh.abstract(X4)), "abstract"),
    ]:
        with pytest.raises(ValueError, match=message):
            dr.distribute_dataset(dataset, layouts)


def test_a_single_process_is_the_only_input_pipeline():
    def make(context):
        assert (context.input_pipeline_id, context.num_input_pipelines) == (0, 1)
        return tf.data.Dataset.range(7).batch(context.get_per_replica_batch_size(4))

    rows = layout("x", dr.Mesh(X4))
    batches = dr.distribute_datasets_from_function(make, rows)
    assert [batch.numpy().tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6]]
    assert_holds(dr.from_local(np.arange(5), rows), np.arange(5), 0)
    with pytest.raises(ValueError, match="Expected a function"):
        dr.distribute_datasets_from_function(tf.data.Dataset.range(3).batch(2), rows)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_checkpoint_keeps_the_position_of_a_pipeline_from_a_function(tmp_path, is_async):
    numbers = tf.data.Dataset.range(9).batch(4)
    batches = dr.distribute_datasets_from_function(lambda _: numbers, layout("x", dr.Mesh(X4)))
    first, second = iter(batches), iter(batches)
    checkpoint = tf.train.Checkpoint(it=first)
    for _ in range(2):
        path = checkpoint.save(tmp_path / "c", tf.train.CheckpointOptions(enable_async=is_async))
        next(first)
    checkpoint.sync()
    tf.train.Checkpoint(it=second).restore(path).assert_consumed()
    assert [batch.numpy().tolist() for batch in second] == [[4, 5, 6, 7], [8]]


def test_transformations_keep_a_dataset_distributed_or_are_refused():
    rows = layout("x", dr.Mesh(X4))
    batches = dr.distribute_dataset(tf.data.Dataset.range(12).batch(4), rows)
    (only,) = batches.map(lambda x: ({"a": x[:, None]}, None)).skip(1).take(1).prefetch(1)
    assert only[1] is None and only[0]["a"].layout == layout("x-", rows.mesh)
    assert_holds(only[0]["a"], [[4], [5], [6], [7]], 0)
    with pytest.raises(dr.UnsupportedError, match="has no repeat"):
        batches.repeat()


def test_an_iterator_has_the_methods_of_tf_datas():
    batches = iter(
        dr.distribute_dataset(tf.data.Dataset.range(6).batch(4), layout("x", dr.Mesh(X4)))
    )
    assert_holds(batches.get_next(), [0, 1, 2, 3], 0)
    assert_holds(batches.get_next_as_optional().get_value(), [4, 5], 0)
    assert not batches.get_next_as_optional().has_value()
    with pytest.raises(tf.errors.OutOfRangeError):
        batches.get_next()
