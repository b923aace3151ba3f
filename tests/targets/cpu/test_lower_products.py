import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracle import T, grad, nodes_after
from tests.varying import general_ops_after

SIZES = dict(zip("abcdef", (4, 3, 1, 5, 2, 6)))


def lowered(fn, *inputs):
    return [node.op for node in nodes_after("lower_products", fn, *inputs, tol=1e-3)]


@st.composite
def equations(draw):
    roles = draw(st.lists(st.sampled_from(["lro", "lo", "ro", "lr"]), min_size=1, max_size=6))
    terms = ([letter for letter, role in zip(SIZES, roles) if side in role] for side in "lro")
    return ["".join(draw(st.permutations(term))) for term in terms]


@settings(max_examples=60)
@given(equations())
def test_any_product_of_two_becomes_one_of_matrices(terms):
    inputs = [
        T(tuple(map(SIZES.get, term)), "".join("x" if f == "a" else "-" for f in term))
        for term in terms[:2]
    ]
    equation = "{},{}->{}".format(*terms)
    ops = lowered(lambda x, y: tf.raw_ops.Einsum(inputs=[x, y], equation=equation), *inputs)
    assert "Einsum" not in ops


@settings(max_examples=40)
@given(equations(), st.sets(st.sampled_from("bcdef")))
def test_so_does_one_whose_sizes_vary(terms, varying):
    def inputs(extra):
        sizes = {f: n + extra * (f == "a" or f in varying) for f, n in SIZES.items()}
        specs = ["".join("x" if f == "a" else "-" for f in term) for term in terms[:2]]
        return [T(tuple(map(sizes.get, term)), spec) for term, spec in zip(terms, specs)]

    def product(x, y):
        return tf.raw_ops.Einsum(inputs=[x, y], equation="{},{}->{}".format(*terms))

    ops = general_ops_after("lower_products", product, inputs, [1, 3, 2, -1], tol=1e-3)
    assert "Einsum" not in ops


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("ab,bc->c", (4, 3), (3, 2)),
        ("abb,bc->ac", (4, 3, 3), (3, 2)),
        ("...ab,...bc->...ac", (4, 1, 2, 3), (4, 5, 3, 2)),
    ],
)
def test_a_dimension_that_is_summed_alone_repeated_or_broadcast_is_left(equation, left, right):
    inputs = T(left, "x".ljust(len(left), "-")), T(right)
    assert "Einsum" in lowered(lambda x, y: tf.einsum(equation, x, y), *inputs)


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: tf.matmul(a, b, transpose_a=True),
        lambda a, b: tf.matmul(a, tf.linalg.matrix_transpose(b), True, True),
        lambda a, b: tf.einsum("bqk,bqd->bkd", a, b),
    ],
)
def test_a_large_transposed_operand_changes_sides(product):
    assert "Transpose" in lowered(product, T((4, 256, 260), "x--"), T((4, 256, 5), "x--"))


def test_a_dense_layer_and_its_gradients_transpose_nothing():
    layer = grad(lambda x, w: tf.einsum("bsd,de->bse", x, w))
    assert "Transpose" not in lowered(layer, T((8, 5, 6), "x--"), T((6, 7)))


def test_operands_change_sides_rather_than_have_their_product_transposed():
    inputs = T((8, 5, 6, 2), "x---"), T((8, 5, 7), "x--")
    assert "Transpose" not in lowered(lambda dy, x: tf.einsum("bshk,bsd->dhk", dy, x), *inputs)


def test_a_dense_layer_on_a_batch_that_varies_measures_nothing():
    def inputs(rows):
        return [T((rows, 5, 6), "x--"), T((6, 7))]

    def layer(x, w):
        return tf.einsum("bsd,de->bse", x, w)

    assert "Shape" not in general_ops_after("lower_products", layer, inputs, [8, 5, 3])


def test_a_scalar_operand_beside_two_sizes_that_vary():
    def scaled(x, y):
        return tf.raw_ops.Einsum(inputs=[x, y], equation="ab,->ab")

    def inputs(shape):
        return [T(shape, "x-"), T(())]

    assert "Einsum" not in general_ops_after("lower_products", scaled, inputs, [(8, 3), (5, 2)])
