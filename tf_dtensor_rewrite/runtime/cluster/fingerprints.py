"""Short digests by which processes learn that they hold the same tensors or programs."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.attrs import Opaque
from tf_dtensor_rewrite.runtime import blocks

_SMALL_ITEMS = 1 << 14  # Up to here Python hashes the bytes sooner than TensorFlow starts an op.
_CHUNK_ITEMS = 1 << 24  # A large array is copied to a tensor only one chunk at a time.
_PROCESS_OWN_ATTRS = frozenset({"token", "shared_name"})
_TELLING_PRIVATE_ATTRS = frozenset({"_axes", "_join", "_split", "_routing"})


def fingerprint_tensors(tensors: Sequence[tf.Tensor | np.ndarray]) -> str:
    """Equal for tensors or arrays that have the same shapes, dtypes and values."""
    digest = hashlib.sha256()
    for tensor in tensors:
        shape, dtype = tuple(tensor.shape), tf.as_dtype(tensor.dtype)
        digest.update(repr((shape, dtype.name)).encode())
        if math.prod(shape) <= _SMALL_ITEMS and dtype != tf.string:
            digest.update(np.asarray(tensor).tobytes())
            continue
        with blocks.on_host():
            items = tensor.reshape(1, -1) if isinstance(tensor, np.ndarray) else _one_row(tensor)
            starts = range(0, math.prod(shape), _CHUNK_ITEMS)
            for start in starts:  # Even a slice of everything takes longer than a batch's digest.
                chunk = items[:, start : start + _CHUNK_ITEMS] if len(starts) > 1 else items
                digest.update(tf.fingerprint(chunk).numpy().tobytes())
    return digest.hexdigest()[:16]


def _one_row(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, np.array([1, tensor.shape.num_elements()], np.int64))


def fingerprint_program(program: Graph) -> str:
    """Equal for processes that have lowered the same program."""
    digest = hashlib.sha256(repr([mesh.devices for mesh in program.meshes()]).encode())
    for fact in _facts(program):
        digest.update(fact if isinstance(fact, bytes) else repr(fact).encode())
    return digest.hexdigest()[:12]


def _facts(graph: Graph) -> Iterator[Any]:
    number = {value: index for index, value in enumerate(graph.params)}
    yield [(value.dtype, value.shape, value.layout) for value in graph.params]
    for node in graph.nodes:
        attrs = [item for item in sorted(node.attrs.items()) if _is_telling(*item)]
        yield node.op, node.mesh, attrs, [number[value] for value in node.inputs]
        for value in node.outputs:
            number[value] = len(number)
            yield value.dtype, value.shape
            if value.const is not None:
                yield value.tolist() if value.dtype == tf.string else value.const.tobytes()
        for region in node.regions:
            yield from _facts(region)
    yield [(number[value], value.layout) for value in graph.results]


def _is_telling(name: str, attr: Any) -> bool:
    """Whether an attribute is free of the serial numbers that each process counts for itself."""
    if name.startswith("_"):
        return name in _TELLING_PRIVATE_ATTRS
    return name not in _PROCESS_OWN_ATTRS and not isinstance(attr, Opaque)
