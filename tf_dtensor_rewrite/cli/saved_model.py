"""A SavedModel: reads its signatures, and its weights one at a time and only when asked."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import message

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.cli import checkpoint, saved_model_writer
from tf_dtensor_rewrite.cli.gist import gist
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.model import Converted, Entry, Feed, Rewrite, Runner, Source, sources_of
from tf_dtensor_rewrite.errors import suggestion
from tf_dtensor_rewrite.graph import Value, inference, ops
from tf_dtensor_rewrite.graph.shapes import shape_of


class SavedModel:
    """Each signature is an entry. Several that are the same function, as Keras's are, share one.

    Attributes:
        loaded: The model as TensorFlow loads it, but without the values of its variables.
        signatures: The entry of each chosen signature.
        captured: The tensor of each source that is neither an input nor a variable.
    """

    def __init__(self, path: Location, chosen: Sequence[str]) -> None:
        self.path = path
        self._objects = _read(path).object_graph_def
        self._keys = checkpoint.keys_by_object(path)
        self.loaded = _load(path, with_state=any(n.saveable_objects for n in self._objects.nodes))
        self.captured: dict[Source, tf.Tensor] = {}
        self._sources: dict[int, Source] = {}
        if hasattr(getattr(self.loaded, saved_model_writer.PIECES, None), "release"):
            raise ValueError(f"{path} is already converted. Convert the original model instead.")
        known = self.loaded.signatures
        if not known:
            raise ValueError(f"{path} has no signatures. Save the model with signatures=...")
        for name in chosen:
            if name not in known:
                raise ValueError(
                    f"{path} has no signature {name!r}.{suggestion(name, known)} It has "
                    f"{', '.join(sorted(known))}."
                )
        same: dict[Hashable, Entry] = {}
        self.signatures: dict[str, Entry] = {}
        for name in sorted(chosen or known):
            entry = self._entry(name)
            self.signatures[name] = same.setdefault(_identity(entry), entry)
        self.entries = list(same.values())

    def _entry(self, name: str) -> Entry:
        function = self.loaded.signatures[name]
        graph_def = function.graph.as_graph_def(add_shapes=True)
        nodes = {node.name: node for node in graph_def.node}
        saved = self._object("signatures", name).bare_concrete_function
        keywords = saved.argument_keywords
        sources = {
            tensor.op.name: Source(keyword, "input", inference.describe(tensor))
            for keyword, tensor in zip(keywords, function.inputs)
        }
        bound = self._objects.concrete_functions[saved.concrete_function_name].bound_inputs
        for inside, outside, index in zip(
            function.inputs[len(keywords) :], function.captured_inputs, bound, strict=True
        ):
            if self._objects.nodes[index].HasField("constant"):
                _make_constant(nodes[inside.op.name], outside)
            else:
                sources[inside.op.name] = self._source(index, outside)
        outputs = [tensor.name for tensor in function.outputs]
        outputs += [f"^{op.name}" for op in function.graph.control_outputs]
        return Entry(name, graph_def, sources, outputs)

    def _object(self, *names: str) -> Any:
        node = self._objects.nodes[0]
        for name in names:
            (index,) = [child.node_id for child in node.children if child.local_name == name]
            node = self._objects.nodes[index]
        return node

    def _source(self, index: int, tensor: tf.Tensor) -> Source:
        if index not in self._sources:
            saved = self._objects.nodes[index]
            value = Value(
                tensor.dtype, None if tensor.dtype == tf.resource else tuple(tensor.shape)
            )
            if saved.HasField("variable"):
                value.content = tf.as_dtype(saved.variable.dtype)
                value.shape = shape_of(tf.TensorShape(saved.variable.shape))
                self._sources[index] = Source(saved.variable.name or "Variable", "variable", value)
            else:
                self._sources[index] = Source("captured", "capture", value)
                self.captured[self._sources[index]] = tensor
        return self._sources[index]

    def weight(self, source: Source) -> tf.Tensor:
        """A variable's value, read from the disk."""
        return checkpoint.read(self.path, self._weight_keys[source], source.value.content)

    @functools.cached_property
    def _weight_keys(self) -> dict[Source, str]:
        return {s: self._keys[i] for i, s in self._sources.items() if s.kind == "variable"}

    def write(self, converted: Mapping[Entry, Converted], path: Location) -> None:
        saved_model_writer.write(self, converted, path)

    def write_after_passes(self, rewrite: Rewrite, path: Location) -> None:
        if any(source.layout for source in sources_of(self.entries)):
            raise ValueError("--passes leaves a SavedModel's variables whole. Leave out --layout.")
        converted = {}
        for entry in self.entries:
            rewritten = rewrite(entry.graph_def, entry.outputs)
            graph = dataclasses.replace(entry, graph_def=rewritten).graph()
            converted[entry] = Converted(graph, list(map(Feed, entry.parameters.values())))
        self.write(converted, path)

    def runner(self, path: Location) -> Runner:
        signatures = _load(path, with_state=True).signatures

        def run(entry: Entry, inputs: Mapping[Source, np.ndarray]) -> Mapping[str, np.ndarray]:
            given = {s.name: tf.constant(value, s.value.dtype) for s, value in inputs.items()}
            found = signatures[entry.name](**given)
            parts = tf.nest.flatten(found, expand_composites=True)
            names = sorted(found) if len(found) == len(parts) else map(str, range(len(parts)))
            return {name: part.numpy() for name, part in zip(names, parts)}

        return run


