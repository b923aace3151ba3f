"""Assigns mesh axes to the factors of one op, given the layouts of the tensors around it.

Each sharded operand, and each result that is wanted sharded, claims axes for the factors of its
dimensions. If the claims agree, they are the answer. If they conflict, there is one candidate
for each tensor, in which that tensor's claim has priority, and the cost model picks among them.

For example, take `y = MatMul(x, w)`, whose rule is `mk,kn->mn`, on the mesh a=4:

    x: float32[512, 64] lies as [a, -], and so claims m: a
    w: float32[64, 64] lies as [a, -], and so claims k: a

An axis can shard only one factor, so there are two candidates:

    m: a    w is gathered                                       12 KiB received
    k: a    x goes through an all-to-all, and y is all-reduced  216 KiB received

The first wins, which is how FSDP comes about. No candidate leaves a claimed axis idle if it could
be used, so the work stays divided even where replicating it would move less.

Between processes, resharding an activation also costs a wait, since nothing can run until it has
arrived. A weight is there from the start, so the scheduler gathers it early and in a bucket.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.cost.model import CostModel
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.graph.ops import COMPILED, READS, VIEWS, is_stateless_random
from tf_dtensor_rewrite.graph.per_device import is_per_device
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.rules import Rule, rule_for
from tf_dtensor_rewrite.rules.notation import Factors, Term

_Claim = tuple[str, Axes]
"""A factor, and the axes that a tensor would like it to have."""


class Assignment(NamedTuple):
    """The axes of each sharded factor, and the layouts that follow from them.

    A result that lacks a sharded factor is a partial sum: its layout has those axes as pending.
    """

    axes: Mapping[str, Axes]
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]


class Port(NamedTuple):
    """An operand with the layout that it has, or a result with the one that is wanted of it."""

    layout: Layout | None
    shape: Shape
    dtype: tf.DType
    is_handle: bool
    is_activation: bool

    @staticmethod
    def of(value: Value, layout: Layout | None) -> "Port":
        shape = value.typical_sizes
        return Port(layout, shape, value.dtype, value.is_handle, _is_activation(value))


def _is_activation(value: Value) -> bool:
    """Whether a value is computed, and not just a variable or a parameter in some form."""
    while value.node and (value.node.op in VIEWS or value.node.op in ("Cast", "Transpose")):
        value = value.node.inputs[0]
    return value.node is not None and value.node.op not in READS


def applicable_rule(node: Node) -> tuple[Rule, Factors] | None:
    """The node's rule, unless it lies inside `per_device` and has no whole tensors to divide.

    XLA's random ops have none either: they make their numbers in another order.
    """
    is_xla_random = COMPILED in node.attrs and is_stateless_random(node.op)
    return None if is_xla_random or node.op == "Const" or is_per_device(node) else rule_for(node)


def expected_assignment(node: Node, cost: CostModel) -> Assignment | None:
    """How an op would be divided if every value had the layout that is proposed for it."""
    assert node.mesh is not None
    if (found := applicable_rule(node)) is None:
        return None
    operands = tuple([Port.of(value, value.layout) for value in node.inputs])
    results = tuple([Port.of(value, value.layout) for value in node.outputs])
    return choose(found[1], node.mesh, operands, results, cost)


@functools.lru_cache(maxsize=1 << 15)
def choose(
    factors: Factors,
    mesh: Mesh,
    operands: tuple[Port, ...],
    results: tuple[Port, ...],
    cost: CostModel,
    reserved: Axes = (),
    may_move_axes: bool = False,
) -> Assignment | None:
    """The cheapest assignment that keeps the work divided.

    A variable cannot be resharded, so the answer is None if no assignment leaves it as it lies.

    Args:
        reserved: Axes that no factor may take.
        may_move_axes: Whether an axis on a dimension that the op needs whole may go to another
            dimension, even though no result is wanted sharded.
    """
    handles = {i: port.layout for i, port in enumerate(operands) if port.is_handle and port.layout}
    candidates = _candidates(factors, mesh, operands + results, handles, reserved)
    if may_move_axes or any(port.layout and port.layout.axes for port in results):
        candidates += [
            moved
            for axes in candidates
            for moved in _with_idle_axes_moved(factors, mesh, axes, operands, reserved)
        ]
    fitting = [
        assignment
        for assignment in (assign(factors, mesh, axes) for axes in candidates)
        if all(assignment.operands[index] == layout for index, layout in handles.items())
    ]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    return min(fitting, key=lambda assignment: _seconds(assignment, operands, results, cost))


@functools.lru_cache(maxsize=1 << 15)
def inherited_layouts(
    factors: Factors,
    mesh: Mesh,
    operands: tuple[Port, ...],
    results: tuple[Port, ...],
    cost: CostModel,
) -> Mapping[tuple[Layout, ...], float]:
    """The layouts that the results can inherit from the operands, through shared factors.

    There are several where operands conflict. Each comes with the time to reshard the operands.
    """
    shared = set("".join(dim for term in factors.results for dim in term))

    def on_shared_factors(term: Term, port: Port) -> Port:
        if port.layout is None:
            return port
        dims = [axes if shared & set(dim) else () for dim, axes in zip(term, port.layout.dims)]
        return port._replace(layout=Layout.of(port.layout.mesh, dims), is_handle=False)

    operands = tuple(map(on_shared_factors, factors.operands, operands))
    options: dict[tuple[Layout, ...], float] = {}
    for axes in (candidates := _candidates(factors, mesh, operands + results, {}, ())):
        choice = assign(factors, mesh, axes)
        seconds = _seconds(choice, operands, results, cost) if len(candidates) > 1 else 0
        layouts = tuple(layout.with_pending(()) for layout in choice.results)
        options[layouts] = min(seconds, options.get(layouts, seconds))
    return options


def assign(factors: Factors, mesh: Mesh, axes: Mapping[str, Axes]) -> Assignment:
    """The layouts that follow from giving these axes to the factors."""

    def along(letters: str) -> Axes:
        return tuple(axis for factor in letters for axis in axes.get(factor, ()))

    operands = tuple(Layout.of(mesh, map(along, term)) for term in factors.operands)
    pairs = zip(factors.results, factors.reduced)
    results = tuple(Layout.of(mesh, map(along, term), along(lacking)) for term, lacking in pairs)
    return Assignment(axes, operands, results)


def grant(
    factors: Factors, mesh: Mesh, claims: Iterable[_Claim], reserved: Axes = ()
) -> dict[str, Axes]:
    """Assigns axes to factors in order of priority.

    A later claim keeps only the axes that are still free: after `m: x`, the claim
    `n: (y, x)` becomes `n: y`.
    """
    granted: dict[str, Axes] = {}
    used = set(reserved)
    for factor, axes in claims:
        held = granted.get(factor, ())
        if axes[: len(held)] != held or factor not in factors.sizes:
            continue
        for axis in itertools.takewhile(lambda axis: axis not in used, axes[len(held) :]):
            granted[factor] = (*granted.get(factor, ()), axis)
            used.add(axis)
    while factor := next(_discontiguous_factors(factors, mesh, granted), ""):
        del granted[factor]
    return granted


def _candidates(
    factors: Factors,
    mesh: Mesh,
    ports: Sequence[Port],
    handles: Mapping[int, Layout],
    reserved: Axes,
) -> list[dict[str, Axes]]:
    """One assignment for each sharded tensor. Variables come first in all of them."""
    terms = factors.operands + factors.results
    by_tensor = dict.fromkeys(
        tuple(_claims(factors, term, port.layout))
        for term, port in zip(terms, ports)
        if port.layout and port.layout.axes and port.layout.mesh == mesh
    )
    required = [p for i, layout in handles.items() for p in _claims(factors, terms[i], layout)]
    fixed = {factor for index in handles for factor in "".join(terms[index])}
    candidates: list[dict[str, Axes]] = []
    for first in by_tensor or [()]:
        others = [p for claims in (first, *by_tensor) for p in claims if p[0] not in fixed]
        if (axes := grant(factors, mesh, required + others, reserved)) not in candidates:
            candidates.append(axes)
    return candidates


def _claims(factors: Factors, term: Term, layout: Layout) -> Iterator[_Claim]:
    """Hands the axes of each dimension to its factors.

    Where a dimension has several, as `(ab)` with a of size 2, the major factor takes axes until it
    is split into single items, and only then does the next get any: `(x, y)` with x=2 becomes
    `a: x, b: y`.
    """
    count = layout.mesh.count
    for dim, axes in zip(term, layout.dims):
        for factor in dim:
            if not axes or factor not in factors.sizes:
                break
            ends = range(1, len(axes)) if factor != dim[-1] else ()
            end = next((e for e in ends if count(axes[:e]) == factors.sizes[factor]), len(axes))
            yield factor, axes[:end]
            axes = axes[end:]


def idle_axes(layout: Layout | None, mesh: Mesh, used: Iterable[Axes]) -> Axes:
    """The axes of an operand's layout that an op leaves unused, and must therefore gather."""
    taken = {axis for axes in used for axis in axes}
    held = layout.axes if layout and layout.mesh == mesh else ()
    return tuple(axis for axis in held if axis not in taken and mesh.axes[axis] > 1)


