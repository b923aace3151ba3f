"""The entries of a plan: its collectives, its fallbacks, and the tensors that go in and out."""

import dataclasses
import warnings

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.units import in_bytes
from tf_dtensor_rewrite.graph import Graph, Origin, Value
from tf_dtensor_rewrite.graph.trips import runs
from tf_dtensor_rewrite.grappler_like.expand.ops import FALLBACK
from tf_dtensor_rewrite.grappler_like.plan.divide_op import LARGE_GATHER
from tf_dtensor_rewrite.layouts import Axes, Layout, Shape


@dataclasses.dataclass(frozen=True)
class Collective:
    """One communication.

    Attributes:
        kind: "all_reduce", "reduce_scatter", "all_gather", "all_to_all" or "exchange".
        bytes: What the busiest device receives, each time that it runs.
        why: What made it necessary.
        shape: That of the block that each device has afterwards.
        runs: The most times that it runs in one call: the trips of the loops around it.
    """

    kind: str
    axes: Axes
    dtype: tf.DType
    bytes: float
    why: str
    shape: Shape | None
    runs: int
    origin: Origin = dataclasses.field(repr=False)

    @property
    def source(self) -> str:
        """The user's file and line."""
        return self.origin.source


class Fallback(str):
    """The type of an op that ran on whole tensors, with its origin and the bytes gathered."""

    origin: Origin
    bytes: int

    @property
    def op(self) -> str:
        return str(self)

    @property
    def source(self) -> str:
        return self.origin.source


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where an input, a variable or a result lies.

    Attributes:
        role: "input", "variable" or "result".
        shape: That of the whole tensor.
        layout: None for an ordinary whole tensor.
        bytes: What one device holds of it.
    """

    name: str
    role: str
    dtype: tf.DType
    shape: Shape | None
    layout: Layout | None
    bytes: int


class FallbackWarning(UserWarning):
    """A large sharded tensor is gathered only because no rule divides an op along it."""


def find_collectives(graph: Graph) -> list[Collective]:
    return [
        Collective(
            abstract.KINDS[node.op],
            abstract.axes_of(node),
            node.output.dtype,
            moved,
            node.attrs.get("_why", ""),
            node.output.shape,
            times,
            node.origin,
        )
        for node, times in runs(graph)
        if node.op in abstract.KINDS and (moved := float(abstract.bytes_received(node).max()))
    ]


def find_fallbacks(graph: Graph) -> list[Fallback]:
    found = []
    for node, _ in runs(graph):
        if FALLBACK in node.attrs:
            found.append(fallback := Fallback(node.op))
            fallback.origin, fallback.bytes = node.origin, node.attrs[FALLBACK]
    return found


def place(name: str, role: str, local: Value, shape: Shape | None) -> Placement:
    """Without its whole shape, a tensor is taken to be its blocks side by side."""
    if shape is None and local.shape is not None:
        counts = local.layout.counts if local.layout else [1] * local.rank
        shape = tuple(size and size * count for size, count in zip(local.shape, counts))
    return Placement(name, role, local.content or local.dtype, shape, local.layout, local.nbytes)


def warn_of_large_gathers(graph: Graph) -> None:
    """Gives one warning if a per-device program gathers large tensors for its fallbacks."""
    large = [fallback for fallback in find_fallbacks(graph) if fallback.bytes >= LARGE_GATHER]
    if large:
        worst = max(large, key=lambda fallback: fallback.bytes)
        others = f" The plan lists {len(large) - 1} more such op(s)." if large[1:] else ""
        warnings.warn(
            f"{worst.origin} has no sharding rule for its operands, so it falls back to whole "
            f"tensors and each device gathers {in_bytes(worst.bytes)}. Shard its operands another "
            f"way, or give it a rule with register_rule.{others}",
            FallbackWarning,
            stacklevel=2,
        )
