"""Infinities, NaNs, bad operands and odd shapes, on blocks with padding."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare, kinds

PLAIN = dr.Config(fuse=False)


def nan_padded(a):
    """The same numbers, but NaN in the padding, which starts as zeros."""
    return a * a / a


def test_both_operands_of_a_contraction_hide_their_padding():
    compare(lambda a, b: nan_padded(a) @ nan_padded(b), T((3, 5), "-x"), T((5, 3), "x-"))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ab,cd->ad", [(3, 5), (5, 3)]),
        ("aab,bc->c", [(3, 3, 5), (5, 3)]),
        ("...ab,...b->...a", [(1, 3, 5), (3, 5, 5)]),
        ("a...,a->...", [(5, 3, 2), (5,)]),
        ("ab->aab", [(3, 5)]),
        ("1_,_2->12", [(3, 5), (5, 3)]),
        (",ab->", [(), (3, 5)]),
    ],
)
def test_any_einsum_equation_is_a_rule(equation, shapes):
    def einsum(*operands):
        return tf.raw_ops.Einsum(inputs=list(map(nan_padded, operands)), equation=equation)

    inputs = [T(shape, "-xy"[3 - len(shape) :]) for shape in shapes]
    assert not compare(einsum, *inputs, mesh=XY, config=PLAIN).fallbacks


@st.composite
def reshapes(draw):
    primes = draw(st.lists(st.sampled_from([0, 1, 1, 2, 2, 2, 3, 3, 5]), min_size=1, max_size=4))

    def shape():
        dims = [[] for _ in range(draw(st.integers(1, 4)))]
        for prime in primes:
            draw(st.sampled_from(dims)).append(prime)
        return tuple(map(math.prod, dims))

    def spec(rank):
        places = {axis: draw(st.integers(-1, rank - 1)) for axis in "xy"}
        dims = ["".join(axis for axis in places if places[axis] == d) for d in range(rank)]
        return "".join(f"({dim})" if dim else "-" for dim in dims)

    before, after = shape(), shape()
    return T(before, spec(len(before))), after, draw(st.sampled_from([None, spec(len(after))]))


@settings(max_examples=60)
@given(reshapes())
def test_any_reshape_keeps_the_order_of_the_elements(case):
    operand, shape, out = case
    mesh = {"x": 3, "y": 2}
    compare(lambda a: tf.reshape(a, shape), operand, mesh=mesh, out=out, config=PLAIN, tol=0)


def test_a_reshape_beside_an_unknown_size_stays_sharded():
    def regroup(a, keep):
        rows = tf.gather(a, tf.where(keep)[:, 0])
        tiled = tf.tile(tf.reshape(rows, [-1, 5, 2]), [tf.shape(rows)[0], 1, 1])
        return tf.reduce_sum(tiled, 0)

    program = compare(regroup, T((3, 10), "-x"), T((3,), dtype="bool", value=[1, 0, 1]))
    assert "all_gather" not in kinds(program)


def test_softmax_takes_blocks_and_rows_of_minus_infinity(config):
    logits = np.array([[-np.inf, -np.inf, 0, 1, -np.inf], [-np.inf] * 5, [1e30, 0, 0, 0, -1e30]])

    def normalise(z):
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits([2, 0, 4], z)
        return tf.nn.softmax(z), tf.nn.log_softmax(z), loss

    compare(normalise, T((3, 5), "-x", value=logits), config=config)


@pytest.mark.parametrize("label", [-1, 5, 7])
@pytest.mark.parametrize("spec", ["-x", "x-"])
def test_a_bad_label_raises_tensorflows_own_error(label, spec):
    mesh = dr.Mesh(X4)
    gradient = dr.function(
        lambda z: tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=z, labels=[0, 1, label])[
            1
        ]
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"of {label} .* of \[0, 5\)"):
        gradient(T((3, 5), spec).sharded(mesh))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cross_entropy_on_many_whole_rows_is_the_kernels(dtype):
    logits = T((7, 20_000)).array()
    logits[0, 3], logits[1, :9], logits[2, 5] = np.nan, -np.inf, np.inf

    def both(z, labels):
        return tuple(tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=z, labels=labels))

    inputs = T(logits.shape, "x-", dtype, value=logits), T((7,), "x", "int64")
    assert not kinds(compare(both, *inputs))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"of 20000 .* of \[0, 20000\)"):
        dr.function(both)(inputs[0].sharded(dr.Mesh(X4)), np.full(7, 20_000))


def test_cross_entropy_holds_no_table_of_all_classes():
    mesh, classes = dr.Mesh.abstract({"x": 64}), 1 << 24
    logits = dr.TensorSpec((1, classes), tf.float32, dr.Layout([None, "x"], mesh))
    loss = dr.function(lambda z: tf.nn.sparse_softmax_cross_entropy_with_logits([3], z))
    assert loss.lower(logits).peak_bytes_per_device < classes


@pytest.mark.parametrize("block", range(3))
def test_a_nan_in_any_block_reaches_the_largest_and_the_smallest(block, config):
    values = np.where(np.arange(5) == 2 * block, np.nan, 1.0)
    compare(
        lambda a: [tf.reduce_max(a), tf.reduce_min(a)], T((5,), "x", value=values), config=config
    )


def test_operands_that_cannot_be_compared_are_unequal():
    compare(lambda a, b: a == b, T((4, 5), "x-"), T((4, 3), "x-"))


def test_a_singular_matrix_raises_but_padding_does_not():
    invert, mesh = dr.function(lambda a: tf.linalg.inv(a)), dr.Mesh(X4)
    matrices = np.stack([np.eye(2)] * 5)
    np.testing.assert_array_equal(
        invert(T((5, 2, 2), "x--", value=matrices).sharded(mesh)).numpy(), matrices
    )
    matrices[4] = 0
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        invert(T((5, 2, 2), "x--", value=matrices).sharded(mesh))
