"""Lookups on the simulated TPU, whose shapes are static and whose kernels raise nothing."""

import numpy as np
import pytest

import tf_dtensor_rewrite as dr
from tests import lookups
from tests.lookups import ROWS, descent, ids, routed, table  # noqa: F401
from tests.oracle import assert_holds, compare, kinds

pytestmark = pytest.mark.tpu


@pytest.mark.usefixtures("routed")
@pytest.mark.parametrize(("rows", "look_up"), [("(xy)-", lookups.plain), ("y-", lookups.masked)])
def test_routed_ids_take_as_many_rounds_as_they_need(tpu, mesh, rows, look_up):
    program = compare(descent(look_up), table(rows), ids((15, 5), "(xy)-", "zipf"), mesh=mesh)
    assert "all_to_all" in kinds(program)


@pytest.mark.usefixtures("routed")
def test_repeated_ids_send_their_squares_too(tpu, mesh):
    step, w = lookups.with_squares(lookups.plain), table("(xy)-")
    assert "all_to_all" in kinds(compare(step, w, w, ids((15, 5), "(xy)-", "zipf"), mesh=mesh))


def test_bags_are_pooled_by_their_owners(tpu, mesh):
    w, batch = table("(xy)-", (4001, 6)), ids((15, 5), "(xy)-", rows=4001)
    assert "reduce_scatter" in kinds(compare(descent(lookups.pooled), w, batch, mesh=mesh))


@pytest.mark.usefixtures("routed")
def test_a_bad_id_reads_the_nearest_row_and_updates_none(tpu, mesh):
    batch = ids((16, 3), "(xy)-")
    batch.value[:2, 0] = -5, ROWS + 2
    step, rows = descent(lookups.pooled), table("(xy)-")
    got, want = rows.sharded(mesh), rows.array()
    found = dr.function(step)(got, batch.sharded(mesh))
    bags = want[np.clip(batch.value, 0, ROWS - 1)].sum(1)
    examples, places = np.nonzero((batch.value >= 0) & (batch.value < ROWS))
    np.subtract.at(want, batch.value[examples, places], 0.01 * np.cos(bags[examples]))
    assert_holds(found, bags)
    assert_holds(got, want)