def _with_idle_axes_moved(
    factors: Factors, mesh: Mesh, axes: Mapping[str, Axes], operands: Sequence[Port], reserved: Axes
) -> Iterator[dict[str, Axes]]:
    """Other factors for axes that would be gathered. Two all-to-alls move less than a gather."""
    reduced = "".join(factors.reduced)
    for term, port in zip(factors.operands, operands):
        idle = idle_axes(port.layout, mesh, [reserved, *axes.values()])
        for factor in (dim[0] for dim in term if idle and dim and dim[0] not in reduced):
            wider = axes.get(factor, ()) + idle
            if factors.sizes.get(factor, 0) >= mesh.count(wider):
                yield grant(factors, mesh, [*axes.items(), (factor, wider)], reserved)


def _discontiguous_factors(factors: Factors, mesh: Mesh, axes: Mapping[str, Axes]) -> Iterator[str]:
    """The minor factors whose blocks would not be one run of their dimension."""
    for dim in factors.compounds:
        for major, minor in itertools.pairwise(dim):
            if minor in axes and (
                mesh.count(axes.get(major, ())) != factors.sizes.get(major)
                or factors.sizes[minor] % mesh.count(axes[minor])
            ):
                yield minor


def _seconds(
    choice: Assignment, operands: Sequence[Port], results: Sequence[Port], cost: CostModel
) -> float:
    """The time to bring the operands into their layouts, and the results into those wanted."""
    total = 0.0
    for port, layout in zip(operands, choice.operands):
        if port.layout and port.layout.mesh == layout.mesh:
            seconds = cost.reshard_seconds(port.layout, layout, port.shape, port.dtype)
            total += seconds
            if seconds and port.is_activation:
                total += cost.wait_seconds(layout.mesh)
    for port, layout in zip(results, choice.results):
        wanted = port.layout or layout.with_pending(())
        total += cost.reshard_seconds(layout, wanted, port.shape, port.dtype)
    return total
