"""Short digests by which processes learn that they hold the same tensors or programs."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.attrs import Opaque

_PROCESS_OWN_ATTRS = frozenset({"token", "shared_name"})
_TELLING_PRIVATE_ATTRS = frozenset({"_axes", "_join", "_split", "_routing"})


def fingerprint_tensors(tensors: Sequence[tf.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tensor.shape).encode())
        if tensor.shape.num_elements():
            digest.update(tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().tobytes())
    return digest.hexdigest()[:16]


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
