"""Bags of any length are pooled by the owners of their rows, and lie as the batch does."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests import lookups
from tests.lookups import table
from tests.oracle import X4, XY, T, assert_holds, compare, layout
from tests.varying import watching
from tf_dtensor_rewrite.graph.lookup_ops import UPDATE_SEGMENTS

ROWS, BATCH, LONGEST = 401, 10, 6
TABLE = table(shape=(ROWS, 8))


def batch(lengths=(3, 0, 6, 1, 0, 0, 5, 2, 6, 4), spec="x-"):
    """Ids from 1 on, with zeros after the end of each bag."""
    ids = lookups.skewed("zipf", (BATCH, LONGEST), ROWS - 1) + 1
    return T(ids.shape, spec, "int64", value=ids * (np.arange(LONGEST) < np.c_[list(lengths)]))


def ragged(ids):
    return tf.RaggedTensor.from_tensor(ids, padding=0)


def weighted(look_up, kind):
    def with_weights(w, ids, **options):
        bags = kind(ids)
        return look_up(w, bags, bags.with_values(tf.cast(bags.values % 3 + 1, w.dtype)), **options)

    return with_weights


def beside_dense_features(w, ids):
    pooled = tf.nn.embedding_lookup_sparse(w, tf.sparse.from_dense(ids), None, combiner="sqrtn")
    return tf.concat([pooled, tf.cast(ids, w.dtype)], 1)


safe = tf.nn.safe_embedding_lookup_sparse
OF_KNOWN_LENGTH = {
    "ragged": lambda w, i: safe(w, ragged(i), combiner="sum"),
    "sparse": lambda w, i: safe(w, tf.sparse.from_dense(i), default_id=7),
    "fast": lambda w, i: safe(w, ragged(i), combiner="sqrtn", allow_fast_lookup=True),
    "ragged weights": weighted(safe, ragged),
    "sparse weights": weighted(safe, tf.sparse.from_dense),
    "ragged sum": lambda w, i: tf.reduce_sum(tf.gather(w, ragged(i)), 1),
    "concatenated": beside_dense_features,
}


def step(look_up):
    def train(w, ids):
        with tf.GradientTape() as tape:
            found = look_up(w, ids)
            loss = tf.reduce_sum(tf.sin(found))
        change = tape.gradient(loss, w)
        w.scatter_sub(change) if isinstance(change, tf.IndexedSlices) else w.assign_sub(change)
        return found

    return train


def updates(program):
    """How many updates take a row for each bag. None of those needs the distinct ids."""
    ops = [node.op for node in program.graph.walk()]
    return 0 if "Unique" in ops else ops.count(UPDATE_SEGMENTS)


@pytest.mark.parametrize("name", OF_KNOWN_LENGTH)
def test_only_bags_travel_and_they_lie_as_the_batch_does(name):
    program = compare(step(OF_KNOWN_LENGTH[name]), TABLE, batch())
    assert program.graph.results[0].layout.specs[0] == "x"
    rows = [c for c in program.collectives if c.dtype == tf.float32]
    assert all(None not in c.shape for c in rows)
    assert [c.kind for c in rows].count("reduce_scatter") == 1
    assert all(None not in c.shape for c in program.collectives)
    assert updates(program) == 1


@pytest.mark.parametrize("name", ["sparse", "ragged weights", "ragged sum"])
@pytest.mark.parametrize("rows", ["--", "y-", "-x", "(xy)-"])
def test_the_table_may_lie_in_any_way(name, rows):
    w, config = table(rows, (ROWS, 8)), dr.Config(collectives="raw_ops")
    compare(step(OF_KNOWN_LENGTH[name]), w, batch(), mesh=XY, config=config)


@pytest.mark.parametrize("lengths", [[2] * 7 + [0] * 3, [0] * BATCH])
@pytest.mark.parametrize("has_weights", [False, True])
def test_empty_bags_at_the_end_are_left_out_as_tensorflow_does(lengths, has_weights):
    def look_up(w, ids):
        if has_weights:
            return weighted(tf.nn.embedding_lookup_sparse, ragged)(w, ids, combiner="mean")
        return tf.nn.embedding_lookup_sparse(w, tf.sparse.from_dense(ids), None, combiner="mean")

    mesh, ids = dr.Mesh(X4), batch(lengths)
    got = dr.function(look_up)(TABLE.sharded(mesh), ids.sharded(mesh))
    assert_holds(got, look_up(TABLE.plain(), ids.plain()))
    assert got.layout.specs[0] == "x"


def test_too_few_bags_for_their_user_still_raise():
    mesh, ids = dr.Mesh(X4), batch([2] * 9 + [0])
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(beside_dense_features)(TABLE.plain(), ids.plain())
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[9\].*\[10\]"):
        dr.function(beside_dense_features)(TABLE.sharded(mesh), ids.sharded(mesh))


def test_a_bad_id_raises():
    mesh, ids = dr.Mesh(X4), batch().array()
    ids[2, 1] = ROWS
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{ROWS} is not in \[0, {ROWS}\)"):
        dr.function(OF_KNOWN_LENGTH["sparse"])(
            TABLE.sharded(mesh), dr.shard(ids, layout("x-", mesh))
        )


def unsafe(w, ids, combiner="mean"):
    return tf.nn.embedding_lookup_sparse(w, ids, None, combiner=combiner)


def test_a_table_with_two_lookups_gets_two_updates():
    def look_up(w, ids):
        return safe(w, ragged(ids)) * safe(w, ragged(ids // 2), combiner="sqrtn")

    assert updates(compare(step(look_up), TABLE, batch())) == 2


def test_an_update_that_is_not_linear_adds_up_repeated_ids_first():
    def train(w, ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(safe(w, ragged(ids))))
        change = tape.gradient(loss, w)
        w.scatter_sub(tf.IndexedSlices(tf.square(change.values), change.indices))
        return loss

    assert updates(compare(train, TABLE, batch())) == 0


def test_an_id_with_a_negative_segment_is_neither_read_nor_updated():
    def look_up(w, ids):
        bags = ragged(ids)
        segments = tf.where(bags.values % 2 == 0, bags.value_rowids(), -1)
        return tf.math.unsorted_segment_sum(tf.gather(w, bags.values), segments, BATCH)

    assert updates(compare(step(look_up), TABLE, batch())) == 1


def feature(seed, rows, empty_at_end=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, LONGEST, rows) * (np.arange(rows) < rows - empty_at_end)
    lengths[1] = 0
    return tf.RaggedTensor.from_row_lengths(rng.integers(0, ROWS, sum(lengths)), lengths)


@pytest.mark.parametrize(
    ("look_up", "kind", "sizes"),
    [
        (unsafe, "ragged", [10, 7, 9]),
        (unsafe, "sparse", [10, 10, 10]),
        (safe, "ragged", [10, 7, 9]),
        pytest.param(safe, "sparse", [10, 10, 10], marks=pytest.mark.slow),
        pytest.param(
            lambda w, ids: safe(w, ids.to_sparse()), "ragged", [10, 7, 9], marks=pytest.mark.slow
        ),
        pytest.param(
            lambda w, ids: tf.reduce_sum(tf.gather(w, ids), 1),
            "ragged",
            [10, 7, 9],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_bags_of_a_sharded_argument_lie_as_its_rows_do(look_up, kind, sizes):
    mesh, train = dr.Mesh(X4), step(look_up)
    w, plain = TABLE.sharded(mesh), TABLE.plain()
    f = dr.function(tf.function(lambda ids: train(w, ids), reduce_retracing=True))
    with watching() as made:
        for seed, rows in enumerate(sizes):
            ids = feature(seed, rows, empty_at_end=seed)
            ids = ids.to_sparse() if kind == "sparse" else ids
            got = f(sharded := dr.shard(ids, layout("x-", mesh)))
            assert_holds(got, train(plain, ids))
            assert_holds(w, plain)
            assert got.layout.specs[0] == "x"
    assert made.counts[0] == 0
    program = f.lower(sharded)
    assert (program.graph.results[0].layout.specs[0], updates(program)) == ("x", 1)


@pytest.mark.parametrize("lengths", [[0, 3, 0, 1], [9, 0, 0, 1], [0, 0, 0, 0]])
def test_a_repeat_moves_nothing_of_unknown_size(lengths):
    def repeat(counts):
        return tf.repeat(tf.range(4) * 3, counts, 0)

    program = compare(repeat, T((4,), "x", "int32", value=lengths))
    assert program.collectives and all(None not in c.shape for c in program.collectives)
