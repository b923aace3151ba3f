"""Gives an op's factors their axes, from the layouts of the tensors around it.

Where those layouts agree there is one answer. Where they conflict, each tensor in turn gets its
way, and an axis that has no place may move to another factor. The answer that moves the fewest
bytes wins.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tf_dtensor_rewrite.collectives import planner
from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.graph.ir import item_size
from tf_dtensor_rewrite.layouts import Axes, Layout, Mesh, Shape
from tf_dtensor_rewrite.rules.notation import Factors, Term


class Assignment(NamedTuple):
    """The axes of each sharded factor, and the layouts that follow.

    A result's layout has the axes of the factors that it lacks as pending.
    """

    axes: Mapping[str, Axes]
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]


class Port(NamedTuple):
    """An operand with the layout that it has, or a result with the one that is wanted of it."""

    layout: Layout | None
    shape: Shape
    item_size: int
    is_handle: bool

    @staticmethod
    def of(value: Value, layout: Layout | None) -> "Port":
        return Port(layout, value.sizes, item_size(value.dtype), value.is_handle)


@functools.lru_cache(maxsize=1 << 15)
def choose(
    factors: Factors,
    mesh: Mesh,
    operands: tuple[Port, ...],
    results: tuple[Port, ...],
    reserved: Axes = (),
) -> Assignment | None:
    """The cheapest assignment that keeps the work divided.

    A handle cannot be resharded, so the answer is None if no assignment leaves it as it lies.

    Args:
        reserved: Axes that no factor may take.
    """
    terms = zip(factors.operands + factors.results, operands + results)
    wishes = [(t, p) for t, p in terms if p.layout and p.layout.axes and p.layout.mesh == mesh]
    offers = list(dict.fromkeys(tuple(_spread(factors, t, p.layout)) for t, p in wishes))  # type: ignore[arg-type]
    handles = [
        (i, port.layout) for i, port in enumerate(operands) if port.is_handle and port.layout
    ]
    held = tuple(
        pair for i, layout in handles for pair in _spread(factors, factors.operands[i], layout)
    )
    frozen = {factor for i, _ in handles for factor in "".join(factors.operands[i])}
    candidates: list[Assignment] = []
    for first in offers or [()]:
        others = [pair for offer in (first, *offers) for pair in offer if pair[0] not in frozen]
        axes = _merge(factors, mesh, [*held, *others], reserved)
        if all(axes != known.axes for known in candidates):
            candidates.append(assign(factors, mesh, axes))
    if any(port.layout and port.layout.axes for port in results):
        moves = [m for c in candidates for m in _moves(factors, mesh, c.axes, operands, reserved)]
        candidates += [assign(factors, mesh, axes) for axes in moves]
    fitting = [c for c in candidates if all(c.operands[i] == layout for i, layout in handles)]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    return min(fitting, key=lambda candidate: _bytes_moved(candidate, operands, results))


@functools.lru_cache(maxsize=1 << 15)
def follow(
    factors: Factors, mesh: Mesh, operands: tuple[Port, ...], results: tuple[Port, ...]
) -> tuple[Layout, ...]:
    """The layouts that the results inherit from the operands, through shared factors."""
    shared = set("".join(dim for term in factors.results for dim in term))

    def passing(term: Term, port: Port) -> Port:
        if port.layout is None:
            return port
        dims = [axes if shared & set(dim) else () for dim, axes in zip(term, port.layout.dims)]
        return port._replace(layout=Layout.of(port.layout.mesh, dims), is_handle=False)

    choice = choose(factors, mesh, tuple(map(passing, factors.operands, operands)), results)
    assert choice is not None
    return tuple(layout.with_pending(()) for layout in choice.results)


def assign(factors: Factors, mesh: Mesh, axes: Mapping[str, Axes]) -> Assignment:
    """The layouts that follow from giving these axes to the factors."""

    def along(letters: str) -> Axes:
        return tuple(axis for factor in letters for axis in axes.get(factor, ()))

    operands = tuple(Layout.of(mesh, map(along, term)) for term in factors.operands)
    pairs = zip(factors.results, factors.reduced)
    results = tuple(Layout.of(mesh, map(along, term), along(lacking)) for term, lacking in pairs)
    return Assignment(axes, operands, results)


def _spread(factors: Factors, term: Term, layout: Layout) -> Iterator[tuple[str, Axes]]:
    """Deals the axes of each dimension to its factors. The next gets some once one is used up."""
    count = layout.mesh.count
    for dim, axes in zip(term, layout.dims):
        for factor in dim:
            if not axes or factor not in factors.sizes:
                break
            ends = range(1, len(axes)) if factor != dim[-1] else ()
            end = next((e for e in ends if count(axes[:e]) == factors.sizes[factor]), len(axes))
            yield factor, axes[:end]
            axes = axes[end:]


def _merge(
    factors: Factors, mesh: Mesh, offers: Sequence[tuple[str, Axes]], reserved: Axes
) -> dict[str, Axes]:
    """Grants the offers in order, each as far as it agrees with those before it."""
    granted: dict[str, Axes] = {}
    used = set(reserved)
    for factor, axes in offers:
        if axes[: len(granted.get(factor, ()))] != granted.get(factor, ()):
            continue
        for axis in axes[len(granted.get(factor, ())) :]:
            if axis in used:
                break
            granted[factor] = (*granted.get(factor, ()), axis)
            used.add(axis)
    while factor := next(_scattered(factors, mesh, granted), ""):
        del granted[factor]
    return granted


def _moves(
    factors: Factors, mesh: Mesh, axes: Mapping[str, Axes], operands: Sequence[Port], reserved: Axes
) -> Iterator[dict[str, Axes]]:
    """Other homes for axes that an operand would lose: two all-to-alls move less than a gather."""
    used = {axis for granted in (reserved, *axes.values()) for axis in granted}
    for term, port in zip(factors.operands, operands):
        held = port.layout.axes if port.layout and port.layout.mesh == mesh else ()
        if lost := tuple(axis for axis in held if axis not in used and mesh.count((axis,)) > 1):
            for factor in (
                dim[0] for dim in term if dim and dim[0] not in "".join(factors.reduced)
            ):
                wider = axes.get(factor, ()) + lost
                if factors.sizes.get(factor, 0) >= mesh.count(wider):
                    yield _merge(factors, mesh, [*axes.items(), (factor, wider)], reserved)


def _scattered(factors: Factors, mesh: Mesh, axes: Mapping[str, Axes]) -> Iterator[str]:
    """Minor factors whose blocks would not be one run of their dimension."""
    for dim in factors.compounds:
        for major, minor in itertools.pairwise(dim):
            if minor in axes and (
                mesh.count(axes.get(major, ())) != factors.sizes.get(major)
                or factors.sizes[minor] % mesh.count(axes[minor])
            ):
                yield minor


def _bytes_moved(choice: Assignment, operands: Sequence[Port], results: Sequence[Port]) -> float:
    total = 0.0
    for port, layout in zip(operands, choice.operands):
        if port.layout and port.layout.mesh == layout.mesh:
            total += planner.cost(port.layout, layout, port.shape) * port.item_size
    for port, layout in zip(results, choice.results):
        wanted = port.layout or layout.with_pending(())
        total += planner.cost(layout, wanted, port.shape) * port.item_size
    return total
