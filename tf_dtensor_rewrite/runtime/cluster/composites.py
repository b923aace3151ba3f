"""Makes one ragged or sparse batch of those that the processes of a cluster have read.

Their sizes differ from step to step, and a static exchange would be planned anew for each. So each
process's tensors travel as bytes, padded to a power of two, and are gathered by all.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.grappler_like.lower.span_processes import all_hosts
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import blocks, composites
from tf_dtensor_rewrite.runtime.cluster.batches import Pipelines
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec


def joined_composites(
    own: Sequence[Any] | None, specs: Sequence[tf.TypeSpec], pipelines: Pipelines
) -> list[Any]:
    """The ordinary composites of the global batch. Every process must call it.

    Args:
        own: Those of this process's batch, or None if it has run out.
        specs: The type of each, with any number of rows.
    """
    dtypes = [spec.dtype for spec in composites.flat(specs)]
    with blocks.on_host():
        texts = [tf.io.serialize_tensor(x).numpy() for x in composites.flat(own or [])]
        everyones = dict(zip(cluster().hosts, _gathered(texts)))
        batches = [
            composites.packed(specs, list(map(tf.io.parse_tensor, everyones[hosts[0]], dtypes)))
            for hosts in pipelines.members
            if everyones[hosts[0]]
        ]
        return list(map(composites.side_by_side, specs, zip(*batches)))


def _gathered(texts: Sequence[bytes]) -> list[list[bytes]]:
    """The texts of each process."""
    lengths = cluster().meet("joining ragged batches", list(map(len, texts)))
    capacity = 1 << max(*map(sum, lengths), 8).bit_length()
    row = np.frombuffer(b"".join(texts).ljust(capacity), np.int64)[None]
    layout = Layout(["process", None], all_hosts())
    spec = TensorSpec([len(lengths), row.size], tf.int64, layout)
    rows = shard(ShardedTensor(spec, [tf.constant(row)]), layout.whole()).numpy()
    found = []
    for data, sizes in zip(map(np.ndarray.tobytes, rows), lengths):
        ends = np.cumsum(sizes, dtype=int)
        found.append([data[end - size : end] for size, end in zip(sizes, ends)])
    return found
