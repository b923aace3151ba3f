"""The graph that every pass works on: typed values, and nodes listed in program order."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.layouts.sizes import Size, Symbol, evaluate

LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})


class Variation(NamedTuple):
    """The axes of a mesh along which a value inside `per_device` may differ between devices."""

    mesh: Mesh
    axes: Axes


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A tensor: an output of a node, or a parameter of a graph.

    Attributes:
        shape: None if even the rank is unknown. For a handle, the shape of what it holds, so
            that a variable has a layout like any tensor.
        content: For a handle, the dtype of what it holds, if known.
        const: The value, if it is known before the program runs.
        partial: The entries of a shape vector, if only some are known; the others are None.
        layout: How the value lies on its mesh. A parameter without one is an ordinary tensor.
        name: A parameter's name.
        symbolic: The shape with a `Size` for each None, where `infer_sizes` has found those.
        symbol: For a parameter that tells the program a size, the symbol whose value it is.
        variation: Set, until expansion, if this is no whole tensor but each device's own value.
    """

    dtype: tf.DType
    shape: Shape | None
    content: tf.DType | None = None
    const: np.ndarray | None = None
    partial: tuple[int | None, ...] | None = None
    layout: Layout | None = None
    node: Node | None = None
    index: int = 0
    name: str = ""
    symbolic: Shape | None = None
    symbol: Symbol | None = None
    variation: Variation | None = None

    @property
    def rank(self) -> int:
        """The number of dimensions that a layout describes: 0 if the rank is unknown."""
        return len(self.shape or ())

    @property
    def sizes(self) -> Shape:
        """The shape, for code that has made sure that the rank is known."""
        return self.shape or ()

    @property
    def dims(self) -> Shape:
        """As `sizes`, but with a `Size` in place of None if there is one."""
        if self.symbolic is None or len(self.symbolic) != self.rank:
            return self.sizes
        return tuple([size if n is None else n for n, size in zip(self.sizes, self.symbolic)])

    @property
    def typical_sizes(self) -> Shape:
        """The shape by which costs are estimated: a `Size` counts as its example."""
        if self.symbolic is None:
            return self.sizes
        return tuple([max(evaluate(n, {}), 1) if isinstance(n, Size) else n for n in self.dims])

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def is_resource(self) -> bool:
        return self.dtype is tf.resource

    @property
    def is_handle(self) -> bool:
        """Whether this stands for a variable, a tensor list or the like, not for numbers."""
        return self.dtype is tf.resource or self.dtype is tf.variant

    @property
    def size(self) -> int:
        """The typical number of elements. A dimension without even an example counts as one."""
        return math.prod([1 if n is None else n for n in self.typical_sizes])

    @property
    def nbytes(self) -> int:
        return self.size * item_size(self.content or self.dtype)

    def tolist(self) -> Any:
        """The constant value as Python numbers, or None."""
        return None if self.const is None else self.const.tolist()

    def like(self) -> Value:
        """A new value of the same type, not yet attached to a node."""
        return Value(self.dtype, self.shape, self.content, name=self.name)

    def __repr__(self) -> str:
        name = f"{self.node.name or self.node.op}:{self.index}" if self.node else self.name
        return f"<{name} {self.dtype.name}{'[*]' if self.shape is None else list(self.shape)}>"


