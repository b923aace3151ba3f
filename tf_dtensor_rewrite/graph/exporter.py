"""Writes a Graph as a GraphDef or as a function, with its regions in the library."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import attrs as attr_values
from tf_dtensor_rewrite.graph import ops
from tf_dtensor_rewrite.graph.annotations import spell_annotation
from tf_dtensor_rewrite.graph.importer import region_attrs
from tf_dtensor_rewrite.graph.inference import FOLD_LIMIT
from tf_dtensor_rewrite.graph.ir import CALLS, LOOPS, Graph, Node, Value
from tf_dtensor_rewrite.graph.names import unique_names
from tf_dtensor_rewrite.graph.shapes import tensor_shapes
from tf_dtensor_rewrite.tf_private import COLOCATION, FunctionDef, GraphDef, NodeDef

_PRODUCER = tf.version.GRAPH_DEF_VERSION


def export_graph(
    graph: Graph,
    outputs: Sequence[str] | None = None,
    *,
    waits: Mapping[str, Sequence[Node]] | None = None,
    annotate: bool = True,
    prefix: str = "",
) -> GraphDef:
    """Writes a GraphDef, in which parameters are placeholders.

    Args:
        outputs: Names by which to fetch the results and then the targets, as `import_graph` takes
            them. By default they are `output_0`, `output_1`, ...
        waits: For each of those names, the nodes that a fetch of it must run. By default, the
            targets that have no name of their own among the outputs.
        annotate: Whether to record shapes, layouts and meshes, for a later import.
        prefix: Starts the name of every function in the library. A digest of its body ends it, so
            that any two exported graphs can be imported into one.
    """
    writer = _Writer(graph, prefix, annotate, _named_by_digest)
    graph_def = GraphDef(versions={"producer": _PRODUCER})
    nodes = [_placeholder(value) for value in graph.params] + graph.nodes
    aliases = {param: node.output for param, node in zip(graph.params, nodes)}
    fetches = _fetches(graph, outputs, waits)
    names = unique_names(nodes, taken=[node.name for node in fetches]) | {
        n: n.name for n in fetches
    }

    def reference(value: Value) -> str:
        value = aliases.get(value, value)
        return names[value.node] + (f":{value.index}" if value.index else "")

    for node in nodes + fetches:
        writer.write(graph_def.node.add(), node, names, reference)
    graph_def.library.function.extend(writer.functions.values())
    return graph_def


def export_functions(graph: Graph, prefix: str) -> list[FunctionDef]:
    """Writes the graph as a function, which comes last, after those that it calls."""
    writer = _Writer(graph, prefix, False, _named_by_count)
    writer.function(graph)
    return list(writer.functions.values())


_Namer = Callable[[str, FunctionDef, int], str]
"""Names a function, given a stem, its body and the number of functions written before it."""


def _named_by_digest(stem: str, body: FunctionDef, count: int) -> str:
    digest = hashlib.sha256(body.SerializeToString(deterministic=True)).hexdigest()[:16]
    return f"{re.sub('_[0-9a-f]{16}$', '', stem)}_{digest}"


def _named_by_count(stem: str, body: FunctionDef, count: int) -> str:
    return f"{stem}_{count}"


class _Writer:
    """Writes nodes, and collects the functions that they call.

    Attributes:
        opaque: The functions that came with the graph, and that no pass has looked into.
    """

    def __init__(self, graph: Graph, prefix: str, annotate: bool, namer: _Namer) -> None:
        self.opaque, self.prefix, self.annotate, self.namer = graph.library, prefix, annotate, namer
        self.functions: dict[str, FunctionDef] = {}
        self.written: dict[Graph, str] = {}
        self.colocatable: tuple[object, set[str]] = None, set()  # For the latest `names`.

    def function(self, graph: Graph) -> str:
        """Adds a graph to the library, once, and returns its name there."""
        if graph in self.written:
            return self.written[graph]
        proto = FunctionDef(attr={k: attr_values.encode(v) for k, v in graph.attrs.items()})
        params = {value: f"arg_{index}" for index, value in enumerate(graph.params)}
        names = unique_names(graph.nodes, taken=list(params.values()))

        def reference(value: Value) -> str:
            return params.get(value) or f"{names[value.node]}:{_port(value)}"

        for index, (value, name) in enumerate(params.items()):
            proto.signature.input_arg.add(name=name, type=value.dtype.as_datatype_enum)
            for key, attr in _type_attrs([value]).items() if self.annotate else ():
                proto.arg_attr[index].attr[key].CopyFrom(attr_values.encode(attr))
        for node in graph.nodes:
            self.write(proto.node_def.add(), node, names, reference)
        for index, value in enumerate(graph.results):
            proto.signature.output_arg.add(name=f"out_{index}", type=value.dtype.as_datatype_enum)
            proto.ret[f"out_{index}"] = reference(value)
        for index, node in enumerate(graph.targets):
            proto.signature.control_output.append(f"effect_{index}")
            proto.control_ret[f"effect_{index}"] = names[node]
        proto.signature.is_stateful = any(ops.effect(node) for node in graph.nodes)
        name = self.namer(self.prefix + (graph.name or "region"), proto, len(self.functions))
        proto.signature.name = self.written[graph] = name
        self.functions[name] = proto
        return name

    def write(
        self, proto: NodeDef, node: Node, names: dict[Any, str], reference: Callable[[Value], str]
    ) -> None:
        attrs = node.attrs | _region_types(node) if node.regions else node.attrs
        attrs = attrs | _annotations(node) if self.annotate else attrs
        op, attrs = spell_annotation(node, attrs)
        if COLOCATION in attrs:
            attrs = attrs | {COLOCATION: self._colocations(attrs[COLOCATION], names)}
        template, callees = _template(op, tuple(attrs.items()))
        proto.MergeFromString(template)
        proto.name, proto.device = names[node], node.device
        proto.input.extend(map(reference, node.inputs))
        if node.controls:
            proto.input.extend(f"^{names[control]}" for control in node.controls)
        if node.op == "Const" and (const := node.output.const) is not None:
            proto.attr["value"].tensor.MergeFromString(_tensor(const, node.output.dtype))
        for callee in callees:
            self._keep(callee)
        if region_attrs(node.op) == ("branches",):
            for region in node.regions:
                proto.attr["branches"].list.func.add(name=self.function(region))
        else:
            for name, region in zip(region_attrs(node.op), node.regions):
                proto.attr[name].func.name = self.function(region)

    def _colocations(self, groups: Sequence[str], names: dict[Any, str]) -> tuple[str, ...]:
        """Leaves out the ops that are gone: TensorFlow refuses to colocate with one."""
        if self.colocatable[0] is not names:
            self.colocatable = names, {f"loc:@{name}" for name in names.values()}
        return tuple(group for group in groups if group in self.colocatable[1])

    def _keep(self, name: str) -> None:
        """Carries over a function that no pass has looked into, with those that it calls."""
        if name in self.opaque and name not in self.functions:
            for proto in self.opaque[name].node_def:
                for callee in (proto.op, *_callees(proto)):
                    self._keep(callee)
            self.functions[name] = self.opaque[name]


@functools.lru_cache(maxsize=1 << 13)
def _template(op: str, items: tuple[tuple[str, Any], ...]) -> tuple[bytes, list[str]]:
    proto = NodeDef(op=op, attr=attr_values.encode_all(op, dict(items)))
    return proto.SerializeToString(deterministic=True), list(_callees(proto))


def _callees(proto: NodeDef) -> Iterator[str]:
    for attr in proto.attr.values():
        yield from (callee.name for callee in (attr.func, *attr.list.func) if callee.name)


def _tensor(array: np.ndarray, dtype: tf.DType) -> bytes:
    if array.size > FOLD_LIMIT or array.dtype == object:
        return bytes(tf.make_tensor_proto(array, dtype).SerializeToString())
    return _small_tensor(array.tobytes(), array.shape, dtype)


@functools.lru_cache(maxsize=1 << 12)
def _small_tensor(data: bytes, shape: tuple[int, ...], dtype: tf.DType) -> bytes:
    array = np.frombuffer(data, dtype.as_numpy_dtype).reshape(shape)
    return bytes(tf.make_tensor_proto(array, dtype).SerializeToString())


def _port(value: Value) -> str:
    """How a function names an output: by its argument, and its place within that."""
    assert value.node is not None, f"{value} is neither a parameter nor a node's output"
    index = value.index
    *firsts, last = ops.op_def(value.node.op).output_arg
    for arg in firsts:
        if index < (count := len(ops.arg_dtypes(arg, value.node.attrs))):
            return f"{arg.name}:{index}"
        index -= count
    return f"{last.name}:{index}"


def _placeholder(value: Value) -> Node:
    shape = tf.TensorShape(value.shape)
    if value.is_handle:  # Its `shape` is that of what it holds.
        shape = tf.TensorShape(() if value.is_resource else None)
    output = Value(value.dtype, value.shape, value.content, layout=value.layout)
    name = re.sub(r"^[^A-Za-z0-9.]+|[^A-Za-z0-9_./-]", "", value.name)
    return Node("Placeholder", [], {"dtype": value.dtype, "shape": shape}, [output], name)


def _fetches(
    graph: Graph, outputs: Sequence[str] | None, waits: Mapping[str, Sequence[Node]] | None
) -> list[Node]:
    """Nodes for the outputs that do not yet have their names, or do not wait for enough."""
    names = [f"output_{i}" for i in range(len(graph.results))] if outputs is None else outputs
    tensors = [name for name in names if name[0] != "^"][: len(graph.results)]
    actions = [name.lstrip("^") for name in names if name not in tensors]
    unnamed = [node for node in graph.targets if node.name not in actions]
    ports: dict[str, dict[int, Value]] = {}
    controls: dict[str, list[Node]] = {}
    for name, value in zip(tensors, graph.results):
        node_name, _, port = name.partition(":")
        ports.setdefault(node_name, {})[int(port or 0)] = value
        controls.setdefault(node_name, []).extend(unnamed if waits is None else waits[name])
    fetches = []
    for name, values in ports.items():
        is_named = all(_address(value) == (name, port) for port, value in values.items())
        if controls[name] or not is_named:
            fetches.append(_identity(name, values, tuple(dict.fromkeys(controls[name]))))
    present = {node.name for node in graph.nodes}
    for name in (name for name in actions if name not in ports):
        needed = graph.targets if waits is None else waits[f"^{name}"]
        if name not in present or (waits is not None and needed):
            fetches.append(Node("NoOp", [], {}, [], name, controls=tuple(needed)))
    return fetches


def _address(value: Value) -> tuple[str, int]:
    return value.node.name if value.node else value.name, value.index


def _identity(name: str, values: Mapping[int, Value], controls: tuple[Node, ...]) -> Node:
    """A node with each value at its port. The ports in between repeat one of the values."""
    filler = next(iter(values.values()))
    inputs = [values.get(port, filler) for port in range(max(values) + 1)]
    dtypes = tuple(value.dtype for value in inputs)
    op, attrs = ("IdentityN", {"T": dtypes}) if dtypes[1:] else ("Identity", {"T": dtypes[0]})
    copies = [Value(v.dtype, v.shape, v.content, layout=v.layout) for v in inputs]
    device = inputs[0].node.device if inputs[0].node else ""
    mesh = inputs[0].layout.mesh if inputs[0].layout else None
    return Node(op, inputs, attrs, copies, name, device, mesh, controls=controls)


def _region_types(node: Node) -> dict[str, Any]:
    """The attributes of a call, a branch or a loop that only repeat its values' types."""
    inputs, outputs = (tuple(v.dtype for v in vs) for vs in (node.region_inputs, node.outputs))
    attrs: dict[str, Any] = {"T": inputs} if node.op in LOOPS else {"Tin": inputs, "Tout": outputs}
    return attrs if node.op in CALLS else attrs | {"output_shapes": tensor_shapes(node.outputs)}


def _annotations(node: Node) -> dict[str, Any]:
    extra = {"_mesh": node.mesh, "_once": node.once}
    return _type_attrs(node.outputs) | {name: value for name, value in extra.items() if value}


def _type_attrs(values: Sequence[Value]) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    shapes = tensor_shapes(values)
    if any(shape.rank is not None for shape in shapes):
        attrs["_output_shapes"] = shapes
    if len(values) == 1 and values[0].is_resource and values[0].content:
        attrs["_handle_dtypes"] = (values[0].content,)
        attrs["_handle_shapes"] = (tf.TensorShape(values[0].shape),)
    if any(value.layout for value in values):
        attrs["_layout"] = tuple(value.layout or "" for value in values)
    return attrs
