"""Lookups as they are built for GPUs: checked against the kernel registry, and run on CPUs."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests import lookups
from tests.lookups import ROWS, descent, ids, routed, table  # noqa: F401
from tests.oracle import X4, assert_holds, compare
from tf_dtensor_rewrite.targets import traits
from tf_dtensor_rewrite.targets.gpu import place_on_host

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_gpu_support(), reason="this TensorFlow registers no GPU kernels"
)

RAW_OPS = dr.Config(collectives="raw_ops")


@pytest.fixture
def gpu_traits(monkeypatch, cpus_as_gpus):
    monkeypatch.setitem(traits._TRAITS, "CPU", traits._TRAITS["GPU"])


@pytest.fixture(params=["pooled by the owners", "routed"])
def way(request):
    if request.param == "routed":
        request.getfixturevalue("routed")


@pytest.mark.usefixtures("gpu_traits", "way")
@pytest.mark.parametrize(("train", "tables"), [(descent, 1), (lookups.with_squares, 2)])
def test_no_op_of_a_step_is_left_to_the_host(monkeypatch, train, tables):
    graphs, mesh = {}, dr.Mesh(X4)
    monkeypatch.setattr(place_on_host, "is_gpu", bool)
    config = dr.Config(collectives="raw_ops", after_pass=graphs.__setitem__)
    w, batch = table(shape=(4001, 6)), ids((14, 5), "x-", rows=4001)
    step = dr.function(train(lookups.masked), config=config)
    assert step.lower(*(x.sharded(mesh) for x in [*[w] * tables, batch])).graph_def
    nodes = [node for node in graphs["open_lookups"].walk() if not node.regions]
    nodes = [node for node in nodes if node.op != "SplitV"]  # A bucket's, of any int64 values.
    assert {n.op for n in nodes if not place_on_host.has_gpu_kernel(n.op, n.attrs)} == set()
    assert "VarHandleOp" not in {node.op for node in nodes}


@pytest.mark.usefixtures("gpu_traits", "way")
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_matches(jit_compile):
    def step(w, batch):
        return tf.function(descent(lookups.twice), jit_compile=jit_compile)(w, batch)

    compare(step, table(shape=(401, 6)), ids((14, 5), "x-", "zipf", 401), config=RAW_OPS)


@pytest.mark.usefixtures("gpu_traits")
@pytest.mark.slow
def test_bags_of_any_length_match():
    def look_up(w, batch):
        return tf.nn.embedding_lookup_sparse(w, tf.RaggedTensor.from_tensor(batch, padding=0), None)

    compare(
        descent(look_up), table(shape=(401, 6)), ids((14, 5), "x-", "zipf", 401), config=RAW_OPS
    )


@pytest.mark.usefixtures("gpu_traits", "way")
def test_a_bad_id_reads_zeros_and_updates_nothing():
    mesh, batch = dr.Mesh(X4), ids((16, 3), "x-", rows=401, dtype="int64")
    batch.value[:3, 0] = -5, 402, 2**32
    got, want = table(shape=(401, 6)).sharded(mesh), table(shape=(401, 6)).array()
    found = dr.function(descent(lookups.pooled), config=RAW_OPS)(got, batch.sharded(mesh))
    is_good = (batch.value >= 0) & (batch.value < 401)
    bags = (want[batch.value * is_good] * is_good[..., None]).sum(1)
    examples, places = np.nonzero(is_good)
    np.subtract.at(want, batch.value[examples, places], 0.01 * np.cos(bags[examples]))
    assert_holds(found, bags)
    assert_holds(got, want)
