import tensorflow as tf

from tests.oracle import XY, T, compare, grad


def op_types(program):
    return [node.op for node in program.graph.nodes]


def test_the_gradient_of_a_mean_is_broadcast_not_tiled():
    program = compare(grad(lambda x: x * tf.reduce_mean(x * x, 1, keepdims=True)), T((7, 6), "x-"))
    assert not {"Tile", "BroadcastTo"} & set(op_types(program))


def test_a_weight_gradient_is_one_product_not_one_for_each_row_of_the_batch():
    program = compare(grad(tf.matmul), T((4, 5, 6), "x--"), T((6, 8), "-y"), mesh=XY, tol=1e-3)
    assert not {"BatchMatMulV2", "Sum"} & set(op_types(program))


def test_transposes_fold_into_products():
    program = compare(lambda a, b: tf.transpose(a) @ tf.transpose(b), T((6, 7), "-x"), T((5, 6)))
    assert op_types(program) == ["MatMul"]
