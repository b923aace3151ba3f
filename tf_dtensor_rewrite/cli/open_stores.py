"""Makes a converted graph take one store for each device, instead of a handle for each piece.

f(x, w, b, count):                    f(x, store):
    y = x @ Read(w) + Read(b)             pack, = OptionalGetValue(Read(store))
    AssignAdd(count, 1)         ->        w, b = OptionalGetValue(pack)
                                          y = x @ w + b
                                          AssignAdd(VarHandleOp("count-piece_0"), 1)
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.cli.model import Converted, Feed
from tf_dtensor_rewrite.cli.store import Piece, Store
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.shapes import tensor_shapes


def needing_handles(entries: Iterable[Converted]) -> set[Feed]:
    """The feeds with which some entry does more than read a value at its top level."""
    found = set()
    for graph, feeds in entries:
        used = {v for node in graph.nodes if node.op != "ReadVariableOp" for v in node.inputs}
        used.update(graph.results)
        found |= {feed for param, feed in zip(graph.params, feeds) if param in used}
    return found


def open_stores(converted: Converted, stores: Sequence[Store]) -> Converted:
    """The graph with stores in place of their pieces among its parameters. It changes in place."""
    graph, b = converted.graph, Builder()
    params = dict(zip(converted.feeds, graph.params))
    values: dict[Value, Value] = {}
    for store in stores:
        taken = {p: params.pop(p.feed) for p in store.packed + store.variables if p.feed in params}
        if not taken:
            continue
        params[store.feed] = handle = store.feed.source.value.like()
        b.on(store.device)
        values |= {taken[piece]: value for piece, value in _unpack(b, handle, store.packs, taken)}
        _find(b, handle, {piece: taken[piece] for piece in store.variables if piece in taken})
    _replace_reads(graph, values)
    graph.params, graph.nodes = list(params.values()), b.nodes + graph.nodes
    return Converted(graph, list(params))


def _unpack(
    b: Builder, store: Value, packs: Sequence[Sequence[Piece]], wanted: Container[Piece]
) -> Iterator[tuple[Piece, Value]]:
    """The value of each wanted piece that lies in one of a store's packs."""

    def items(optional: Value, values: list[Value]) -> list[Value]:
        dtypes = tuple(value.dtype for value in values)
        attrs = {"output_types": dtypes, "output_shapes": tensor_shapes(values)}
        return b.add("OptionalGetValue", [optional], attrs, values).outputs

    if not packs:
        return
    read = b.add("ReadVariableOp", [store], {"dtype": tf.variant}, [Value(tf.variant, ())])
    for pack, optional in zip(packs, items(read.output, [Value(tf.variant, ()) for _ in packs])):
        if any(piece in wanted for piece in pack):
            values = items(optional, [Value(piece.dtype, piece.shape) for piece in pack])
            yield from ((piece, value) for piece, value in zip(pack, values) if piece in wanted)


def _find(b: Builder, store: Value, handles: Mapping[Piece, Value]) -> None:
    """Makes each handle the output of an op that finds its variable on the store's device."""
    colocation, controls = {}, []
    if handles and not b.device:
        anchor = b.add("Identity", [store], {"T": tf.resource}, [store.like()])
        anchor.name = f"beside_{store.name}"
        colocation, controls = {tf_private.COLOCATION: (f"loc:@{anchor.name}",)}, [anchor]
    for piece, handle in handles.items():
        shape = tf.TensorShape(piece.shape)
        attrs = {"dtype": piece.dtype, "shape": shape, "shared_name": piece.name} | colocation
        b.add("VarHandleOp", [], attrs, [handle]).controls = tuple(controls)


def _replace_reads(graph: Graph, values: Mapping[Value, Value]) -> None:
    """Uses each handle's value instead of reading it.

    A read that waits for other nodes becomes an Identity, so that its users still wait for them.
    """
    replaced: dict[Value, Value] = {}
    removed: set[Node] = set()
    for node in graph.nodes:
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        node.controls = tuple(control for control in node.controls if control not in removed)
        if node.op == "ReadVariableOp" and node.inputs[0] in values:
            value = values[node.inputs[0]]
            if node.controls:
                node.op, node.inputs, node.attrs = "Identity", [value], {"T": value.dtype}
            else:
                replaced[node.output] = value
                removed.add(node)
    graph.nodes = [node for node in graph.nodes if node not in removed]
    graph.targets = [node for node in graph.targets if node not in removed]
    graph.results = [replaced.get(value, value) for value in graph.results]
