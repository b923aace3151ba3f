"""Samples for random numbers. Adding them to a sharded tensor is what shards them."""

import tensorflow as tf

from tests.oracle import T
from tests.rules.samples import sample

R = tf.raw_ops
SHAPE = (7, 5, 3)
ZEROS, SEED = T(SHAPE, value=0), T((2,), "-", dtype="int32", value=[3, 11])


def stateless(version):
    def draw(zeros, seed):
        key, counter = R.StatelessRandomGetKeyCounter(seed=seed)
        source = {"key": key, "counter": counter, "alg": 1} if version else {"seed": seed}
        draws = [
            getattr(R, f"Stateless{op}{version}")(shape=SHAPE, **source, **args)
            for op, args in {
                "RandomUniform": {},
                "RandomUniformInt": {"minval": -5, "maxval": 1000},
                "RandomUniformFullInt": {"dtype": tf.int64},
                "RandomNormal": {"dtype": tf.float64},
                "TruncatedNormal": {},
            }.items()
        ]
        return [numbers + tf.cast(zeros, numbers.dtype) for numbers in draws]

    ops = "RandomUniform RandomUniformInt RandomUniformFullInt RandomNormal TruncatedNormal"
    sample(" ".join(f"Stateless{op}{version}" for op in ops.split()), draw, ZEROS, SEED, tol=0)


stateless("")
stateless("V2")
sample(
    "StatelessMultinomial StatelessRandomGetKeyCounter",
    lambda z, s: [tf.random.stateless_categorical(z, 2, s), tf.random.stateless_normal([3], s)],
    T((7, 6)),
    SEED,
)
sample(
    "RngReadAndSkip",
    lambda state: R.RngReadAndSkip(resource=state.handle, alg=1, delta=tf.constant(5, tf.uint64)),
    T((3,), "-", dtype="int64", variable=True),
)
