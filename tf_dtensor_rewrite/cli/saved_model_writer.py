"""Writes a converted SavedModel: the old signatures, tables and assets around the new graphs.

TensorFlow writes the model with stand-ins for the weights, which are then streamed in.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_dtensor_rewrite import progress, tf_private
from tf_dtensor_rewrite.cli import checkpoint, serving
from tf_dtensor_rewrite.cli.boundary import HOST
from tf_dtensor_rewrite.cli.finalizer import add_finalizer, children
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.model import Converted, Entry, Feed, Source
from tf_dtensor_rewrite.cli.open_stores import open_stores
from tf_dtensor_rewrite.cli.pieces import Pieces
from tf_dtensor_rewrite.cli.trim import trim_checkpoint_functions
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.exporter import export_graph

if TYPE_CHECKING:
    from tf_dtensor_rewrite.cli.saved_model import SavedModel

PIECES = "pieces"
"""The attribute of a loaded model that holds its weights."""

_serial = itertools.count()  # The functions of a process share one set of names.

_Flat = Callable[..., list[tf.Tensor]]
"""A function from an entry's inputs to its results."""


def write(model: SavedModel, converted: Mapping[Entry, Converted], path: Location) -> None:
    pieces = Pieces(converted.values())
    held = {store.feed: store.resource_handle for store in pieces.stores}
    held |= {Feed(source): tensor for source, tensor in model.captured.items()}
    functions = {
        entry: _function(entry, open_stores(each, pieces.stores), held)
        for entry, each in converted.items()
    }
    root, signatures = _with_resources(model), {}
    for name, entry in model.signatures.items():
        old = model.loaded.signatures[name]
        signatures[name] = _signature(old, entry, functions[entry])
        for attribute, method in _methods(model.loaded, old, entry, functions[entry]):
            setattr(root, attribute, method)
    setattr(root, PIECES, pieces)
    tf.saved_model.save(root, str(path), signatures)
    _edit_graph(path)
    with progress.step("Copying the weights"):
        _stream_weights(path, pieces, model.weight)
    for extra in ("assets", "assets.extra"):
        folder = model.path / extra
        for file in folder.files() if folder.is_dir() else ():
            (folder / file).copy(path / extra / file)


def _with_resources(model: SavedModel) -> Any:
    """An object with the model's assets and tables, under their own names if it had them."""

    def is_kept(item: Any) -> bool:
        return isinstance(item, tf.saved_model.Asset) or (
            isinstance(item, tf.saved_model.experimental.TrackableResource)
            and any(item.resource_handle is tensor for tensor in model.captured.values())
        )

    root, view = tf.Module(), tf.train.TrackableView(model.loaded)
    root.resources = list(filter(is_kept, view.descendants()))
    for name, child in view.children(model.loaded).items():
        if is_kept(child):
            setattr(root, name, child)
    return root


def _function(entry: Entry, converted: Converted, held: Mapping[Feed, tf.Tensor]) -> _Flat:
    """Calls the graph as one function of the library, which spares Python a visit to each op."""
    body, feeds = converted
    caller = Graph([value.like() for value in body.params], library=body.library)
    for index, param in enumerate(caller.params):
        param.name = f"arg_{index}"
    outputs = [value.like() for value in body.results]
    b = Builder(caller.nodes)
    attrs = dict(tf_private.NO_SHAPE_INFERENCE)  # The shapes are set below.
    call = b.add("StatefulPartitionedCall", caller.params, attrs, outputs, (body,))
    call.name = "call"
    if any(node.op.startswith("Collective") for node in body.walk()):
        _take_turns(b, call)
    graph_def = export_graph(caller, [], annotate=False, prefix=f"sharded_{next(_serial)}_")

    def function(*inputs: tf.Tensor) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        given = {**held, **dict(zip(map(Feed, entry.inputs), inputs))}
        arguments = {p.name: graph.capture(given[feed]) for p, feed in zip(caller.params, feeds)}
        (op,) = tf.graph_util.import_graph_def(graph_def, arguments, [call.name])
        for tensor, value in zip(op.outputs, outputs):
            tensor.set_shape(None if value.is_handle else value.shape)
        return list(op.outputs)

    return tf.function(function, input_signature=list(map(_spec, entry.inputs)), autograph=False)


