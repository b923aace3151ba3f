"""Samples for stateful random numbers, reduced to what is the same on every draw."""

import tensorflow as tf

from tests.oracle import T
from tests.rules.samples import sample

SHAPE = (7, 5, 3)
ZEROS = T(SHAPE, value=0)

sample(
    "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal",
    lambda zeros: [
        tf.floor(zeros + tf.random.uniform(SHAPE)),
        tf.cast(zeros, tf.int32) + tf.random.uniform(SHAPE, 4, 5, tf.int32),
        tf.abs(zeros + tf.random.normal(SHAPE)) < 10,
        tf.abs(zeros + tf.random.truncated_normal(SHAPE)) <= 2,
    ],
    ZEROS,
)
sample("Multinomial", lambda logits: tf.random.categorical(logits * 1e6, 2), T((7, 6), "x-"))
sample(
    "RandomGamma RandomPoissonV2",
    lambda i: [
        tf.round(draw([2], tf.cast(i + 1, tf.float32) * 1e4) / 1e4)
        for draw in (tf.random.gamma, tf.random.poisson)
    ],
    T((7, 5), dtype="int32"),
)
