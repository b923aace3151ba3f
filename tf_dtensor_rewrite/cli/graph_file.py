"""A GraphDef in binary or text: reads it, and writes what it becomes."""

import dataclasses
import io
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from google.protobuf import message, text_format

from tf_dtensor_rewrite.cli.boundary import block_of
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.model import Converted, Entry, Feed, Rewrite, Runner, Source, sources_of
from tf_dtensor_rewrite.cli.serving import session_config
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.graph.exporter import export_graph
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.tf_private import GraphDef

_IS_TEXT = {".pb": False, ".pbtxt": True, ".txtpb": True, ".textproto": True, ".txt": True}


class GraphFile:
    """The tensors among the outputs are one entry. Each op, such as an initialiser, is another."""

    def __init__(self, path: Location, outputs: Sequence[str]) -> None:
        self.path, self.outputs = path, list(dict.fromkeys(filter(None, outputs)))
        self.graph_def, self.is_text = _read(path)
        if not self.outputs:
            raise ValueError(
                f"{path} is a GraphDef: name the tensors or ops that will be fetched, as "
                f"--outputs={self.graph_def.node[-1].name}."
            )
        whole = import_graph(self.graph_def, self.outputs)
        sources = {node.name: source for node in whole.nodes if (source := _source(node))}
        ops = {node.name for node in whole.targets}
        fetches = [[f"^{name.lstrip('^')}"] for name in self.outputs if name.lstrip("^") in ops]
        fetches.append([name for name in self.outputs if name.lstrip("^") not in ops])
        self.entries = [
            Entry(",".join(names).lstrip("^"), self.graph_def, self._needed(names, sources), names)
            for names in fetches
            if names
        ]

    def _needed(self, outputs: Sequence[str], sources: Mapping[str, Source]) -> dict[str, Source]:
        params = {name: source.value.like() for name, source in sources.items()}
        graph = import_graph(self.graph_def, outputs, inputs=params)
        users = graph.users()
        return {n: sources[n] for n, v in params.items() if users[v] or v in graph.results}

    def write(self, converted: Mapping[Entry, Converted], path: Location) -> None:
        feeds = list(dict.fromkeys(feed for each in converted.values() for feed in each.feeds))
        # What stays whole keeps its own node, and with it its name and any default value.
        whole = [feed for feed in feeds if not feed.device]
        graph = import_graph(self._pinned(), [feed.source.name for feed in whole])
        values = dict(zip(whole, graph.results))
        kept = {feed.source.name: value for feed, value in values.items()}
        b = Builder(graph.nodes)
        values |= {feed: _piece(b, feed) for feed in feeds if feed.device}
        graph.results, names = [], []
        for entry, (part, part_feeds) in converted.items():
            outer = {param: values[feed] for param, feed in zip(part.params, part_feeds)}
            for node in part.nodes:
                node.name, node.inputs = "", [outer.get(value, value) for value in node.inputs]
            graph.nodes += part.nodes
            if part.results:
                names = list(entry.outputs)
                graph.results = [
                    kept.get(name.removesuffix(":0")) or _after(b, outer.get(v, v), part.targets)
                    for name, v in zip(names, part.results)
                ]
            else:
                graph.nodes.append(Node("NoOp", [], {}, [], entry.name, controls=(*part.targets,)))
        self._save(export_graph(graph, names, annotate=False), path)

    def write_after_passes(self, rewrite: Rewrite, path: Location) -> None:
        graph_def = self._pinned()
        layouts = {s.name: s.layout for s in sources_of(self.entries) if s.layout}
        for node in graph_def.node:
            if node.name in layouts:
                node.attr["_layout"].list.s[:] = [layouts[node.name].to_string().encode()]
        self._save(rewrite(graph_def, self.outputs), path)

    def _pinned(self) -> GraphDef:
        """The graph, with the shapes of its inputs as they now are."""
        inputs = {s.name: s.value for s in sources_of(self.entries) if s.kind == "input"}
        for node in self.graph_def.node:
            if node.name in inputs and inputs[node.name].shape is not None:
                shape = tf.TensorShape(inputs[node.name].shape).as_proto()
                node.attr["shape"].shape.CopyFrom(shape)
        return self.graph_def

    def _save(self, graph_def: GraphDef, path: Location) -> None:
        if _IS_TEXT.get(path.suffix.lower(), self.is_text):
            path.write_text(text_format.MessageToString(graph_def))
        else:
            path.write_bytes(graph_def.SerializeToString(deterministic=True))

    def runner(self, path: Location) -> Runner:
        graph_def, _ = _read(path)
        for nodes in (graph_def.node, *(each.node_def for each in graph_def.library.function)):
            for node in nodes:
                if node.op in ANNOTATIONS:  # DTensor's ops have no kernels, and change no value.
                    dtype, node.op, node.device = node.attr["T"].type, "Identity", ""
                    del node.input[1:]
                    node.attr.clear()
                    node.attr["T"].type = dtype
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(graph_def, name="")
        options = session_config(len(tf.config.list_logical_devices("CPU")))
        session = tf.compat.v1.Session(graph=graph, config=options)

        def run(entry: Entry, inputs: Mapping[Source, np.ndarray]) -> Mapping[str, np.ndarray]:
            fetches = {name: _fetch(name) for name in entry.outputs}
            found = session.run(fetches, {f"{s.name}:0": value for s, value in inputs.items()})
            return {name: value for name, value in found.items() if value is not None}

        return run


