"""Samples for contractions, reductions, softmax and shapes."""

import tensorflow as tf

from tests.oracle import T, grad
from tests.rules.samples import raw, sample, sample_each

R = tf.raw_ops
A, CUBE = T((7, 6)), T((4, 5, 6))
DYNAMIC = T((7, 6), "x-"), T((6,), "-", "bool", value=[True, False, True] * 2)


def columns(a, keep):
    """A matrix whose number of columns is known only at run time."""
    return tf.gather(a, tf.where(keep)[:, 0], axis=1)


sample("MatMul", grad(tf.matmul), A, T((6, 5)), tol=1e-3)
sample("BatchMatMul", lambda a, b: R.BatchMatMul(x=a, y=b, adj_x=True), CUBE, T((4, 5, 3)))
sample("BatchMatMulV2", grad(tf.matmul), CUBE, T((1, 6, 3)), tol=1e-3)
sample("BatchMatMulV3", lambda a, b: R.BatchMatMulV3(x=a, y=b, Tout=tf.float32), CUBE, T((6, 3)))
sample("Einsum", grad(lambda a, b: tf.einsum("bsd,dhk->bshk", a, b)), CUBE, T((6, 2, 3)), tol=1e-3)
sample("Einsum", lambda a: tf.einsum("iij->ij", a), T((5, 5, 6)), name="EinsumDiagonal")

sample_each("Sum Prod Max Min Mean EuclideanNorm", CUBE, axis=[0, -1])
sample_each("Any All", T((3, 6), dtype="bool"), axis=0)
sample_each("IsotonicRegression", A)
sample("Mean", lambda a: tf.reduce_mean(a - 4, 0), T((7, 6), dtype="int32"), name="MeanOfIntegers")
sample("L2Loss", tf.nn.l2_loss, A)

sample("Softmax", grad(tf.nn.softmax), CUBE)
sample("LogSoftmax", tf.nn.log_softmax, A)
sample(
    "SoftmaxCrossEntropyWithLogits",
    lambda z, p: tuple(R.SoftmaxCrossEntropyWithLogits(features=z, labels=p)),
    A,
    A,
)
sample(
    "SparseSoftmaxCrossEntropyWithLogits",
    lambda z, i: tuple(R.SparseSoftmaxCrossEntropyWithLogits(features=z, labels=i)),
    A,
    T((7,), dtype="int32", high=6),
)

sample("Transpose", lambda a: tf.transpose(a, [2, 0, 1]), CUBE)
sample(
    "ConjugateTranspose", lambda a: tf.transpose(a, conjugate=True), T((7, 6), dtype="complex64")
)
sample("ExpandDims", lambda a: tf.expand_dims(a, -2), A)
sample("Squeeze", tf.squeeze, T((3, 1, 6)))
sample("Reshape", lambda a: [tf.reshape(a, s) for s in ([20, 6], [2, 2, 30], [6, 20], [-1])], CUBE)
sample("Fill", lambda a, s: tf.stack([a, tf.fill([7, 6], s)]), A, T(()))
sample("BroadcastTo", lambda a, b: tf.stack([a, tf.broadcast_to(b, [4, 5, 6])]), CUBE, T((5, 1)))
sample("Tile", lambda a, b: a * tf.tile(b, [4, 1, 2]), CUBE, T((1, 5, 3)))
sample("Pack", lambda a, b: tf.stack([a, b], 1), A, A)
sample("Unpack", lambda a: tf.unstack(a, axis=1), CUBE)
sample("EnsureShape", lambda a, keep: tf.ensure_shape(columns(a, keep), [7, 4]), *DYNAMIC)
sample(
    "Shape Size BroadcastArgs BroadcastGradientArgs",
    lambda a, keep: [
        tf.size(x := columns(a, keep)),
        tf.broadcast_dynamic_shape(tf.shape(x), [2, 1, 1]),
        raw("BroadcastGradientArgs", tf.shape(x), [1]),
    ],
    *DYNAMIC,
)
sample_each("UnravelIndex", T((7,), dtype="int32"), dims=[3, 4])
sample_each("HistogramFixedWidth", A, value_range=[-1.0, 2.0], nbins=5)
sample("ApproxTopK", lambda a: tuple(tf.nn.approx_max_k(a, 2)), A)
sample(
    "SparseTensorDenseMatMul",
    lambda a: raw("SparseTensorDenseMatMul", [[0, 1], [2, 6]], [2.0, 3.0], [3, 7], a),
    A,
)