def item_size(dtype: tf.DType) -> int:
    """Bytes an element; for strings and handles, a pointer's."""
    return int(dtype.size) or 8


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """The op of the user's graph that a node came from.

    Attributes:
        jit_compile: Whether that op lay in a function with `jit_compile=True`.
        scope: The name scopes around the calls through which that op was reached.
        step: What the node does for that op, if not its own work: a collective, for one.
    """

    op: str = ""
    name: str = ""
    locate: Callable[[str], str] | None = None
    jit_compile: bool = False
    scope: str = ""
    step: str = ""

    @property
    def source(self) -> str:
        """The user's file and line, or failing that the op's name. Found on demand: it is slow."""
        return (self.locate and self.locate(self.name)) or self.name

    def __str__(self) -> str:
        source = self.source
        return f"{self.op} {self.name!r}" + (f" at {source}" if source != self.name else "")


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One op.

    Attributes:
        attrs: As hashable Python values. Nodes may share the dict: replace it, never change it.
        regions: The functions that it runs: (cond, body) of a loop, the branches of an If (then,
            else) or a Case, the callee of a call.
        controls: Nodes that must run first. Between `inline_calls` and `order_effects` there are
            none, and the order of the node list is the order of effects.
        once: In a per-device program, whether the op runs on one device for all.
    """

    op: str
    inputs: list[Value]
    attrs: dict[str, Any]
    outputs: list[Value]
    name: str = ""
    device: str = ""
    mesh: Mesh | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)
    regions: tuple[Graph, ...] = ()
    controls: tuple[Node, ...] = ()
    once: bool = False

    def __post_init__(self) -> None:
        for index, value in enumerate(self.outputs):
            value.node, value.index = self, index

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def has_fixed_sizes(self) -> bool:
        """Whether every operand and result has a known shape, with no size of zero."""
        return all(value.is_static and value.size for value in (*self.inputs, *self.outputs))

    @property
    def region_inputs(self) -> list[Value]:
        """The operands that become the parameters of each region."""
        return self.inputs[1:] if self.op in BRANCHES else self.inputs

    @property
    def needs(self) -> list[Node]:
        """The nodes that must run first: those that make its operands, and its controls."""
        return [value.node for value in self.inputs if value.node] + list(self.controls)

    def channels(self) -> list[Sequence[Value]]:
        """The groups of its values that flow into one another, across its regions too."""
        if not self.regions:
            is_parallel = self.op == "IdentityN"
            return (
                [*zip(self.inputs, self.outputs)] if is_parallel else [self.inputs + self.outputs]
            )
        entering = [self.region_inputs, *(region.params for region in self.regions)]
        if self.op in LOOPS:
            return [*zip(*entering, self.regions[1].results, self.outputs)]
        return [*zip(*entering), *zip(self.outputs, *(region.results for region in self.regions))]

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}{self.inputs}"


@dataclasses.dataclass(eq=False, slots=True)
class Graph:
    """A function. A region sees nothing of the graph around it but its parameters.

    Attributes:
        targets: Nodes that run even though no result needs them.
        attrs: The function's attributes.
        library: FunctionDefs that attributes name but no pass looks into, such as a dataset's.
    """

    params: list[Value] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    targets: list[Node] = dataclasses.field(default_factory=list)
    name: str = ""
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)
    library: dict[str, Any] = dataclasses.field(default_factory=dict)

    def walk(self) -> Iterator[Node]:
        """Every node, those in regions too, in program order."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def meshes(self) -> list[Mesh]:
        """The meshes that the graph uses, in order of appearance."""
        found = [value.layout.mesh for value in self.params if value.layout]
        return list(dict.fromkeys(found + [node.mesh for node in self.walk() if node.mesh]))

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for each operand that it fills."""
        users: dict[Value, list[Node]] = {value: [] for value in self.params}
        for node in self.nodes:
            for value in node.outputs:
                users[value] = []
            for value in node.inputs:
                users.setdefault(value, []).append(node)
        return users

    def uses(self) -> collections.Counter[Value]:
        """How many operands and results each value fills."""
        return collections.Counter(
            [*(v for node in self.nodes for v in node.inputs), *self.results]
        )

    def copy(self) -> Graph:
        """A graph that can be rewritten without changing this one."""
        new: dict[Any, Any] = {value: dataclasses.replace(value) for value in self.params}
        for node in self.nodes:
            outputs = [dataclasses.replace(value) for value in node.outputs]
            regions = tuple(region.copy() for region in node.regions)
            new[node] = dataclasses.replace(node, outputs=outputs, regions=regions)
            new.update(zip(node.outputs, outputs))
        for node in self.nodes:
            new[node].inputs = [new[value] for value in node.inputs]
            new[node].controls = tuple(new[control] for control in node.controls)
        params, nodes, results, targets = (
            [new[item] for item in items]
            for items in (self.params, self.nodes, self.results, self.targets)
        )
        return Graph(params, nodes, results, targets, self.name, dict(self.attrs), self.library)
