"""Samples for gathers, scatters and segments."""

import numpy as np
import tensorflow as tf

from tests.oracle import T, grad
from tests.rules.samples import raw, sample, sample_each

R = tf.raw_ops
A, CUBE, TABLE = T((7, 6)), T((5, 3, 6)), T((7, 6), variable=True)
IDS, POINTS, UPDATES = T((5,), dtype="int32", high=7), T((5, 2), dtype="int64", high=3), T((5, 6))
SORTED = T((5,), dtype="int32", value=[0, 0, 2, 2, 3])

sample("Gather", lambda a, i: R.Gather(params=a, indices=i), A, IDS, tol=0)
sample("GatherV2", grad(lambda a, i: tf.gather(a, i, axis=-1, batch_dims=1)), CUBE, POINTS)
sample("ResourceGather", grad(tf.nn.embedding_lookup), TABLE, POINTS)
sample("GatherNd", tf.gather_nd, CUBE, POINTS, tol=0)
sample("ResourceGatherNd", lambda w, i: w.gather_nd(i), TABLE, POINTS, tol=0)
sample(
    "OneHot", lambda a, i: a * tf.one_hot(i, 3, 2.0, -1.0, axis=1), CUBE, T((5, 6), dtype="uint8")
)
sample("ReverseSequence", lambda a, n: tf.reverse_sequence(a, n, 2, 0), CUBE, IDS, tol=0)
sample("DynamicPartition", lambda a, i: tf.dynamic_partition(a, i, 4), UPDATES, SORTED, tol=0)
for op in ("DynamicStitch", "ParallelDynamicStitch"):
    sample(
        op,
        lambda a, b, op=op: getattr(R, op)(indices=[[4, 0, 1, 5, 3], 2], data=[a, b]),
        UPDATES,
        T((6,)),
        tol=0,
    )


def in_place(op):
    def update(w, *operands):
        raw(op, w.handle, *operands)
        return w.read_value()

    return update


for kind in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max"):
    op = f"ResourceScatter{kind}"
    sample(op, in_place(op), TABLE, IDS, UPDATES)
for kind in ("Update", "Add", "Sub", "Min", "Max"):
    op = f"ResourceScatterNd{kind}"
    sample(op, in_place(op), TABLE, POINTS, T((5,)))
    sample_each(f"TensorScatter{kind}", CUBE, POINTS, UPDATES)
sample_each("ScatterNdNonAliasingAdd", CUBE, POINTS, UPDATES)
sample("ScatterNd", lambda a, i, u: a * tf.scatter_nd(i, u, [5, 3, 6]), CUBE, POINTS, UPDATES)
sample(
    "SparseToDense",
    lambda a, i, u: (
        a
        * R.SparseToDense(
            sparse_indices=i,
            output_shape=tf.constant([7, 6], tf.int64),
            sparse_values=u,
            default_value=2.0,
            validate_indices=False,
        )
    ),
    A,
    POINTS,
    T((5,)),
)

OPTIMIZERS = {
    "Adadelta": ("accum accum_update", "lr rho epsilon"),
    "Adagrad": ("accum", "lr"),
    "AdagradV2": ("accum", "lr epsilon"),
    "AdagradDA": ("gradient_accumulator gradient_squared_accumulator", "lr l1 l2 global_step"),
    "CenteredRMSProp": ("mg ms mom", "lr rho momentum epsilon"),
    "Ftrl": ("accum linear", "lr l1 l2 lr_power"),
    "FtrlV2": ("accum linear", "lr l1 l2 l2_shrinkage lr_power"),
    "KerasMomentum": ("accum", "lr momentum"),
    "Momentum": ("accum", "lr momentum"),
    "ProximalAdagrad": ("accum", "lr l1 l2"),
    "ProximalGradientDescent": ("", "alpha l1 l2"),
    "RMSProp": ("ms mom", "lr rho momentum epsilon"),
}


def sparse_step(op, slots, scalars):
    settings = {name: {"global_step": 3, "lr_power": -0.5}.get(name, 0.25) for name in scalars}

    def step(grad, indices, w, *variables):
        handles = {name: v.handle for name, v in zip(slots, variables)}
        getattr(R, op)(var=w.handle, grad=grad, indices=indices, **handles, **settings)
        return w.read_value()

    return step


for kind, (slots, scalars) in OPTIMIZERS.items():
    op, slot = f"ResourceSparseApply{kind}", T((7, 6), "x-", value=0.5, variable=True)
    variables = [slot] * (1 + len(slots.split()))
    sample(op, sparse_step(op, slots.split(), scalars.split()), UPDATES, IDS, *variables)

for kind in ("sum", "prod", "max", "min"):
    reduce = getattr(tf.math, f"unsorted_segment_{kind}")
    sample(
        f"UnsortedSegment{kind.title()}",
        lambda a, u, i, f=reduce: tf.minimum(a, f(u, i - 1, 7)),
        A,
        UPDATES,
        IDS,
    )
for kind in ("sum", "prod", "max", "min", "mean"):
    sample(f"Segment{kind.title()}", getattr(tf.math, f"segment_{kind}"), UPDATES, SORTED)
for kind, name in {"Sum": "sum", "Mean": "mean", "SqrtN": "sqrt_n"}.items():
    op, reduce = f"SparseSegment{kind}", getattr(tf.sparse, f"segment_{name}")
    sample(op, reduce, A, IDS, SORTED)
    sample(f"{op}WithNumSegments", lambda *a, f=reduce: f(*a, num_segments=6), A, IDS, SORTED)
    sample(
        f"{op}Grad",
        lambda a, *operands, op=op: a * raw(f"{op}Grad", *operands, 7),
        A,
        UPDATES,
        IDS,
        SORTED,
    )
    sample(f"{op}GradV2", grad(lambda *a, f=reduce: f(*a, sparse_gradient=True)), A, IDS, SORTED)

BINS = T((7, 6), dtype="int32")
sample("Bincount", lambda i, w: R.Bincount(arr=i, size=6, weights=w), BINS, A)
sample(
    "DenseBincount",
    lambda i: [
        R.DenseBincount(input=i, size=6, weights=np.zeros(0, "f"), binary_output=binary)
        for binary in (False, True)
    ],
    BINS,
)
