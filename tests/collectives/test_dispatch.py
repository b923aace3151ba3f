"""Ids go to their owners and rows come back, exactly, in about as many bytes on any mesh."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests import lookups
from tests.lookups import ROWS, descent, ids, routed, table  # noqa: F401
from tests.oracle import X4, XY, T, compare, grad, kinds, layout
from tf_dtensor_rewrite.collectives.dispatch import Owners


def is_routed(program):
    return "all_to_all" in kinds(program) and any("uniformly" in each for each in program.caveats)


@pytest.mark.usefixtures("routed")
@pytest.mark.parametrize("skew", ["uniform", "zipf", "one row", "one owner"])
def test_a_step_is_exact_under_any_skew(config, skew):
    step = descent(lookups.plain)
    assert is_routed(compare(step, table(), ids((42,), "x", skew), config=config))


@pytest.mark.usefixtures("routed")
@pytest.mark.parametrize(
    ("rows", "batch", "look_up"),
    [
        ("(xy)-", "(xy)-", lookups.pooled),
        ("(yx)-", "(xy)-", lookups.masked),
        ("(xy)-", "y-", lookups.plain),
        ("(xy)-", "x-", lookups.averaged),
        ("y-", "(xy)-", lookups.twice),
        ("xy", "x-", lookups.masked),
        ("x-", "yx", lookups.masked),
        ("x-", "xy", lookups.pooled),
    ],
)
def test_a_table_and_its_ids_may_share_any_of_their_axes(rows, batch, look_up):
    assert is_routed(compare(descent(look_up), table(rows), ids((13, 5), batch), mesh=XY))


@pytest.mark.usefixtures("routed")
@pytest.mark.parametrize(
    ("rows", "batch", "skew", "look_up"),
    [
        pytest.param("(xy)-", "(xy)-", "uniform", lookups.plain, marks=pytest.mark.slow),
        pytest.param("(xy)-", "(xy)-", "one row", lookups.masked, marks=pytest.mark.slow),
        ("(xy)-", "y-", "zipf", lookups.pooled),
        pytest.param("y-", "(xy)-", "one owner", lookups.twice, marks=pytest.mark.slow),
    ],
)
def test_rows_travel_once_for_their_sums_and_their_squares(rows, batch, skew, look_up):
    def exchanges(step, *tables):
        program = compare(step, *tables, ids((13, 5), batch, skew), mesh=XY)
        floats = [c for c in program.collectives if c.dtype == tf.float32 and c.runs]
        return [c.kind for c in floats].count("all_to_all")

    paired = exchanges(lookups.with_squares(look_up), table(rows), table(rows))
    assert 0 < paired <= exchanges(descent(look_up), table(rows))


@pytest.mark.parametrize(("rows", "examples"), [(ROWS, 600), (5000, 600), (5000, 12)])
def test_squares_are_right_also_where_nothing_is_routed(rows, examples):
    w, step = table(shape=(rows, 6)), lookups.with_squares(lookups.masked)
    compare(step, w, w, ids((examples, 5), "x-", rows=rows), tol=1e-3)


@pytest.mark.usefixtures("routed")
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "complex64"])
def test_rows_of_any_dtype_and_rank_arrive_bit_for_bit(config, dtype):
    rows = T((ROWS, 2, 3), "x--", dtype)
    program = compare(lookups.plain, rows, ids((22,), "x", dtype="int64"), config=config, tol=0)
    assert is_routed(program)


@pytest.mark.usefixtures("routed")
def test_signed_zeros_subnormals_and_nans_arrive_too():
    rows = T((60,), "x", value=[-0.0, 0.0, np.nan, -np.inf, 1e-40] * 12)
    assert is_routed(compare(lookups.plain, rows, ids((40,), "x", rows=60), tol=0))


@pytest.mark.usefixtures("routed")
def test_a_dense_gradient_is_summed_by_the_owners(config):
    program = compare(
        grad(lookups.plain), T((ROWS, 6), "x-"), ids((42,), "x"), out="x-", config=config
    )
    assert set(kinds(program)) == {"all_to_all", "all_reduce"}


@pytest.mark.usefixtures("routed")
def test_a_negative_segment_is_still_dropped():
    segments = T((42,), "x", "int32", value=lookups.skewed("uniform", 42) - 20)

    def total(rows, segments):
        return tf.math.unsorted_segment_sum(rows, segments, ROWS)

    assert is_routed(compare(total, T((42, 6), "x-"), segments, out="x-"))


@pytest.mark.usefixtures("routed")
def test_a_lookup_may_be_in_a_loop(config):
    def steps(w, batches):
        step = descent(lookups.plain)
        tf.while_loop(lambda i: i < 3, lambda i: [(step(w, batches[i]), i + 1)[1]], [0])
        return ()

    assert is_routed(compare(steps, table(), ids((3, 22), "-x"), config=config))


@pytest.mark.usefixtures("routed")
@pytest.mark.parametrize("bad", [-2, ROWS, 2**32 + 1])
@pytest.mark.parametrize("variable", [False, True])
def test_a_bad_id_raises_and_changes_nothing(bad, variable):
    rows, mesh = T((ROWS, 6), "x-", variable=variable), dr.Mesh(X4)
    w, batch = rows.sharded(mesh), dr.shard(np.r_[np.arange(21), bad], layout("x", mesh))
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{bad} is not in \[0, {ROWS}\)"):
        dr.function(descent(lookups.plain) if variable else lookups.plain)(w, batch)
    np.testing.assert_array_equal(w.numpy(), rows.array())


def planned(devices, bag, rows=2_000_000, examples=512):
    mesh = dr.Mesh.abstract({"x": devices})
    w = dr.Variable(lambda: tf.zeros([rows, 32]), layout("x-", mesh))
    batch = dr.TensorSpec([examples * devices, bag], tf.int64, layout("x-", mesh))
    return dr.function(descent(lookups.pooled)).lower(w, batch)


@pytest.mark.parametrize(
    ("devices", "bag", "mebibytes"), [(8, 1, 0.2), (128, 1, 0.6), (128, 20, 4.1)]
)
def test_traffic_hardly_grows_with_the_devices(devices, bag, mebibytes):
    program = planned(devices, bag)
    assert program.bytes_per_device < mebibytes * 2**20
    assert "uniformly random" in str(program)


def test_the_gradient_takes_the_slots_of_its_lookup():
    program = planned(8, 1)
    assert [c.dtype for c in program.collectives if c.kind == "all_to_all"].count(tf.int32) == 1
    assert sum(node.op == "TopKV2" for node in program.graph.walk()) == 1


@pytest.mark.parametrize(("devices", "bag"), [(8, 1), (128, 1), (8, 20)])
def test_adding_up_squares_too_moves_hardly_more(devices, bag):
    by_row = layout("x-", dr.Mesh.abstract({"x": devices}))
    w, squares = (dr.Variable(lambda: tf.zeros([2_000_000, 32]), by_row) for _ in range(2))
    batch = dr.TensorSpec([512 * devices, bag], tf.int32, by_row)
    both = dr.function(lookups.with_squares(lookups.pooled)).lower(w, squares, batch)
    alone = dr.function(descent(lookups.pooled)).lower(w, batch)
    assert both.bytes_per_device < 1.1 * alone.bytes_per_device


def test_uniformly_random_ids_nearly_always_fit_one_round():
    owners = Owners(dr.Mesh.abstract({"x": 16}), 100_000, ("x",), ("x",))
    rng, capacity = np.random.default_rng(0), owners.capacity(512)

    def fullest():
        batches = rng.integers(0, owners.rows, (16, 512))
        return max(np.bincount(np.unique(each) // owners.block).max() for each in batches)

    loads = np.array([fullest() for _ in range(300)])
    assert np.mean(loads > capacity) <= 0.02
    assert capacity < 1.2 * np.median(loads) + 4
