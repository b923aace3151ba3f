"""Adds nodes to a graph, as in `b.Mul(x, 2)`, and rewrites graphs node by node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import attrs as attr_values
from tf_dtensor_rewrite.graph import inference, ops, rank_limits
from tf_dtensor_rewrite.graph.ir import Graph, Node, Origin, Value
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.layouts.sizes import Size, Symbol


class Builder:
    """Appends nodes to a list.

    Any op is a method: `b.ConcatV2([x, y], 0)`, `b.Sum(x, [1], keep_dims=True)`. Operands are
    values, or numbers that become constants. Attributes that follow from the operands are filled
    in, shapes are inferred, and an op on small constants is computed on the spot.

    Callers need not think of the limits of kernels. A size or an index that does not fit int32
    becomes int64, and takes the int32 operands that must match it along. An op whose kernel
    refuses the rank of its operands is built from ops of lower rank (`rank_limits.py`).

    Attributes:
        mesh, device, origin: Given to every new node.
        symbols: The scalar that holds the value of each given symbol.
    """

    def __init__(self, nodes: list[Node] | None = None, mesh: Mesh | None = None) -> None:
        self.nodes: list[Node] = [] if nodes is None else nodes
        self.mesh = mesh
        self.device = ""
        self.origin = Origin()
        self.symbols: dict[Symbol, Value] = {}

    def at(self, node: Node) -> Builder:
        """Makes the next nodes stand where `node` does, and come from its source line."""
        self.mesh, self.device, self.origin = node.mesh, node.device, node.origin
        return self

    def on(self, device: str) -> Builder:
        self.device = device
        return self

    def add(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: dict[str, Any],
        outputs: Sequence[Value],
        regions: tuple[Graph, ...] = (),
    ) -> Node:
        """Appends a node exactly as given."""
        node = Node(
            op, list(inputs), attrs, list(outputs), "", self.device, self.mesh, self.origin, regions
        )
        self.nodes.append(node)
        return node

    def emit(self, op: str, inputs: Sequence[Value], attrs: dict[str, Any]) -> list[Value]:
        """Appends an op whose attributes are all given, or the constants that it comes to."""
        if any(value.dtype is tf.int64 for value in inputs):
            inputs, attrs = self._with_wide_integers(op, inputs, attrs)
        if built := rank_limits.in_lower_rank(self, op, inputs, attrs):
            return [built]
        outputs = inference.infer(op, inputs, attrs)
        if outputs and all(value.const is not None for value in outputs):
            return [self.const(value.const, value.dtype) for value in outputs]
        return list(self.add(op, inputs, attrs, outputs).outputs)

    def _with_wide_integers(
        self, op: str, inputs: Sequence[Value], attrs: dict[str, Any]
    ) -> tuple[list[Value], dict[str, Any]]:
        """Where operands that must have one dtype mix int32 and int64, makes them all int64."""
        names = [a.type_attr for a in ops.op_def(op).input_arg for _ in ops.arg_dtypes(a, attrs)]
        wide = {
            name
            for name, value in zip(names, inputs)
            if name and value.dtype is tf.int64 and attrs[name] in (tf.int32, tf.int64)
        }
        inputs = [
            self.cast(value, tf.int64) if name in wide and value.dtype is tf.int32 else value
            for name, value in zip(names, inputs, strict=True)
        ]
        narrow = [name for name in wide if attrs[name] is tf.int32]
        return inputs, attrs | dict.fromkeys(narrow, tf.int64) if narrow else attrs

    def const(self, value: Any, dtype: tf.DType | None = None) -> Value:
        """A constant. Python's integers and floats default to 32 bits, as in TensorFlow.

        Integers that int32 cannot hold become int64, even if int32 was asked for.
        """
        if dtype is tf.int32 and not _fits_int32(np.asarray(value)):
            dtype = tf.int64
        array = np.asarray(value, dtype.as_numpy_dtype if dtype else None)
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            narrow = {"i": np.int32, "f": np.float32 if array.size else np.int32}
            fits = array.dtype.kind != "i" or _fits_int32(array)
            array = array.astype(narrow.get(array.dtype.kind, array.dtype)) if fits else array
        dtype = dtype or tf.as_dtype(array.dtype)
        output = Value(dtype, array.shape, const=array)
        return self.add("Const", (), {"dtype": dtype}, [output]).output

    def size(self, size: int | Size) -> Value:
        """A size as an integer scalar, which for a `Size` is computed at run time."""
        if not isinstance(size, Size):
            return self.const(size)
        terms = []
        for product, count in size.terms:
            factors = [self.symbols[symbol] for symbol in product]
            factors += [self.const(count)] if count != 1 or not product else []
            terms.append(functools.reduce(self.Mul, factors))
        return functools.reduce(self.AddV2, terms)

    def cast(self, value: Value, dtype: tf.DType) -> Value:
        return value if value.dtype == dtype else self.Cast(value, DstT=dtype)

    def shape(self, value: Value, changes: dict[int, int] | None = None) -> Value:
        """The shape of a value as a vector, with some sizes changed. It may have unknown sizes."""
        sizes = [(changes or {}).get(dim, size) for dim, size in enumerate(value.sizes)]
        if value.shape is not None and None not in sizes:
            return self.const(sizes)
        is_long = any(size and size >= 2**31 for size in value.sizes)
        measured = self.Shape(value, out_type=tf.int64 if is_long else tf.int32)
        if not changes:
            return measured
        entries = zip(sizes, self.Unpack(measured, num=len(sizes)))
        return self.Pack([entry if size is None else size for size, entry in entries])

    def reshape(self, value: Value, shape: Sequence[int | None]) -> Value:
        """Reshapes, if that changes anything. At most one size may be unknown."""
        if value.shape == tuple(shape):
            return value
        return self.Reshape(value, [-1 if size is None else size for size in shape])

    def view(self, value: Value, shape: Sequence[int]) -> Value:
        """As `reshape`, but straight from what the value is itself a view of."""
        source = value.node.inputs[0] if value.node and value.node.op in ops.VIEWS else None
        if source and source.is_static and value.shape != tuple(shape):
            return self.view(source, shape)
        return self.reshape(value, shape)

    def iota(
        self, size: int | Value, dim: int = 0, rank: int = 1, dtype: tf.DType = tf.int32
    ) -> Value:
        """0, 1, 2, ... along one dimension of a tensor that broadcasts along the others."""
        indices = self.Range(self.const(0, dtype), size, 1)
        return self.reshape(indices, [indices.sizes[0] if d == dim else 1 for d in range(rank)])

    def concat(self, values: Sequence[Value], dim: int) -> Value:
        return values[0] if len(values) == 1 else self.ConcatV2(list(values), dim)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.op, op)

    def op(self, op: str, *args: Any, **given: Any) -> Any:
        """Appends any op. Returns its one output, or a list if it can have several."""
        declared, single = _signature(op)
        attrs = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
        groups = [
            arg if listed else [arg] for arg, (*_, listed) in zip(args, declared, strict=True)
        ]
        for group, (_, type_attr, _, _, _) in zip(groups, declared):
            if type_attr and (known := [v.dtype for v in group if isinstance(v, Value)]):
                attrs.setdefault(type_attr, known[0])
        inputs = []
        for group, (dtype, type_attr, count_attr, types_attr, _) in zip(groups, declared):
            dtype = dtype or attrs.get(type_attr)
            values = [v if isinstance(v, Value) else self.const(v, dtype) for v in group]
            if type_attr and values:
                attrs.setdefault(type_attr, values[0].dtype)
            if count_attr:
                attrs[count_attr] = len(values)
            if types_attr:
                attrs[types_attr] = tuple(value.dtype for value in values)
            inputs += values
        outputs = self.emit(op, inputs, attr_values.defaults(op) | attrs)
        return outputs[0] if single else outputs


def _fits_int32(array: np.ndarray) -> bool:
    return not array.size or bool(array.min() >= -(2**31) and array.max() < 2**31)


@functools.cache
def _signature(op: str) -> tuple[list[tuple[Any, str, str, str, bool]], bool]:
    """An op's arguments, and whether it has just one output."""
    signature = ops.op_def(op)

    def is_list(arg: Any) -> bool:
        return bool(arg.number_attr or arg.type_list_attr)

    declared = [
        (a.type and tf.as_dtype(a.type), a.type_attr, a.number_attr, a.type_list_attr, is_list(a))
        for a in signature.input_arg
    ]
    return declared, len(signature.output_arg) == 1 and not is_list(signature.output_arg[0])


