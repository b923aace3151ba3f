"""Rankings, sparse products, Fourier transforms and linear algebra along sharded dimensions."""

import math

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare, grad, kinds, layout


def test_an_unsorted_top_k_exchanges_only_candidates():
    def best(x):
        values, indices = tf.math.top_k(x, 3, sorted=False)
        return tf.sort(values), tf.sort(indices), tf.gather(x, indices, batch_dims=1) - values

    assert compare(best, T((2, 401), "-x")).bytes_per_device < 200


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_seed_draws_the_unsharded_sample_from_an_unsorted_top_k(jit_compile):
    @tf.function(jit_compile=jit_compile)
    def sample(x):
        values, indices = tf.math.top_k(x, 5, sorted=False)
        return tf.gather(indices, tf.random.stateless_categorical(values, 8, [1, 2]), batch_dims=1)

    compare(lambda x: sample(x), T((6, 401), "-x"))


@pytest.mark.parametrize(("shape", "spec", "dim"), [((2, 401), "-x", -1), ((401, 2, 3), "x--", 0)])
@pytest.mark.parametrize("pick", [tf.math.approx_max_k, tf.math.approx_min_k])
def test_an_approximate_top_k_exchanges_only_candidates(pick, shape, spec, dim):
    compiled = tf.function(lambda x: tuple(pick(x, 3, reduction_dimension=dim)), jit_compile=True)
    program = compare(lambda x: compiled(x), T(shape, spec))
    assert program.bytes_per_device == 3 * 3 * 8 * math.prod(shape) // 401


ENTRIES = np.array([[0, 1], [0, 8], [2, 0], [4, 5], [4, 8], [4, 3], [1, 4]])


def product(indices, values, dense, adjoint_a=False, adjoint_b=False):
    indices, shape = (indices[:, ::-1], [9, 5]) if adjoint_a else (indices, [5, 9])
    dense = tf.transpose(dense) if adjoint_b else dense
    sparse = tf.SparseTensor(indices, values, shape)
    return tf.sparse.sparse_dense_matmul(sparse, dense, adjoint_a, adjoint_b)


def operands(entries, dense, indices=ENTRIES, **options):
    listed = T((7, 2), entries + "-", "int64", value=indices), T((7,), entries)
    return *listed, T((9, 40), dense, **options)


@pytest.mark.parametrize("adjoints", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("mesh", "entries", "dense", "out"),
    [(X4, "-", "x-", None), (X4, "x", "--", None), (XY, "y", "x-", None), (XY, "-", "y-", "x-")],
)
def test_a_sparse_product_is_right_in_any_layout(mesh, entries, dense, out, adjoints):
    compare(lambda *args: product(*args, *adjoints), *operands(entries, dense), mesh=mesh, out=out)


def test_a_sparse_product_and_its_gradient_leave_the_table_where_it_is():
    program = compare(product, *operands("-", "x-"))
    assert kinds(program) == ["all_reduce"]
    assert program.flops_per_device == 2 * 7 * 40
    assert "all_gather" not in kinds(compare(grad(product), *operands("-", "x-"), out="-,x-"))


def test_an_infinite_row_of_the_table_reaches_only_the_rows_that_use_it():
    compare(product, *operands("-", "x-", value=np.where(np.arange(9) == 0, np.inf, 1)[:, None]))


@pytest.mark.parametrize("bad", [[5, 0], [0, 9], [-1, 0]])
def test_a_sparse_index_out_of_range_raises(bad):
    given = operands("-", "x-", np.concatenate([ENTRIES[:-1], [bad]]))
    with pytest.raises(tf.errors.InvalidArgumentError):
        dr.function(product)(*(each.sharded(dr.Mesh(X4)) for each in given))


TRANSFORMS = {
    "fft2d": tf.signal.fft2d,
    "ifft2d": tf.signal.ifft2d,
    "fft3d": tf.signal.fft3d,
    "ifft3d": tf.signal.ifft3d,
    "rfft2d": lambda x: tf.signal.rfft2d(tf.math.real(x)),
    "rfft3d": lambda x: tf.signal.rfft3d(tf.math.real(x), [7, 10, 9]),
    "irfft2d": lambda x: tf.signal.irfft2d(x, [6, 15]),
    "irfft3d": tf.signal.irfft3d,
}


@pytest.mark.parametrize(
    ("mesh", "spec"), [(X4, "x--"), (X4, "-x-"), (X4, "--x"), ({"x": 3, "y": 4}, "xy-")]
)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_fourier_transform_moves_its_axes_and_gathers_nothing(name, mesh, spec):
    program = compare(TRANSFORMS[name], T((12, 12, 24), spec, "complex64"), mesh=mesh, tol=1e-3)
    assert "all_gather" not in kinds(program)


def planned(fn, shape, spec, dtype=tf.float32):
    mesh = dr.Mesh.abstract({"x": 8})
    return dr.function(fn).lower(dr.TensorSpec(shape, dtype, layout(spec, mesh)))


def test_a_slab_takes_one_all_to_all_and_an_eighth_of_the_work():
    program = planned(tf.signal.fft3d, [64] * 3, "x--", tf.complex64)
    assert kinds(program) == ["all_to_all"]
    assert program.bytes_per_device == 7 / 8 * 64**3
    assert program.flops_per_device == 5 * 64**3 * 18 / 8


def test_the_singular_values_of_a_tall_matrix_need_only_its_triangles():
    program = compare(lambda x: tf.linalg.svd(x, compute_uv=False), T((2, 101, 3), "-x-"))
    assert program.bytes_per_device == 3 * 2 * 3 * 3 * 4
    compare(lambda x: tf.linalg.svd(x, compute_uv=False), T((5, 4), "x-", "complex64"))


def test_a_tridiagonal_product_fetches_only_neighbouring_rows():
    program = compare(tf.linalg.tridiagonal_matmul, T((3, 40), "-x"), T((40, 5), "x-"))
    assert set(kinds(program)) == {"exchange"}
    assert program.bytes_per_device < 100


@pytest.mark.parametrize(
    ("fn", "cubes"),
    [
        (tf.linalg.cholesky, 1 / 3),
        (tf.linalg.inv, 2),
        (tf.linalg.det, 2 / 3),
        (tf.linalg.eigvalsh, 4 / 3),
        (lambda x: tf.linalg.solve(x, x), 8 / 3),
    ],
)
def test_a_factorisation_is_charged_its_cubic_cost(fn, cubes):
    assert planned(fn, [16, 300, 300], "x--").flops_per_device == 2 * cubes * 300**3
