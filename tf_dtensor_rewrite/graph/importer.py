"""Reads a GraphDef into a Graph, keeping names, devices and control dependencies."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.errors import LayoutError, MeshError, UnsupportedError, suggestion
from tf_dtensor_rewrite.graph import attrs as attr_values
from tf_dtensor_rewrite.graph import ops
from tf_dtensor_rewrite.graph.annotations import read_annotation
from tf_dtensor_rewrite.graph.collector import collector_paused
from tf_dtensor_rewrite.graph.ir import BRANCHES, CALLS, LOOPS, Graph, Node, Origin, Value
from tf_dtensor_rewrite.graph.per_device import MARKER, read_marker
from tf_dtensor_rewrite.graph.shapes import merge_shapes, shape_of
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.tf_private import GraphDef, NodeDef

MAX_NESTING = 100


Locator = Callable[[str, str], str]
"""Finds the source line of an op from its function's name (empty at the top) and its own."""


def region_attrs(op: str) -> tuple[str, ...]:
    """The attributes that name the regions of an op."""
    if op in BRANCHES:
        return ("branches",) if op.endswith("Case") else ("then_branch", "else_branch")
    if op in LOOPS:
        return ("cond", "body")
    return ("f",) if op in CALLS else ()


@collector_paused()
def import_graph(
    graph_def: GraphDef,
    outputs: Sequence[str],
    *,
    inputs: Mapping[str, Value] | None = None,
    locate: Locator | None = None,
    prune: bool = True,
) -> Graph:
    """Reads a GraphDef.

    Args:
        outputs: Tensors (`y`, `y:1`) that become results, and ops (`^y`, or one without outputs)
            that become targets.
        inputs: Parameters that stand in for the placeholders of these names. Other placeholders
            stay nodes.
        locate: Finds source lines.
        prune: Whether to leave out the nodes that no output needs.
    """
    reader = _Reader(graph_def, locate, prune)
    graph = reader.read("", graph_def.node, inputs or {}, outputs, ())
    graph.library = reader.library
    return graph


class _Reader:
    """Reads the top level of one GraphDef, and each function that it comes to."""

    def __init__(self, graph_def: GraphDef, locate: Locator | None, prune: bool) -> None:
        self.library = {f.signature.name: f for f in graph_def.library.function}
        self.locate, self.prune = locate, prune

    def read(
        self,
        function: str,
        protos: Iterable[NodeDef],
        params: Mapping[str, Value],
        outputs: Sequence[str],
        callers: tuple[str, ...],
    ) -> Graph:
        by_name: dict[str, NodeDef] = {}
        for proto in protos:
            if by_name.setdefault(proto.name, proto) is not proto:
                raise UnsupportedError(f"Two ops of the graph are named {proto.name!r}.")
        edges = {name: list(proto.input) for name, proto in by_name.items() if name not in params}
        roots = [_node_name(output) for output in outputs] + ([] if self.prune else list(edges))
        locate = self.locate and functools.cache(functools.partial(self.locate, function))
        nodes = {
            name: self._node(by_name[name], Origin(by_name[name].op, name, locate), callers)
            for name in _sorted(by_name, edges, params, roots)
        }

        def value(reference: str) -> Value:
            name, *port = reference.split(":")
            if name in params:
                return params[name]
            if len(port) == 2 and (callee := self.library.get(by_name[name].op)):
                places = {arg.name: str(i) for i, arg in enumerate(callee.signature.output_arg)}
                port = [places.get(port[0], port[0])]  # A direct call's outputs go by name.
            return _output(nodes[name], port)

        for name, node in nodes.items():
            node.inputs = [value(edge) for edge in edges[name] if edge[0] != "^"]
            _check_arity(node)
            waits = [edge[1:] for edge in edges[name] if edge[0] == "^"]
            node.controls = tuple(nodes[wait] for wait in waits if wait in nodes)
        graph = Graph(list(params.values()), list(nodes.values()), name=function)
        for output in outputs:
            if output[0] == "^" or (output in nodes and not nodes[output].outputs):
                graph.targets.append(nodes[_node_name(output)])
            else:
                graph.results.append(value(output))
        return graph

    def _function(self, name: str, callers: tuple[str, ...]) -> Graph:
        if name not in self.library:
            raise UnsupportedError(f"The graph calls {name!r}, which its library does not hold.")
        if name in callers or len(callers) >= MAX_NESTING:
            raise UnsupportedError(
                f"The function {name!r} calls itself, or lies over {MAX_NESTING} calls deep. "
                "Write the recursion as a tf.while_loop."
            )
        proto = self.library[name]
        params = {}
        for index, arg in enumerate(proto.signature.input_arg):
            params[arg.name] = Value(tf.as_dtype(arg.type), None, name=arg.name)
            if index in proto.arg_attr:
                _read_types([params[arg.name]], _decode(proto.arg_attr[index].attr))
        outputs = [proto.ret[arg.name] for arg in proto.signature.output_arg]
        outputs += [f"^{proto.control_ret[key]}" for key in proto.signature.control_output]
        graph = self.read(name, proto.node_def, params, outputs, (*callers, name))
        graph.attrs = {k: v for k, v in _decode(proto.attr).items() if k != "_input_shapes"}
        return graph

    def _node(self, proto: NodeDef, origin: Origin, callers: tuple[str, ...]) -> Node:
        op = proto.op
        if op in self.library:
            return self._direct_call(proto, origin, callers)
        try:
            attrs = attr_values.decode_all(op, proto.attr)
            op = read_marker(read_annotation(op, attrs), attrs)
            outputs = [Value(dtype, None) for dtype in ops.output_dtypes(op, attrs)]
            _read_types(outputs, attrs)
            mesh = attrs.pop("_mesh", None)
            mesh = Mesh.from_string(mesh) if mesh else None
        except KeyError as missing:
            raise UnsupportedError(f"{origin} lacks its attribute {missing}.") from None
        except (LayoutError, MeshError, UnsupportedError) as error:
            raise type(error)(f"{origin}: {error}") from None
        if op == ops.PER_DEVICE:
            marker = attrs[MARKER]
            origin = dataclasses.replace(origin, op=op if marker.is_edge else marker.kind)
        if op == "Const" and not outputs[0].is_handle and not outputs[0].dtype.is_quantized:
            outputs[0].const = tf.make_ndarray(proto.attr["value"].tensor)
            outputs[0].shape = outputs[0].const.shape
            del attrs["value"]
        regions = []
        for name in region_attrs(op):
            attrs.pop(name, None)
            for callee in proto.attr[name].list.func or [proto.attr[name].func]:
                regions.append(self._function(callee.name, callers))
        node = Node(op, [], attrs, outputs, proto.name, proto.device, mesh, origin, tuple(regions))
        node.once = attrs.pop("_once", False)
        return node

    def _direct_call(self, proto: NodeDef, origin: Origin, callers: tuple[str, ...]) -> Node:
        """Reads a node whose op is a function's name as the call that it is."""
        signature = self.library[proto.op].signature
        call = NodeDef(name=proto.name, op="StatefulPartitionedCall", device=proto.device)
        call.attr["f"].func.name = proto.op
        for attr, args in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
            call.attr[attr].list.SetInParent()
            call.attr[attr].list.type.extend(arg.type for arg in args)
        for name in (name for name in proto.attr if name.startswith("_")):
            call.attr[name].CopyFrom(proto.attr[name])
        return self._node(call, origin, callers)


