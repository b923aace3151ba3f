"""The op by which a graph marks the edges of a `per_device` call, and the collectives inside it.

    a = enter(x: [8, 4], [data, -])      the device's block of x, [2, 4]
    b = Tanh(a)                          an ordinary op, whose result differs between devices
    c = all_reduce(b, data)              [2, 4], and the same on all devices again
    y = leave(c, [-, -])                 a whole tensor

The ops in between stay in the one flat list, so that gradients, loops and every simplification
treat them like any others. `Value.variation` tells them apart.
"""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.graph.ir import LOOPS, Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import PER_DEVICE
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape

MARKER = "marker"
"""The attribute that holds the op's Marker."""

TRACED = "_per_device"
"""Holds the Marker, as text, on the stock op that stands for it in a trace."""

BODY_MESH = "_per_device_mesh"
"""Marks the call of the function that was given to `per_device`, with the mesh as text."""


@dataclasses.dataclass(frozen=True)
class Marker:
    """What one such op does.

    Attributes:
        kind: "enter", "leave", or the name of a function of `dr.collectives`.
        axes: Those of a collective. For "leave", those over which the blocks are to be summed.
        dims: For "enter" and "leave", the axes that shard each dimension. Empty if none does.
        join, split: The dimensions that a collective lengthens and shortens.
        reduction: How an all-reduce combines values.
        pairs: The source and the destination of each transfer of a permutation.
        is_checked: For "leave", whether to refuse a block that may differ between its replicas.
    """

    kind: str
    mesh: Mesh
    axes: Axes = ()
    dims: tuple[Axes, ...] = ()
    join: int | None = None
    split: int | None = None
    reduction: str = "Add"
    pairs: tuple[tuple[int, int], ...] = ()
    is_checked: bool = True

    @staticmethod
    def of(node: Node) -> Marker | None:
        return node.attrs[MARKER] if node.op == PER_DEVICE else None

    @property
    def is_edge(self) -> bool:
        """Whether it has a whole tensor on one side."""
        return self.kind in ("enter", "leave")

    @property
    def replica_axes(self) -> Axes:
        """For an edge, the axes that shard no dimension."""
        return tuple(axis for axis in self.mesh.axes if axis not in sum(self.dims, ()))

    def layout(self, rank: int) -> Layout:
        """For an edge, how the whole tensor lies."""
        return Layout.of(self.mesh, self.dims or ((),) * rank)

    def result_shape(self, shape: Shape | None) -> Shape | None:
        """Raises a LayoutError if the operand does not divide into equal parts."""
        if self.kind == "axis_index":
            return ()
        if shape is None:
            return None
        if self.dims:
            self.layout(len(shape)).check_rank(shape)
        splits = dict(enumerate(self.dims)) if self.kind == "enter" else {self.split: self.axes}
        joins = dict(enumerate(self.dims)) if self.kind == "leave" else {self.join: self.axes}
        sizes = []
        for dim, size in enumerate(shape):
            parts, copies = (self.mesh.count(each.get(dim, ())) for each in (splits, joins))
            if size is not None and size % parts:
                raise LayoutError(
                    f"Dimension {dim} of a tensor of shape {list(shape)} does not divide evenly "
                    f"among the {parts} devices along {'+'.join(splits[dim])}. Inside per_device "
                    f"all blocks have one shape: pad the dimension to a multiple of {parts}."
                )
            sizes.append(size and size // parts * copies)
        return tuple(sizes)

    def to_string(self) -> str:
        return repr(vars(self) | {"mesh": self.mesh.to_string()})

    @staticmethod
    def from_string(text: str) -> Marker:
        fields = ast.literal_eval(text)
        return Marker(**fields | {"mesh": Mesh.from_string(fields["mesh"])})


def read_marker(op: str, attrs: dict[str, Any]) -> str:
    """Turns the stock op that stands for a marker into our own, and parses its text."""
    if op == PER_DEVICE:
        attrs[MARKER] = Marker.from_string(attrs[MARKER])
    elif op == "PyFuncStateless" and TRACED in attrs:
        op, attrs[MARKER] = PER_DEVICE, Marker.from_string(attrs.pop(TRACED))
        (attrs["T"],) = attrs.pop("Tout")
        del attrs["token"]
    return op


def has_markers(graph: Graph) -> bool:
    return any(node.op == PER_DEVICE for node in graph.walk())


def predicate_of(node: Node) -> Value:
    """What decides the path through a loop or a branch."""
    return node.regions[0].results[0] if node.op in LOOPS else node.inputs[0]


def is_per_device(node: Node) -> bool:
    """Whether each device runs the node by itself, on values of its own.

    A loop or a branch in which all devices take the same path is an ordinary one.
    """
    if node.regions:
        return predicate_of(node).variation is not None
    return node.op == PER_DEVICE or any(v.variation for v in (*node.inputs, *node.outputs))
