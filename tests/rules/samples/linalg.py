"""Samples for factorisations, solvers and Fourier transforms."""

import tensorflow as tf

from tests.oracle import T
from tests.rules.samples import raw, sample, sample_each

MATRICES, SIDES = T((5, 2, 3, 3)), T((5, 2, 3, 7))


def definite(a, *others):
    return [a @ tf.linalg.matrix_transpose(a) + tf.eye(3), *others]


sample_each(
    """Cholesky LogMatrixDeterminant Lu MatrixDeterminant MatrixInverse MatrixSquareRoot Qr
    SelfAdjointEigV2 Svd""",
    MATRICES,
    prepare=definite,
)
sample_each("Eig", MATRICES, Tout=tf.complex64)
sample_each("MatrixLogarithm", MATRICES, prepare=lambda a: [tf.complex(*definite(a), a / 8)])
sample("Svd", lambda a: tf.linalg.svd(a, compute_uv=False), SIDES, name="SingularValues")
sample_each("MatrixSolve MatrixTriangularSolve", MATRICES, SIDES, prepare=definite)
sample_each("MatrixSolveLs", MATRICES, SIDES, prepare=definite, l2_regularizer=0, tol=1e-3)
sample_each("BandedTriangularSolve TridiagonalSolve", MATRICES, SIDES, tol=1e-3)
sample(
    "TridiagonalMatMul",
    lambda d, x: raw("TridiagonalMatMul", d, d * 2, d + 1, x),
    T((5, 2, 1, 3)),
    SIDES,
)
sample_each("Cross", MATRICES, MATRICES)

SIGNAL = T((5, 3, 4, 6), dtype="complex64")
sample_each("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D", SIGNAL, tol=1e-3)


def real_transforms(x):
    spectra = [tf.signal.rfft(x), tf.signal.rfft2d(x), tf.signal.rfft3d(x)]
    inverses = [tf.signal.irfft, tf.signal.irfft2d, tf.signal.irfft3d]
    return spectra + [inverse(spectrum) for inverse, spectrum in zip(inverses, spectra)]


sample("RFFT RFFT2D RFFT3D IRFFT IRFFT2D IRFFT3D", real_transforms, T(SIGNAL.shape), tol=1e-3)
