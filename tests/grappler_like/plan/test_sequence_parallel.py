import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, compare, grad, kinds


def blocks(x, gain, gate, up, down):
    """Two gated layers, each normalised after its residual addition."""
    for _ in range(2):
        x += (tf.tanh(x @ gate) * (x @ up)) @ down / 64
        x *= gain * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True))
    return x / 32


def plan(shape, spec, **options):
    weights = T((8,)), T((8, 4), "-y"), T((8, 4), "-y"), T((4, 8), "y-")
    return compare(grad(blocks), T(shape, spec), *weights, mesh=XY, config=dr.Config(**options))


@pytest.mark.parametrize(
    ("shape", "spec"), [((4, 256, 8), "x--"), ((2, 512, 8), "x--"), ((1024, 8), "x-")]
)
def test_the_tokens_are_split_in_less_memory_and_at_the_same_traffic(shape, spec, config):
    whole = plan(shape, spec, collectives=config.collectives)
    split = plan(shape, spec, collectives=config.collectives, sequence_parallel="y")
    assert "reduce_scatter" in kinds(split)
    assert split.bytes_per_device <= 1.01 * whole.bytes_per_device
    assert split.peak_bytes_per_device < 0.8 * whole.peak_bytes_per_device


@pytest.mark.parametrize("shape", [(4, 16, 8), (2, 513, 8)], ids=["few", "uneven"])
def test_tokens_that_are_few_or_do_not_divide_stay_whole(shape):
    assert "reduce_scatter" not in kinds(plan(shape, "x--", sequence_parallel="y"))


def test_micro_batches_are_split_too():
    assert "reduce_scatter" in kinds(
        plan((4, 512, 8), "x--", sequence_parallel="y", microbatches=2)
    )


def test_an_unknown_axis_is_refused():
    with pytest.raises(dr.LayoutError, match="sequence_parallel names 'model', but the mesh"):
        plan((4, 16, 8), "x--", sequence_parallel="model")
