"""Samples for ops that depend on where an item lies: ranks, scans, diagonals and patches."""

import numpy as np
import tensorflow as tf

from tests.oracle import T
from tests.rules.samples import raw, sample

R = tf.raw_ops
A, CUBE, TIES = T((7, 6)), T((3, 5, 7)), T((5, 23), dtype="int32", high=4)

sample("ArgMax", lambda a: [tf.argmax(a, 0), tf.argmax(a, -1, tf.int32)], TIES)
sample("ArgMin", lambda a: tf.argmin(a, 1), CUBE)
sample("TopKV2", lambda a: [tuple(tf.math.top_k(a, k)) for k in (2, 9)], TIES)
TARGETS = T((7,), dtype="int32", high=7)
sample("InTopK", lambda a, i: R.InTopK(predictions=a, targets=i, k=2), A, TARGETS)
sample("InTopKV2", lambda a, i: tf.math.in_top_k(i, a, 3), A, TARGETS)
sample("NthElement", lambda a: R.NthElement(input=a, n=2), CUBE, tol=0)
STEPS = T((7, 5), value=[-1, 0, 0, 1, np.inf])
for op, side in (("LowerBound", "left"), ("UpperBound", "right")):
    sample(op, lambda a, v, s=side: tf.searchsorted(a, tf.concat([a, v], 1), s), STEPS, A)

for op in ("Cumsum", "Cumprod", "CumulativeLogsumexp"):
    sample(
        op,
        lambda a, op=op: [
            raw(op, a, axis, exclusive=exclusive, reverse=reverse)
            for axis, exclusive, reverse in [(0, False, False), (1, True, True), (-2, False, True)]
        ],
        A,
    )
sample("Range", lambda a: a + tf.range(0.5, 2054.0, 2.0), T((1027,)), tol=0)
sample("LinSpace", lambda a, s: a + R.LinSpace(start=s, stop=3.0, num=7), T((7,)), T(()))

sample("MatrixBandPart", lambda a: [tf.linalg.band_part(a, *n) for n in ((-1, 0), (1, 2))], CUBE)
sample("Diag", lambda a: R.Diag(diagonal=a), T((7,)), tol=0)
sample("DiagPart", lambda a: R.DiagPart(input=a), T((7, 7)), tol=0)
sample("MatrixDiag", lambda a: R.MatrixDiag(diagonal=a), A, tol=0)
sample("MatrixDiagPart", lambda a: R.MatrixDiagPart(input=a), CUBE, tol=0)
sample("MatrixSetDiag", lambda a, d: R.MatrixSetDiag(input=a, diagonal=d), CUBE, T((3, 5)), tol=0)
for version in ("V2", "V3"):
    make, take, put = (getattr(R, f"Matrix{op}{version}") for op in ("Diag", "DiagPart", "SetDiag"))
    sample(
        f"MatrixDiag{version}",
        lambda a, f=make: [
            f(diagonal=a, k=k, num_rows=-1, num_cols=-1, padding_value=9.0)
            for k in (2, -1, [-2, 2])
        ],
        CUBE,
        tol=0,
    )
    sample(
        f"MatrixDiagPart{version}",
        lambda a, f=take: [f(input=a, k=k, padding_value=9.0) for k in (3, -2, [-1, 1])],
        CUBE,
        tol=0,
    )
    sample(
        f"MatrixSetDiag{version}",
        lambda a, d, f=put: [f(input=a, diagonal=d, k=k) for k in (3, -1)],
        CUBE,
        T((3, 4)),
        tol=0,
    )

IMAGES, MARGINS = T((3, 10, 6, 4)), [[1, 1], [0, 2]]
sample("DepthToSpace", lambda a: tf.nn.depth_to_space(a, 2), T((3, 5, 7, 8)), tol=0)
sample("SpaceToDepth", lambda a: tf.nn.space_to_depth(a, 2), IMAGES, tol=0)
sample(
    "SpaceToBatch",
    lambda a: R.SpaceToBatch(input=a, paddings=MARGINS, block_size=2),
    IMAGES,
)
sample("SpaceToBatchND", lambda a: tf.space_to_batch(a, [3, 2], MARGINS), IMAGES, tol=0)
sample("BatchToSpaceND", lambda a: tf.batch_to_space(a, [3], [[1, 0]]), T((15, 2, 3)), tol=0)
sample(
    "BatchToSpace",
    lambda a: R.BatchToSpace(input=a, crops=MARGINS, block_size=2),
    T((12, 3, 2, 5)),
    tol=0,
)
