"""Reads and writes the checkpoint of a SavedModel tensor by tensor, to keep memory low."""

import contextlib
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tf_dtensor_rewrite.cli.gist import gist
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.tf_private import TrackableObjectGraph

_SHARD_BYTES = 64 << 20
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def read(model: Location, key: str, dtype: tf.DType) -> tf.Tensor:
    with _reading(model), tf.device("CPU:0"):
        return tf.raw_ops.RestoreV2(
            prefix=_prefix(model), tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
        )[0]


@contextlib.contextmanager
def _reading(model: Location) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if isinstance(error, tf.errors.NotFoundError) and "[" in str(model):
            raise ValueError(
                f"TensorFlow cannot read a checkpoint in {model}, since it takes the [ for a "
                "pattern. Use a path without one."
            ) from None
        raise ValueError(
            f"Cannot read the checkpoint in {model / 'variables'}: it is missing, truncated or "
            f"corrupt. {gist(error)}"
        ) from None


def keys_by_object(model: Location) -> dict[int, str]:
    """The key of each variable, by its number, which is the same in the SavedModel's objects."""
    objects = TrackableObjectGraph.FromString(read(model, _OBJECT_GRAPH, tf.string).numpy())
    return {i: n.attributes[0].checkpoint_key for i, n in enumerate(objects.nodes) if n.attributes}


def dtypes(model: Location) -> dict[str, tf.DType]:
    """The dtype under each key."""
    with _reading(model):
        reader = tf.compat.v1.train.NewCheckpointReader(_prefix(model))
    return dict(reader.get_variable_to_dtype_map())


def replace(model: Location, tensors: Iterable[tuple[str, tf.Tensor]]) -> None:
    """Gives a model a new checkpoint. The old one can be read until the last tensor is written."""
    scratch = model / "new_variables"
    scratch.mkdir()
    shards: list[str] = []
    pending: dict[str, tf.Tensor] = {}

    def flush() -> None:
        shards.append(str(scratch / f"part-{len(shards)}"))
        tf.raw_ops.SaveV2(
            prefix=shards[-1],
            tensor_names=list(pending),
            shape_and_slices=[""] * len(pending),
            tensors=list(pending.values()),
        )
        pending.clear()

    with tf.device("CPU:0"):
        size = 0
        for key, tensor in tensors:
            pending[key] = tensor
            size += tensor.shape.num_elements() * (tensor.dtype.size or 8)
            del tensor  # Or it would outlive the flush, while the next one is read.
            if size >= _SHARD_BYTES:
                flush()
                size = 0
        if pending:
            flush()
        (model / "variables").remove()
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=_prefix(model))
    scratch.remove()


def _prefix(model: Location) -> str:
    return str(model / "variables" / "variables")
