import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare, kinds

WHOLE = 16 * 8 * 4


@pytest.mark.parametrize(
    ("mesh", "source", "target", "expected", "moved"),
    [
        (X4, "--", "x-", [], 0),
        (X4, "x-", "--", ["all_gather"], 3 / 4 * WHOLE),
        (X4, "x-", "-x", ["all_to_all"], 3 / 16 * WHOLE),
        (XY, "(xy)-", "x-", ["all_gather"], WHOLE / 4),
        (XY, "xy", "yx", ["exchange"], WHOLE / 4),
    ],
)
def test_a_reshard_takes_the_cheapest_way(mesh, source, target, expected, moved, config):
    program = compare(tf.identity, T((16, 8), source), mesh=mesh, out=target, config=config, tol=0)
    assert (kinds(program), program.bytes_per_device) == (expected, moved)


@st.composite
def specs(draw, rank):
    dims = [""] * (rank + 1)
    for axis in draw(st.permutations("xyz")):
        dims[draw(st.integers(0, rank))] += axis
    return "".join(f"({dim})" if dim else "-" for dim in dims[:rank])


@settings(max_examples=60)
@given(
    st.sampled_from([(2, 2, 2), (3, 2, 1), (1, 4, 3)]),
    st.tuples(*[st.integers(0, 13)] * 3),
    specs(3),
    specs(2),
    st.sampled_from(["local", "raw_ops"]),
)
def test_any_layout_or_pending_sum_reaches_any_other(sizes, shape, source, target, backend):
    def sums(x):
        return tf.reduce_sum(x, 0)

    mesh, config = dict(zip("xyz", sizes)), dr.Config(collectives=backend)
    compare(sums, T(shape, source), mesh=mesh, out=target, config=config)