Visitor = Callable[[Builder, Node], Sequence[Value] | None]
"""Builds what replaces a node and returns its outputs, or returns None to keep the node."""


def rewrite_nodes(graph: Graph, visit: Visitor, *, regions: bool = True) -> Graph:
    """Offers each node to `visit`, in order and with its operands already rewritten. In place.

    What waited for a replaced node waits for the last node built in its stead, and the new nodes
    wait for whatever it did.
    """
    b = Builder()
    values: dict[Value, Value] = {}
    stand_ins: dict[Node, tuple[Node, ...]] = {}

    def controls(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(new for node in nodes for new in stand_ins.get(node, (node,))))

    for node in graph.nodes:
        node.inputs = [values.get(value, value) for value in node.inputs]
        if node.controls:
            node.controls = controls(node.controls)
        for region in node.regions if regions else ():
            rewrite_nodes(region, visit)
        start = len(b.nodes)
        outputs = visit(b.at(node), node)
        if outputs is None:
            b.nodes.append(node)
            continue
        values.update(zip(node.outputs, outputs, strict=True))
        for new in b.nodes[start:] if node.controls else ():
            new.controls = tuple(dict.fromkeys(new.controls + node.controls))
        stand_ins[node] = (b.nodes[-1],) if len(b.nodes) > start else node.controls
    graph.nodes = b.nodes
    graph.results = [values.get(value, value) for value in graph.results]
    graph.targets = list(controls(graph.targets))
    return graph