def _take_turns(b: Builder, call: Node) -> None:
    """Puts a lock around the last node: two calls at once would mix up their collectives."""
    b.nodes.pop()
    b.on(HOST)
    mutex = b.add("MutexV2", [], {"shared_name": "collectives"}, [Value(tf.resource, None)])
    lock = b.add("MutexLock", mutex.outputs, {}, [Value(tf.variant, None)])
    call.controls = (lock,)
    b.nodes.append(call)
    b.add("ConsumeMutexLock", lock.outputs, {}, []).controls = (call,)


def _spec(source: Source) -> tf.TensorSpec:
    return tf.TensorSpec(source.value.shape, source.value.dtype, source.name)


def _signature(old: Any, entry: Entry, function: _Flat) -> Any:
    def signature(*inputs: tf.Tensor) -> Any:
        return _packed(old, function(*inputs))

    return tf.function(signature, input_signature=list(map(_spec, entry.inputs)), autograph=False)


def _packed(old: Any, results: Sequence[tf.Tensor]) -> Any:
    """Results in the structure that the old function returned, and with the shapes that it knew."""
    for result, known in zip(results, old.outputs):
        result.set_shape(known.shape)
    return tf.nest.pack_sequence_as(old.structured_outputs, results, expand_composites=True)


def _methods(loaded: Any, old: Any, entry: Entry, function: _Flat) -> Iterator[tuple[str, Any]]:
    """New forms of the model's own functions that a signature only wraps, as Keras's `serve`."""
    ops = old.graph.get_operations()
    calls = [op for op in ops if op.type.endswith("PartitionedCall")]
    for name, method in vars(loaded).items() if len(calls) == 1 else ():
        for inner in getattr(method, "concrete_functions", ()):
            if inner.name.decode() == calls[0].get_attr("f").name and (
                forwarder := _forwarder(inner, calls[0], old, entry, function)
            ):
                yield name, forwarder


def _forwarder(inner: Any, call: tf.Operation, old: Any, entry: Entry, function: _Flat) -> Any:
    """A function with the arguments and results of `inner` that calls the converted signature.

    The old signature is the op `call` of `inner`, with its tensors in another order. Returns None
    if it does anything more than that.
    """
    args, kwargs = inner.structured_input_signature
    leaves = tf.nest.flatten((args, inner.structured_outputs))
    if kwargs or not all(isinstance(leaf, tf.TensorSpec) for leaf in leaves):
        return None
    inputs = [tensor.name for tensor in old.inputs[: len(entry.inputs)]]
    passed = [tensor.name for tensor in call.inputs[: len(tf.nest.flatten(args))]]
    outputs = [tensor.op.inputs[0].name for tensor in old.outputs]
    returned = [tensor.name for tensor in call.outputs]
    if sorted(inputs) != sorted(passed) or sorted(outputs) != sorted(returned):
        return None

    def method(*given: Any) -> Any:
        by_name = dict(zip(passed, tf.nest.flatten(given)))
        results = dict(zip(outputs, function(*(by_name[name] for name in inputs))))
        return _packed(inner, [results[name] for name in returned])

    specs = [_spec(entry.inputs[inputs.index(name)]) for name in passed]
    return tf.function(method, tf.nest.pack_sequence_as(args, specs), autograph=False)


def _edit_graph(path: Location) -> None:
    """Makes the changes that `tf.saved_model.save` has no way to be asked for."""
    file = path / "saved_model.pb"
    saved = tf_private.SavedModel.FromString(file.read_bytes())
    (meta_graph,) = saved.meta_graphs
    objects = meta_graph.object_graph_def.nodes
    pieces = objects[children(objects[0])[PIECES]]
    trim_checkpoint_functions(meta_graph, pieces)
    add_finalizer(meta_graph, pieces)
    serving.prepare_for_sessions(meta_graph.graph_def, path)
    file.remove()  # On ram://, TensorFlow 2.20 appends to a file that is there.
    file.write_bytes(saved.SerializeToString(deterministic=True))


def _stream_weights(path: Location, pieces: Pieces, read: Callable[[Source], tf.Tensor]) -> None:
    """Rewrites the model's checkpoint with the real blocks in place of their stand-ins."""
    prefix = f"{PIECES}/.ATTRIBUTES/"
    others = {key: t for key, t in checkpoint.dtypes(path).items() if not key.startswith(prefix)}
    kept = ((key, checkpoint.read(path, key, dtype)) for key, dtype in others.items())
    # A generator expression would hold on to each block while the next variable is read.
    blocks = itertools.starmap(lambda name, block: (prefix + name, block), pieces.values(read))
    checkpoint.replace(path, itertools.chain(kept, blocks))