def _decode(protos: Any) -> dict[str, Any]:
    return {name: attr_values.decode(protos[name]) for name in sorted(protos)}


def _read_types(outputs: list[Value], attrs: dict[str, Any]) -> None:
    """Moves what the attributes say of shapes and layouts onto the values."""
    for value, shape in zip(outputs, attrs.pop("_output_shapes", ())):
        value.shape = None if value.is_handle else shape_of(shape)
    held = zip(attrs.pop("_handle_dtypes", ()), attrs.pop("_handle_shapes", ()))
    for value, (dtype, shape) in zip(outputs, held):
        value.content, value.shape = dtype, shape_of(shape)
    if len(outputs) == 1 and isinstance(attrs.get("shape"), tf.TensorShape) and "dtype" in attrs:
        value = outputs[0]  # A placeholder, or a variable.
        if value.is_resource and attrs["dtype"] != tf.resource:
            value.content, value.shape = attrs["dtype"], shape_of(attrs["shape"])
        elif not value.is_handle:
            value.shape = merge_shapes(shape_of(attrs["shape"]), value.shape)
    layouts = attrs.pop("_layout", ())
    for value, text in zip(outputs, [layouts] if isinstance(layouts, str) else layouts):
        value.layout = Layout.from_string(text) if text not in ("", "empty_layout") else None


def _check_arity(node: Node) -> None:
    if (count := _arity(node.op)) is not None and count != len(node.inputs):
        raise UnsupportedError(f"{node.origin} takes {count} operands, but has {len(node.inputs)}.")


@functools.cache
def _arity(op: str) -> int | None:
    """How many operands an op takes, unless its attributes decide that."""
    args = ops.op_def(op).input_arg
    return None if any(arg.number_attr or arg.type_list_attr for arg in args) else len(args)


def _node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _output(node: Node, port: list[str]) -> Value:
    """The output that a GraphDef calls `node:1`, or a function `node:values:1`."""
    number = port[-1] if port else "0"
    index = int(number) if number.isdigit() else -1
    if len(port) == 2 and not node.regions and len(node.outputs) > 1:
        for arg in ops.op_def(node.op).output_arg:
            if arg.name == port[0]:
                break
            index += len(ops.arg_dtypes(arg, node.attrs))
    if not 0 <= index < len(node.outputs):
        raise UnsupportedError(f"{node.origin} has no output {':'.join(port) or 0}.")
    return node.outputs[index]


def _sorted(
    protos: Mapping[str, NodeDef],
    edges: Mapping[str, list[str]],
    params: Mapping[str, Value],
    roots: Sequence[str],
) -> list[str]:
    """The nodes that the roots need, in the file's order as far as their operands allow."""
    needs: dict[str, list[str]] = {}
    stack = [(root, "The outputs name") for root in roots]
    while stack:
        name, asker = stack.pop()
        if name in needs or name in params:
            continue
        if name not in edges:
            hint = suggestion(name, edges)
            raise UnsupportedError(f"{asker} {name!r}, which is not in the graph.{hint}")
        needs[name] = [need for need in map(_node_name, edges[name]) if need not in params]
        stack += [(need, f"The op {name!r} reads") for need in needs[name] if need not in needs]
    # A depth-first walk. A node is first met unfinished, and finished once all that it needs is.
    finished: dict[str, bool] = {}
    order = []
    work = [name for name in list(protos)[::-1] if name in needs]
    while work:
        name = work[-1]
        if name in finished:
            if not finished[work.pop()]:
                finished[name] = True
                order.append(name)
            continue
        finished[name] = False
        for need in reversed(needs[name]):
            if protos[need].op.endswith("NextIteration"):  # The back edge of a TF1 loop.
                continue
            if finished.get(need) is False:
                raise UnsupportedError(f"The graph has a cycle through {name!r} and {need!r}.")
            if need not in finished:
                work.append(need)
    return order
