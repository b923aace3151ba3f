"""Chunks and recomputation on the simulated TPU."""

import pytest

import tf_dtensor_rewrite as dr
from tests.grappler_like.in_time import test_chunk_chains as chains
from tests.grappler_like.in_time.test_fit import W, X, deep
from tests.oracle import T, compare, grad

pytestmark = [pytest.mark.tpu, pytest.mark.usefixtures("small_chunks")]


@pytest.mark.parametrize(
    ("attention", "spec"),
    [(chains.by_matmul, "xy--"), (chains.by_einsum, "x-y-"), (chains.with_dropout, "xy--")],
)
def test_attention_runs_in_chunks_in_one_computation(tpu, mesh, attention, spec):
    x = T((2, 4, 128, 4), spec)
    assert chains.loops(compare(chains.then_projected(attention), x, x, x, mesh=mesh)) >= 2
    assert len(tpu.modules) == 1


def test_a_barrier_keeps_xla_from_merging_a_recomputed_op_with_the_first(tpu, mesh):
    whole = dr.function(grad(deep)).lower(X.sharded(mesh), W.sharded(mesh))
    config = dr.Config(memory_limit=whole.peak_bytes_per_device / 2)
    assert compare(grad(deep), X, W, mesh=mesh, config=config, tol=1e-3).recomputed
    assert "optimization_barrier" in "".join(tpu.modules)
