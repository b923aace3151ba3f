"""Hands values from one trip of a per-device loop to a later one, packed into optionals."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.layouts import Layout, Mesh


@dataclasses.dataclass(frozen=True, eq=False)
class Parcel:
    """Values that go into one optional.

    Attributes:
        layout: That of the optional. It differs between devices along the pending axes.
    """

    values: Sequence[Value]
    layout: Layout

    def pack(self, b: Builder, values: Sequence[Value]) -> Value:
        attrs = {"Toutput_types": tuple(value.dtype for value in values)}
        return _container(b, "OptionalFromValue", values, attrs, self.layout)

    def none(self, b: Builder) -> Value:
        return _container(b, "OptionalNone", [], {}, self.layout)

    def unpack(self, b: Builder, optional: Value) -> list[Value]:
        attrs = {
            "output_types": tuple(value.dtype for value in self.values),
            "output_shapes": tuple(tf.TensorShape(value.shape) for value in self.values),
        }
        outputs = [dataclasses.replace(value, const=None) for value in self.values]
        b.mesh = self.layout.mesh
        return b.add("OptionalGetValue", [optional], attrs, outputs).outputs


def parcels(values: Sequence[Value]) -> list[Parcel]:
    """Groups values by the axes along which they differ, so that replicas go on sharing theirs."""
    groups = collections.defaultdict(list)
    for value in values:
        assert value.node is not None
        assert value.node.mesh is not None
        mesh, layout = value.node.mesh, value.layout
        axes = layout.axes + layout.pending if layout else tuple(mesh.axes)
        groups[Layout.of(mesh, (), axes)].append(value)
    return [Parcel(group, layout) for layout, group in groups.items()]


class Trips:
    """A loop that is being built. Whoever needs a value carried adds one.

    Attributes:
        b: Builds the body.
    """

    def __init__(self, outer: Builder) -> None:
        self.b, self._outer = Builder(), outer
        self.b.origin = outer.origin
        self._starts: dict[Value, Value] = {}
        self._ends: dict[Value, Value] = {}
        self._counters: dict[Mesh, Value] = {}

    def carry(self, start: Value, like: Value) -> Value:
        """A new parameter of the body. It keeps its value, unless `set_next` says otherwise."""
        param = dataclasses.replace(like.like(), layout=like.layout)
        self._starts[param], self._ends[param] = start, param
        return param

    def carry_constant(self, start: Any, mesh: Mesh) -> Value:
        self._outer.mesh = mesh
        first = self._outer.const(start)
        first.layout = Layout.replicated(mesh, 0)
        return self.carry(first, first)

    def set_next(self, param: Value, value: Value) -> None:
        self._ends[param], value.layout = value, param.layout

    def count(self, mesh: Mesh) -> Value:
        """The number of the trip, which each mesh counts for itself. Puts `b` on that mesh."""
        self.b.mesh = mesh
        if mesh not in self._counters:
            counter = self._counters[mesh] = self.carry_constant(0, mesh)
            self.set_next(counter, self.b.AddV2(counter, 1))
        return self._counters[mesh]

    def pass_on(self, optional: Value, lag: int) -> Value:
        """The optional of `lag` trips ago, through as many carries. It waits for no later one."""
        assert optional.layout is not None
        for _ in range(lag):
            none = _container(self._outer, "OptionalNone", [], {}, optional.layout)
            earlier = self.carry(none, none)
            self.set_next(earlier, optional)
            optional = earlier
        return optional

    def keep(self, optional: Value, lag: int) -> Value:
        """The same through one list, however long the lag. It waits for that of the last trip.

        The list is a ring, with one more slot that holds the empty optional for the first trips.
        """
        layout, outer, b = optional.layout, self._outer, self.b
        if lag < 2:
            return self.pass_on(optional, lag)
        assert layout is not None
        none, attrs = (
            _container(outer, "OptionalNone", [], {}, layout),
            {"element_dtype": tf.variant},
        )
        sizes, types = [outer.const([]), outer.const(lag + 1)], {"shape_type": tf.int32}
        ring = _container(outer, "TensorListReserve", sizes, attrs | types, layout)
        ring = _container(outer, "TensorListSetItem", [ring, outer.const(lag), none], attrs, layout)
        ring, trip = self.carry(ring, ring), self.count(layout.mesh)
        slot = b.FloorMod(trip, lag)
        oldest = [ring, b.SelectV2(b.Less(trip, lag), lag, slot), b.const([])]
        earlier = _container(b, "TensorListGetItem", oldest, attrs, layout)
        self.set_next(
            ring, _container(b, "TensorListSetItem", [ring, slot, optional], attrs, layout)
        )
        return earlier

    def replace(self, loop: Node, trips: int, mesh: Mesh) -> None:
        """Makes a loop run this body. Its own carries must have been the first to be added."""
        counter, params = self.count(mesh), list(self._starts)
        twins = [dataclasses.replace(param) for param in params]
        cond = Graph(twins, name="ticks_remain")
        cond.results = [Builder(cond.nodes, mesh).Less(twins[params.index(counter)], trips)]
        cond.results[0].layout = counter.layout
        body = Graph(params, self.b.nodes, list(self._ends.values()), name="tick")
        loop.inputs, loop.regions = list(self._starts.values()), (cond, body)
        for index in range(len(loop.outputs), len(params)):
            loop.outputs.append(dataclasses.replace(params[index], node=loop, index=index))


def _container(
    b: Builder, op: str, inputs: Sequence[Value], attrs: dict[str, Any], layout: Layout
) -> Value:
    b.mesh = layout.mesh
    return b.add(op, inputs, attrs, [Value(tf.variant, (), layout=layout)]).output
