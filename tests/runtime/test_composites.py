import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import assert_close, twins
from tests.oracle import X4, T, assert_holds, kinds, layout
from tests.varying import watching


class Features(tf.experimental.BatchableExtensionType):
    ids: tf.RaggedTensor
    dense: tf.Tensor
    name: str


def ragged(seed, rows=6, dtype=np.int64):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 6, rows)
    return tf.RaggedTensor.from_row_lengths(rng.integers(1, 9, sum(lengths)).astype(dtype), lengths)


def features(seed, rows=6):
    return Features(ragged(seed, rows), tf.constant(T((rows, 3)).array(seed)), "user")


def assert_same(got, want):
    got = got.whole() if hasattr(got, "whole") else got
    assert type(got) is type(want)
    for mine, theirs in zip(*(tf.nest.flatten(x, expand_composites=True) for x in (got, want))):
        np.testing.assert_allclose(mine, theirs, 1e-5, 1e-5)


@pytest.fixture
def rows():
    return layout("x-", dr.Mesh(X4))


def test_values_are_dealt_out_and_the_rows_bounds_replicated(rows):
    value = tf.ragged.constant([[1, 2, 3, 4, 5], [], [6, 7]])
    sharded = dr.shard(value, rows)
    values, splits = sharded.components
    assert [shard.numpy().tolist() for shard in values.shards] == [[1, 2], [3, 4], [5, 6], [7]]
    assert splits.layout.specs == (None,)
    assert (sharded.layout, sharded.shape.as_list()) == (rows, [3, None])
    assert sharded.to_list() == value.to_list()
    assert dr.relayout(sharded, rows.whole()).layout == rows.whole()


def test_only_rows_can_be_sharded(rows):
    with pytest.raises(dr.LayoutError, match="Only the rows of a RaggedTensor"):
        dr.shard(ragged(0), layout("-x", rows.mesh))
    with pytest.raises(dr.LayoutError, match="has rank 2"):
        dr.shard(ragged(0).to_sparse(), layout("x", rows.mesh))


@pytest.mark.parametrize(
    ("make", "fn"),
    [
        (ragged, lambda x: x * 2 + 1),
        (ragged, lambda x: tf.strings.to_hash_bucket_fast(tf.strings.as_string(x), 5)),
        (ragged, lambda x: tf.ragged.map_flat_values(tf.one_hot, x, 9)),
        (lambda seed: ragged(seed).to_sparse(), lambda x: tf.sparse.map_values(tf.square, x)),
        (features, lambda x: Features(-x.ids, tf.tanh(x.dense), x.name)),
    ],
)
def test_ops_on_values_keep_them_sharded_in_one_program(rows, config, make, fn):
    f = dr.function(tf.function(fn, reduce_retracing=True), config=config)
    with watching() as made:
        for seed in range(6):
            got = f(dr.shard(make(seed), rows))
            assert got.layout.specs[0] == "x"
            assert_same(got, fn(make(seed)))
    assert sum(made.counts) <= 3
    assert made.kinds == []


@pytest.mark.parametrize(
    ("fn", "wanted"),
    [
        (lambda x: tf.reduce_sum(x, 1), ["all_reduce"]),
        (lambda x: tf.reduce_mean(x, 1), None),
        (lambda x: tf.reduce_max(x, 1), ["all_reduce"]),
        (lambda x: x.to_tensor(), None),
        (lambda x: tf.concat([x, x[:, :2]], 1), None),
        (lambda x: tf.sparse.reduce_sum(x.to_sparse(), 1), None),
    ],
)
def test_ops_on_rows_give_the_unsharded_result(rows, fn, wanted):
    plain = tf.function(fn, [tf.RaggedTensorSpec([None, None], tf.float32, 1)])
    f = dr.function(plain)
    with watching() as made:
        for seed, count in enumerate([6, 3, 7, 5]):
            value = ragged(seed, count, np.float32)
            got, want = f(dr.shard(value, rows)), plain(value)
            np.testing.assert_equal(
                *(x.to_list() if hasattr(x, "to_list") else x.numpy() for x in (got, want))
            )
    assert wanted is None or made.kinds == wanted == kinds(f.lower(dr.shard(value, rows)))


