"""Fingerprints of what a tf.data pipeline reads, which prove that processes read one source.

An unseeded shuffle gives each process other batches, although any one's epoch has every example.
Processes that read different shards also have other batches, and there all of them count. Only the
pipelines can tell the two cases apart.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.runtime.cluster.fingerprints import fingerprint_tensors
from tf_dtensor_rewrite.tf_private import GraphDef, NodeDef, registered_op

_READS_FILES = re.compile(r"(TFRecord|TextLine|FixedLengthRecord|CSV|Load)Dataset|ReadFile")
_HOLDS_ITS_DATA = re.compile(r"(Tensor|TensorSlice|SparseTensorSlice|Range|Random)Dataset")
_VARIES_BETWEEN_RUNS = re.compile(r"Shuffle|Random|Truncated|Multinomial|Sample|Parallel")
_MAX_FILES, _HEAD_BYTES = 256, 1 << 16


def fingerprint_dataset(dataset: tf.data.Dataset) -> str | None:
    """Equal in processes whose datasets are one pipeline over the same data, but for chance.

    It is None if that cannot be shown: if the pipeline runs Python, or reads files whose names it
    computes, or has nothing in it by which two runs over the same data could differ.
    """
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
        )
        pipeline = int(dataset.fingerprint())  # Without shuffles' seeds or resources' contents.
    except tf.errors.OpError:
        return None
    graph = GraphDef.FromString(serialized.numpy())
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    ops = {node.op for node in nodes}
    if any(map(_is_opaque, ops)) or not any(map(_VARIES_BETWEEN_RUNS.search, ops)):
        return None
    digest = hashlib.sha256(repr([pipeline, *sorted(_resource_contents(graph))]).encode())
    if any(map(_READS_FILES.match, ops)):
        if not (samples := list(_file_samples(nodes))):
            return None
        digest.update(b"".join(samples))
    return digest.hexdigest()[:16]


def _is_opaque(op: str) -> bool:
    """Whether an op brings in data that neither the graph nor the files that it names hold."""
    signature = registered_op(op)
    if signature is None or "Dataset" not in op:
        return "PyFunc" in op
    is_source = all(arg.type != tf.variant for arg in signature.input_arg)
    return is_source and not (_READS_FILES.match(op) or _HOLDS_ITS_DATA.match(op))


def _resource_contents(graph: GraphDef) -> Iterator[str]:
    """A fingerprint of what each table or variable that the pipeline uses is filled with."""
    constants = {node.name: node for node in graph.node if node.op == "Const"}
    for node in graph.node:
        if "Dataset" not in node.op:
            arrays = [_array(constants[name]) for name in node.input if name in constants]
            if node.op.startswith("LookupTableImport"):  # A table's entries come in any order.
                arrays = [array[arrays[0].argsort()] for array in arrays]
            yield fingerprint_tensors(arrays)


def _file_samples(nodes: Sequence[NodeDef]) -> Iterator[bytes]:
    """The size and the start of the files that a graph names: hosts may differ under one path."""
    constants = [node for node in nodes if node.op == "Const"]
    strings = [_array(node) for node in constants if node.attr["dtype"].type == tf.string]
    for array in sorted(strings, key=lambda array: array.reshape(-1)[:1].tolist()):
        for name in array.reshape(-1)[:: array.size // _MAX_FILES + 1]:
            try:
                if size := tf.io.gfile.stat(name).length:
                    with tf.io.gfile.GFile(name, "rb") as file:
                        yield hashlib.sha256(b"%d %b" % (size, file.read(_HEAD_BYTES))).digest()
            except (tf.errors.OpError, UnicodeError):  # The string is not a file's name.
                continue


def _array(constant: NodeDef) -> np.ndarray:
    """A constant's value. tf.make_ndarray cannot read strings as tf.data writes them."""
    proto = constant.attr["value"].tensor
    value = tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(proto.dtype))
    return np.asarray(value.numpy(), value.dtype.as_numpy_dtype)
