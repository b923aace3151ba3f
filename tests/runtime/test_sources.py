"""Which pipelines count as one source. Each is built twice, as two processes would build it."""

import numpy as np
import pytest
import tensorflow as tf

from tf_dtensor_rewrite.runtime.cluster.sources import fingerprint_dataset

Dataset = tf.data.Dataset


def looked_up(offset):
    words = tf.strings.as_string(tf.range(100))
    pairs = tf.lookup.KeyValueTensorInitializer(words, np.arange(100) + offset)
    return (
        Dataset.from_tensor_slices(words)
        .shuffle(4)
        .map(tf.lookup.StaticHashTable(pairs, -1).lookup)
    )


def shifted(offset):
    variable = tf.Variable(offset, dtype=tf.int64)
    return Dataset.range(4).shuffle(4).map(lambda n: n + variable)


def files(pattern):
    return Dataset.list_files(pattern).interleave(tf.data.TextLineDataset, num_parallel_calls=2)


ONE_SOURCE = {
    "shuffled arrays": lambda process: Dataset.from_tensor_slices(np.arange(8)).shuffle(8).batch(2),
    "random augmentation": lambda process: Dataset.range(8).map(lambda _: tf.random.normal([])),
    "a sampled mixture": lambda process: Dataset.sample_from_datasets([Dataset.range(4)] * 2),
    "equal files": lambda process: files("same-*.txt"),
    "equal tables": lambda process: looked_up(0),
}
NOT_PROVEN = {
    "shards": lambda process: Dataset.range(8).shuffle(8).shard(2, process),
    "a filter": lambda process: Dataset.range(8).shuffle(8).filter(lambda n: n % 2 == process),
    "other tables": looked_up,
    "other variables": shifted,
    "other files under one name": lambda process: files("*.txt"),
    "computed names": lambda process: (
        Dataset.from_tensors("own").shuffle(1).map(lambda name: tf.io.read_file(name + ".txt"))
    ),
    "Python": lambda process: (
        Dataset.range(8).shuffle(8).map(lambda n: tf.py_function(lambda n: n, [n], tf.int64))
    ),
    "nothing that could differ by chance": lambda process: Dataset.range(8),
}


@pytest.mark.parametrize("name", ONE_SOURCE | NOT_PROVEN)
def test_only_one_pipeline_over_the_same_data_is_one_source(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(3):
        (tmp_path / f"same-{index}.txt").write_text("a\nb\n")
    fingerprints = []
    for process in range(2):
        (tmp_path / "own.txt").write_text(f"{process}\n")
        fingerprints.append(fingerprint_dataset((ONE_SOURCE | NOT_PROVEN)[name](process)))
    first, second = fingerprints
    assert (first is not None and first == second) == (name in ONE_SOURCE)
