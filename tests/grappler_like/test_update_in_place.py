import pytest
import tensorflow as tf

from tests.oracle import T, compare, grad


def op_types(program):
    graph = program.graph_def
    return {
        n.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for n in nodes
    }


def test_a_plain_update_happens_in_place_unless_the_variable_changed_since_its_read():
    w, d = T((8, 6), "x-", variable=True), T((8, 6), "x-")
    assert "AssignSubVariableOp" in op_types(compare(lambda w, d: [w.assign_sub(d), d][1], w, d))

    def stale(w, d):
        old = w.read_value()
        w.scatter_add(tf.IndexedSlices(d[:2], [0, 5]))
        w.assign(old - d)
        return d

    assert "AssignSubVariableOp" not in op_types(compare(stale, w, d))


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: tf.matmul(a, b, transpose_a=True),
        lambda a, b: tf.matmul(a, tf.linalg.matrix_transpose(b), True, True),
        lambda a, b: tf.einsum("bqk,bqd->bkd", a, b),
    ],
)
def test_a_large_transposed_operand_changes_sides(product):
    program = compare(product, T((4, 256, 260), "x--"), T((4, 256, 5), "x--"), tol=1e-3)
    assert "Transpose" in op_types(program)


@pytest.mark.parametrize(
    ("padding", "size"), [("SAME", (3, 3)), ("SAME", (2, 4)), ("VALID", (3, 2))]
)
def test_the_gradients_of_a_wide_convolution_are_convolutions(padding, size):
    convolve = grad(lambda x, k: tf.nn.conv2d(x, k / 64, 1, padding))
    program = compare(convolve, T((4, 24, 23, 32), "x---"), T((*size, 32, 33)), tol=1e-3)
    assert not {"Conv2DBackpropInput", "Conv2DBackpropFilter"} & op_types(program)
