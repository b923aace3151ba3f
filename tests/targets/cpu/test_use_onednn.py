import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare, grad, nodes_after
from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.grappler_like.cluster_ops_by_policy import by_mesh

pytestmark = pytest.mark.skipif(
    not tf_private.has_onednn_kernel("MatMul"), reason="this TensorFlow was built without oneDNN"
)


@pytest.fixture(autouse=True)
def onednn_is_not_refused(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)


def kernels(fn, *inputs):
    ops = {node.op for node in nodes_after("use_onednn", fn, *inputs, tol=1e-3)}
    return {op for op in ops if "MatMul" in op or "Conv" in op}


@pytest.mark.parametrize(
    ("left", "right", "kernel"),
    [
        ((8, 6), (6, 5), "_MklMatMul"),
        ((128, 128), (128, 512), "_MklMatMul"),
        ((8, 4, 6), (8, 6, 5), "BatchMatMulV3"),
        ((8, 32, 32), (8, 32, 32), "BatchMatMulV3"),
        ((8, 128, 64), (8, 64, 96), "_MklBatchMatMulV2"),
    ],
)
def test_a_product_gets_the_kernel_for_its_sizes(left, right, kernel):
    inputs = T(left, "x".ljust(len(left), "-")), T(right)
    assert kernels(tf.matmul, *inputs) == {kernel}
    compare(grad(lambda x, w: x @ w / 64), *inputs, tol=1e-3)


@pytest.mark.parametrize("transpose_a", [False, True])
def test_a_large_product_with_a_transposed_right_operand_is_a_batch_of_one(transpose_a):
    def product(x, w):
        return tf.matmul(x, w, transpose_a, transpose_b=True)

    left = T((256, 520), "-x") if transpose_a else T((520, 256), "x-")
    assert kernels(product, left, T((300, 256))) == {"_MklBatchMatMulV2"}
    assert kernels(product, left, T((30, 256))) == {"_MklMatMul"}


def test_a_product_of_constants_that_are_too_large_to_fold_runs():
    compare(lambda x: x + tf.constant(T((64, 40)).array()) @ tf.ones((40, 30)), T((64, 30), "x-"))
    compare(lambda x: x + tf.constant(T((64, 4)).array()) @ tf.ones((4, 30)), T((64, 30), "x-"))


def test_a_graph_that_may_be_stored_has_no_private_op():
    graph = compare(tf.matmul, T((8, 6), "x-"), T((6, 5))).graph_def
    assert "MatMul" in {node.op for node in graph.node}


def test_a_users_policy_finds_the_ops_that_were_written_and_xla_compiles_them():
    seen = set()

    def everything(graph):
        seen.update(node.op for node in graph.nodes)
        return by_mesh(graph)

    config = dr.Config(cluster_policy=everything, compile_clusters=True)
    inputs = T((8, 6), "x-"), T((6, 6))
    compare(lambda x, w: tf.einsum("ab,bc->ac", x @ w, w), *inputs, config=config)
    assert {"MatMul", "Einsum"} <= seen


def test_the_switch_that_turns_onednn_off_is_heeded(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert kernels(tf.matmul, T((8, 6), "x-"), T((6, 5))) == {"MatMul"}


@pytest.mark.parametrize(
    ("padding", "stride"), [("SAME", 1), ("SAME", 2), ([[0, 0], [2, 0], [1, 1], [0, 0]], 1)]
)
@pytest.mark.parametrize(
    ("images", "channels", "kernel"), [(4, 96, "Conv"), (8, 8, "Conv"), (8, 96, "Conv2D")]
)
def test_a_single_image_or_a_small_convolution_is_kept_from_onednn(
    images, channels, kernel, padding, stride
):
    inputs = T((images, 16, 15, channels), "x---"), T((3, 3, channels, channels))
    assert kernels(lambda x, k: tf.nn.conv2d(x, k, stride, padding), *inputs) == {kernel}


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [2, 0], [1, 1], [0, 0]]])
@pytest.mark.parametrize(
    ("window", "strides"), [((3, 3), (1, 1)), ((2, 5), (2, 3)), ((1, 1), (1, 1)), ((1, 2), (3, 4))]
)
def test_the_gradients_of_a_small_convolution_are_kept_from_onednn(window, strides, padding):
    gradients = grad(lambda x, k: tf.nn.conv2d(x, k, strides, padding) / 8)
    inputs = T((8, 12, 11, 3), "x---"), T((*window, 3, 5))
    nodes = nodes_after("use_onednn", gradients, *inputs, tol=1e-3)
    assert [n.attrs["padding"] for n in nodes if "Backprop" in n.op] == ["EXPLICIT"] * 2


@pytest.mark.parametrize(("depth", "dilation"), [(2, 1), (4, 2)])
def test_a_grouped_or_dilated_convolution_is_left_to_tensorflow(depth, dilation):
    def convolve(x, k):
        return tf.nn.conv2d(x, k, 1, "SAME", dilations=dilation)

    assert kernels(convolve, T((8, 6, 6, 4), "x---"), T((3, 3, depth, 4))) == {"Conv2D"}
