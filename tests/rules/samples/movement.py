"""Samples for slices, and for the other ops that only move items."""

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.oracle import T, grad
from tests.rules.samples import sample

R = tf.raw_ops
A, CUBE = T((7, 6)), T((4, 5, 6))
PADDINGS = [[2, 3], [0, 1]]


def assign_slice(w, value):
    return w[5:0:-2, 1:].assign(value)


sample("Slice", lambda a: tf.slice(a, [1, 0, 2], [2, 5, -1]), CUBE, tol=0)
sample("StridedSlice", lambda a: a[2, None, ..., ::-2], CUBE, tol=0)
sample("StridedSliceGrad", grad(lambda a: a[None, 1:, -2, ::2]), CUBE)
sample(
    "TensorStridedSliceUpdate",
    lambda a, v: R.TensorStridedSliceUpdate(input=a, begin=[1], end=[7], strides=[2], value=v),
    A,
    T((3, 6)),
    tol=0,
)
sample("ResourceStridedSliceAssign", assign_slice, T((7, 6), variable=True), T((3, 5)), tol=0)

sample("ConcatV2", grad(lambda a, b: tf.concat([a, b, a], -2)), A, T((2, 6)))
sample("Concat", lambda a, b: R.Concat(concat_dim=1, values=[a, b]), A, T((7, 1)), tol=0)
sample("Split", lambda a: tf.split(a, 3, 1), A, tol=0)
sample("SplitV", lambda a: tf.split(a, [2, 0, -1]), A, tol=0)
sample("ReverseV2", lambda a: tf.reverse(a, [0, -1]), CUBE, tol=0)
sample("Reverse", lambda a: R.Reverse(tensor=a, dims=[True, False]), A, tol=0)
sample("Roll", lambda a: tf.roll(a, [2, -8, 1], [0, 1, 0]), A, tol=0)
sample("Pad", lambda a: tf.pad(a, PADDINGS), A, tol=0)
sample("PadV2", lambda a, c: [tf.pad(a, PADDINGS, constant_values=v) for v in (c, -1.5)], A, T(()))
sample("MirrorPad", lambda a: [tf.pad(a, PADDINGS, m) for m in ("REFLECT", "SYMMETRIC")], A, tol=0)
sample("MirrorPadGrad", grad(lambda a: tf.pad(a, PADDINGS, "REFLECT")), A)
sample("Tile", lambda a: [tf.tile(a, n) for n in ([2, 1], [7, 2], [0, 1])], A, name="TileRepeats")
sample(
    "XlaDynamicSlice",
    lambda a, at: xla.dynamic_slice(a, at, [4, 2, 6]),
    CUBE,
    T((3,), dtype="int32", value=[1, 4, 2]),
)
sample(
    "XlaDynamicUpdateSlice",
    lambda a, new, at: xla.dynamic_update_slice(a, new, at),
    CUBE,
    T((4, 2, 3)),
    T((3,), dtype="int32", value=[1, 2, 5]),
)
