"""ShardingPlan: every decision on how a graph is divided, as data.

A plan is a list of steps on versions. A version is a value of the graph in one layout. Each op has
a step that says which versions it reads and makes, and each reshard is a step of its own:

    x[data, -], w[data, -]
    w[-, -] = reshard(w[data, -])
    y[data, -] = MatMul(x[data, -], w[-, -])  {m: data}

Expansion turns each step into ops on blocks, and has nothing left to choose.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tf_dtensor_rewrite.graph import Graph, Node, Origin, Value
from tf_dtensor_rewrite.grappler_like.plan.assignment import Assignment
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules import Rule
from tf_dtensor_rewrite.rules.notation import Factors


@dataclasses.dataclass(eq=False, slots=True)
class Version:
    """A value in one layout. A value that lies outside every mesh has the layout None."""

    value: Value
    layout: Layout | None


@dataclasses.dataclass(slots=True)
class Step:
    """Something that reads versions and makes others."""

    operands: Sequence[Version]
    results: Sequence[Version]


@dataclasses.dataclass(slots=True)
class Reshard(Step):
    """Makes a value in another layout. A constant has no operand: it is made again, not sent.

    Attributes:
        origin, why: What the report says of the collectives that it takes.
    """

    origin: Origin
    why: str


@dataclasses.dataclass(slots=True)
class Op(Step):
    """The step of one node of the graph."""

    node: Node


@dataclasses.dataclass(slots=True)
class Divided(Op):
    """Runs an op on blocks, as its rule allows.

    Attributes:
        gathered: If the op is to be listed as a fallback, the bytes that are gathered for it.
    """

    rule: Rule
    factors: Factors
    assignment: Assignment
    gathered: int | None = None


@dataclasses.dataclass(slots=True)
class Decomposed(Op):
    """Runs an op as the small graph of others that its rule gives, which has a plan of its own."""

    parts: ShardingPlan


@dataclasses.dataclass(slots=True)
class Whole(Op):
    """Runs an op on whole tensors.

    Attributes:
        once: Whether one device runs it for all, as an op with an effect needs.
        gathered: If the op is to be listed as a fallback, the bytes that are gathered for it.
    """

    once: bool
    gathered: int | None
    why: str


@dataclasses.dataclass(slots=True)
class PerDevice(Op):
    """Runs an op of the body of `per_device` as it is, or is one of its edges or collectives."""


@dataclasses.dataclass(slots=True)
class OnContainer(Op):
    """Runs an op on a tensor list or an optional that holds blocks."""


@dataclasses.dataclass(slots=True)
class ControlFlow(Op):
    """Runs a loop or a branch, with a plan for each of its regions."""

    regions: Sequence[ShardingPlan]


@dataclasses.dataclass(slots=True)
class ShardingPlan:
    """How one graph is divided. It refers to the graph's nodes and values, and changes none."""

    graph: Graph
    params: list[Version]
    steps: list[Step]
    results: list[Version]