def _fetch(output: str) -> str:
    """An output as a session names it: `^init` is the op `init`, and `y` is the tensor `y:0`."""
    if output.startswith("^"):
        return output[1:]
    return output if ":" in output else f"{output}:0"


def _read(path: Location) -> tuple[GraphDef, bool]:
    """The graph in a file, and whether the file is text."""
    data = path.read_bytes()
    try:
        graph_def, is_text = GraphDef.FromString(data), False
    except message.DecodeError:
        graph_def = GraphDef()
    if not graph_def.node or not all(node.name and node.op for node in graph_def.node):
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
            graph_def, is_text = text_format.Parse(text, GraphDef()), True
        except (UnicodeDecodeError, text_format.ParseError, RecursionError) as error:
            detail = f" As text: {str(error)[:200]}" if _IS_TEXT.get(path.suffix.lower()) else ""
            raise ValueError(
                f"Cannot parse {path} as a GraphDef, in binary or in UTF-8 text: it is truncated, "
                f"corrupt or another kind of file.{detail}"
            ) from None
    if not graph_def.node:
        raise ValueError(f"{path} is empty: it holds no GraphDef with any ops.")
    return graph_def, is_text


def _source(node: Node) -> Source | None:
    if len(node.outputs) != 1 or (node.inputs and node.op != "PlaceholderWithDefault"):
        return None
    value = dataclasses.replace(node.output, node=None)
    if value.is_resource:
        return Source(node.name, "variable" if value.content else "capture", value)
    if node.op.startswith("Placeholder"):
        return Source(node.name, "input", value)
    is_weight = node.op == "Const" and value.rank and value.dtype.is_floating
    return Source(node.name, "constant", value) if is_weight else None


def _piece(b: Builder, feed: Feed) -> Value:
    """A node for one piece of a weight: a constant with its block, or a variable of that shape."""
    value, layout = feed.source.value, feed.source.layout
    assert layout is not None
    name = f"{feed.source.name}/piece_{layout.mesh.devices.index(feed.device)}"
    if value.const is None:
        shape = tf.TensorShape(layout.local_shape(value.sizes))
        piece = b.on(feed.device).VarHandleOp(dtype=value.content, shape=shape, shared_name=name)
    else:
        piece = b.on(feed.device).const(block_of(tf.constant(value.const), feed).numpy())
    b.nodes[-1].name = name
    return piece


def _after(b: Builder, value: Value, effects: Sequence[Node]) -> Value:
    """A value that is not ready until the effects have happened."""
    if not effects:
        return value
    copy = b.on("").add("Identity", [value], {"T": value.dtype}, [value.like()])
    copy.controls = tuple(effects)
    return copy.output
