"""Cuts what travels between processes into messages that gRPC can carry."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Value

MAX_BYTES = 1 << 28
"""The size of the largest message. A protobuf ends at 2 GiB, and is copied several times."""

FAST_BYTES = 1 << 23
"""Up to this size, a message's copies reuse memory. Those of a much larger one each get fresh pages
from the operating system, which takes longer than cutting it up and joining it again."""


def chunks(count: int, dtype: tf.DType, limit: int | None = None) -> list[range]:
    """The ranges of a row of `count` items that go into one message each, of `limit` bytes."""
    step = min(limit or MAX_BYTES, MAX_BYTES) // dtype.size
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def send_in_turn(results: Sequence[Value]) -> None:
    """Has the ops that make these values run one after the other, to bound their buffers."""
    for earlier, later in itertools.pairwise(value.node for value in results if value.node):
        later.controls += (earlier,)