def _read(path: Location) -> Any:
    """The one MetaGraph of a SavedModel, all of whose ops are known."""
    file = path / "saved_model.pb"
    if not file.is_file():
        raise ValueError(f"{path} is a directory but not a SavedModel: it has no saved_model.pb.")
    try:
        meta_graphs = tf_private.SavedModel.FromString(file.read_bytes()).meta_graphs
    except message.DecodeError:
        meta_graphs = []
    if not meta_graphs:
        raise ValueError(f"Cannot parse {file}: it is truncated, corrupt or not a SavedModel's.")
    if len(meta_graphs) > 1 or not meta_graphs[0].HasField("object_graph_def"):
        raise ValueError(
            f"{path} is a TensorFlow 1 SavedModel. Load it with tf.saved_model.load and write it "
            "again with tf.saved_model.save."
        )
    functions = meta_graphs[0].graph_def.library.function
    used = {node.op for function in functions for node in function.node_def}
    for op in sorted(used - {function.signature.name for function in functions}):
        ops.op_def(op)
    return meta_graphs[0]


def _load(path: Location, *, with_state: bool) -> Any:
    options = tf.saved_model.LoadOptions(experimental_skip_checkpoint=not with_state)
    try:
        return tf.saved_model.load(str(path), options=options)
    except (ValueError, RuntimeError, OSError, LookupError, tf.errors.OpError) as error:
        raise ValueError(f"TensorFlow cannot load {path}: {gist(error)}") from None


def _identity(entry: Entry) -> Hashable:
    """Equal for signatures that call the same function in the same way."""
    nodes = [
        (node.name, node.op, *node.input, key, node.attr[key].SerializeToString(deterministic=True))
        for node in entry.graph_def.node
        for key in sorted(node.attr)
        if key != "_user_specified_name"
    ]
    sources = [s.name if s.kind == "input" else s for s in entry.sources.values()]
    return (*nodes, *sources, *entry.outputs)


def _make_constant(placeholder: Any, tensor: tf.Tensor) -> None:
    """Puts a captured constant into the graph, where shapes can be computed from it."""
    placeholder.op = "Const"
    placeholder.attr.clear()
    placeholder.attr["dtype"].type = tensor.dtype.as_datatype_enum
    placeholder.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(tensor.numpy(), tensor.dtype))
