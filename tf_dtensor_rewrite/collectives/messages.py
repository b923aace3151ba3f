"""Cuts what travels between processes into messages that gRPC can carry."""

import tensorflow as tf

MAX_BYTES = 1 << 30
"""The size of the largest message. Each is one protobuf, and those end at 2 GiB."""


def chunks(count: int, dtype: tf.DType) -> list[range]:
    """The ranges of a row of `count` items that go into one message each."""
    step = MAX_BYTES // dtype.size
    return [range(start, min(start + step, count)) for start in range(0, count, step)]
