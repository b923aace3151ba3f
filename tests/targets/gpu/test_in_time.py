"""Chunks and recomputation on the GPU target: on the lowered graph, and run on CPUs."""

import pytest
import tensorflow as tf

from tests.grappler_like.in_time import test_chunk_chains as chains
from tests.grappler_like.in_time import test_masks as masks
from tests.grappler_like.in_time.test_fit import W, X, deep, limited
from tests.oracle import XY, T, compare, grad
from tests.targets.gpu.test_compile_segments import RAW_OPS, compiled, finished, gpus, is_compiled
from tests.targets.gpu.test_gpu_graphs import all_nodes, has_kernel, lower
from tf_dtensor_rewrite.graph.ops import PRODUCTS, RECOMPUTED

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_gpu_support(), reason="this TensorFlow registers no GPU kernels"
)


def test_the_loops_of_attention_are_compiled_with_the_rest():
    x = T((2, 8, 8192, 4), "x---")
    (call,) = finished(compiled(chains.then_projected(chains.by_matmul)), x, x, x, mesh=gpus(2))
    assert is_compiled(call)
    assert {"While", "Case"} <= {node.op for node in call.regions[0].walk()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_without_xla_the_large_ops_of_a_chunk_stay_on_the_gpu(dtype):
    x = T((2, 8, 16384, 4), "xy--", dtype)
    nodes = list(all_nodes(lower(grad(chains.by_matmul), x, x, x)))
    assert all(has_kernel(node) for node in nodes if "GPU" in node.device)
    large = [n for n in nodes if n.op in (*PRODUCTS, "Softmax", "TensorScatterUpdate", "Pad")]
    assert large and all("GPU" in node.device for node in large)


@pytest.mark.usefixtures("cpus_as_gpus", "small_chunks")
@pytest.mark.parametrize("spec", ["xy--", "x-y-"])
def test_compiled_chunks_give_the_unsharded_answer(spec):
    x, step = T((2, 2, 64, 4), spec), compiled(chains.then_projected(chains.by_matmul))
    assert chains.loops(compare(step, x, x, x, mesh=XY, config=RAW_OPS))


@pytest.mark.usefixtures("cpus_as_gpus", "small_chunks")
@pytest.mark.parametrize("wrap", [tf.function, compiled], ids=["grappler", "xla"])
def test_no_optimiser_drops_the_check_for_a_masked_nan(wrap):
    fine, bad = masks.operand(), masks.operand(items={(0, masks.LENGTH - 1, 0): float("nan")})
    compare(wrap(masks.attention(masks.CAUSAL)), fine, fine, bad, mesh=masks.MESH, config=RAW_OPS)


@pytest.mark.usefixtures("cpus_as_gpus")
def test_a_recomputed_op_is_never_compiled_together_with_the_first():
    graphs = []
    options = {"collectives": "raw_ops", "after_pass": lambda name, graph: graphs.append(graph)}
    limited(0.6, compiled(grad(deep)), X, W, mesh={"x": 2}, **options)
    calls = [node.regions[0].nodes for node in graphs[-1].nodes if is_compiled(node)]
    kinds = {frozenset(RECOMPUTED in n.attrs for n in nodes if n.op != "Const") for nodes in calls}
    assert kinds == {frozenset([True]), frozenset([False])}