@pytest.mark.parametrize("kind", ["static", "mutable", "dense", "layer"])
def test_a_table_is_read_for_each_devices_own_keys(rows, config, kind):
    keys, values = tf.constant([1, 2, 5], tf.int64), tf.constant([10, 20, 50], tf.int64)
    if kind == "static":
        table = tf.lookup.StaticVocabularyTable(
            tf.lookup.KeyValueTensorInitializer(keys, values), 3
        )
    elif kind == "layer":
        table = keras.layers.IntegerLookup(vocabulary=[1, 2, 5])
    else:
        experimental = tf.lookup.experimental
        table = experimental.MutableHashTable(tf.int64, tf.int64, -1)
        if kind == "dense":  # Padding holds its empty key.
            table = experimental.DenseHashTable(tf.int64, tf.int64, -1, 0, -2)
        table.insert(keys, values)
    look_up = table if kind == "layer" else table.lookup
    f = dr.function(lambda x: look_up(x), config=config)
    rows = layout("x", rows.mesh)
    ids = tf.constant(T((7,), dtype="int64").array() + 1)
    assert_holds(f(dr.shard(ids, rows)), look_up(ids))
    assert f(dr.shard(ids, rows)).layout == rows
    assert kinds(f.lower(dr.shard(ids, rows))) == []


def batches(count=5):
    def generate():
        for seed in range(count):
            yield {"f": features(seed), "s": ragged(seed + 9).to_sparse()}

    sparse = tf.SparseTensorSpec([None, None], tf.int64)
    spec = {"f": tf.type_spec_from_value(features(0)), "s": sparse}
    return tf.data.Dataset.from_generator(generate, output_signature=spec)


def test_a_dataset_gives_sharded_composites(rows):
    for got, want in zip(dr.distribute_dataset(batches(), rows), batches(), strict=True):
        for name in want:
            assert got[name].layout.specs[0] == "x"
            assert_same(got[name], want[name])


def test_a_loop_over_such_a_dataset_has_few_programs(rows):
    def total(dataset):
        result = tf.zeros([6], tf.int64)
        for batch in dataset:
            result += tf.reduce_sum(batch["f"].ids, 1) * tf.reduce_sum(batch["s"].values)
        return result

    f, dataset = dr.function(total), dr.distribute_dataset(batches(12), rows)
    with watching() as made:
        assert_holds(f(dataset), total(batches(12)))
    assert sum(made.counts) <= 7
    assert "all_reduce" in kinds(f.lower(dataset))
    np.testing.assert_array_equal(tf.function(total)(dataset), total(batches(12)))


class Bags(keras.Model):
    def __init__(self):
        super().__init__()
        self.up, self.down = keras.layers.Dense(6, name="up"), keras.layers.Dense(1, name="down")

    def call(self, x):
        hidden = x.with_flat_values(self.up(tf.one_hot(x.flat_values, 9)))
        return self.down(tf.reduce_sum(hidden, 1))


@pytest.mark.parametrize("is_distributed", [False, True])
def test_fit_shards_ragged_batches(is_distributed):
    def build():
        model = Bags()
        model(ragged(0))
        model.compile("sgd", "mse", jit_compile=False)
        return model

    plain, model = twins(build)
    pairs = (ragged(1, 40), T((40, 1)).array())
    dataset = tf.data.Dataset.from_tensor_slices(pairs).batch(6)
    rows = dr.Layout(["data", None], model.up.kernel.value.layout.mesh)
    with watching() as made:
        model.fit(dr.distribute_dataset(dataset, rows) if is_distributed else dataset, verbose=0)
    plain.fit(dataset, verbose=0)
    assert_close(model.get_weights(), plain.get_weights())
    assert made.counts[0] == 0 and made.counts[1] <= 2
    (values,) = [node.inputs[0] for node in made.general[-1].walk() if node.op == "OneHot"]
    assert values.layout.specs == ("data",)
