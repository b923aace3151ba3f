"""Joins a chain of movements in a per-device program into one, where that moves no more bytes.

    p = Exchange(x, pad 1 before); y = Exchange(p, drop the last)   ->   y = Exchange(x, shift by 1)

A pad changes the size of every block, so alone it moves more than the halo that the slice after it
needs. The collectives that only move data join in too: a slice of a replicated tensor is free.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tf_dtensor_rewrite.collectives.abstract import ALL_GATHER, ALL_SCATTER, ALL_TO_ALL
from tf_dtensor_rewrite.collectives.routing import Piece, Routing, span
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import EXCHANGE
from tf_dtensor_rewrite.layouts import Layout

_MOST_PAIRS = 64
"""Routings with more pairs of pieces stay apart, so that planning takes linear time."""


def compose_exchanges(graph: Graph) -> Graph:
    """Rewires the nodes in place. Those that nothing reads any more are left for `prune`."""
    users = graph.users()
    for node in reversed(graph.nodes):
        for region in node.regions:
            compose_exchanges(region)
        if (inner := _routing(node)) is None:
            continue
        readers = list(dict.fromkeys(users[node.output]))
        joined = {user: r for user in readers if (r := _joined(node, inner, user))}
        is_freed = len(joined) == len(readers) and node.output not in graph.results
        before = [r for user in joined if (r := _routing(user))] + [inner] * is_freed
        if not joined or not _is_better(list(joined.values()), before, [node, *joined]):
            continue
        for user, routing in joined.items():
            _rewire(user, node, routing)
        for value in node.inputs:
            users[value] = [u for u in users[value] if u is not node or not is_freed] + [*joined]
    return graph


def _routing(node: Node) -> Routing | None:
    """What a node moves within its mesh. A collective moves whole blocks, padding and all."""
    if node.op == EXCHANGE:
        routing = Routing.of(node)
        return None if routing.crosses_meshes else routing
    if node.op not in (ALL_GATHER, ALL_SCATTER, ALL_TO_ALL):
        return None
    source, target = (_layout(node.attrs[name]) for name in ("input_layout", "output_layout"))
    shape = tuple(n and n * count for n, count in zip(node.inputs[0].sizes, source.counts))
    routing = Routing.whole(source, target, shape)
    return routing if routing.is_static else None


def _layout(attr: Layout | str) -> Layout:
    return Layout.from_string(attr) if isinstance(attr, str) else attr


def _is_better(after: Sequence[Routing], before: Sequence[Routing], nodes: Sequence[Node]) -> bool:
    """At equal cost an exchange is kept from replacing a collective, which knows the network."""
    new, old = (np.sum([r.received() for r in each], axis=0).max() for each in (after, before))
    return bool(new < old or (new == old and all(node.op == EXCHANGE for node in nodes)))


def _rewire(user: Node, node: Node, routing: Routing) -> None:
    kept: list[Value] = [value for value in user.inputs if value is not node.output]
    user.op, user.inputs = EXCHANGE, kept + node.inputs
    attrs = {"T": user.output.dtype, "N": len(user.inputs), "_routing": routing}
    user.attrs = attrs | {"_why": user.attrs.get("_why", "")}
    user.controls += node.controls


def _joined(node: Node, inner: Routing, user: Node) -> Routing | None:
    """The user's routing, reading the node's operands (which come last) instead of its result."""
    outer = _routing(user)
    if outer is None or EXCHANGE not in (node.op, user.op):
        return None
    through = [index for index, value in enumerate(user.inputs) if value is node.output]
    kept = [index for index in range(len(user.inputs)) if index not in through]
    has_gaps = inner.excess < 0
    if (
        len(inner.pieces) * len(outer.pieces) > _MOST_PAIRS
        or any(outer.sources[index][0] != inner.layout for index in through)
        or (outer.excess > 0 and (has_gaps or len(inner.pieces) > 1))
        or (has_gaps and outer.excess < 0 and repr(inner.fill) != repr(outer.fill))
    ):
        return None
    pieces = []
    for piece in outer.pieces:
        if piece.operand in kept:
            pieces.append(piece._replace(operand=kept.index(piece.operand)))
            continue
        for operand, sources, targets in inner.pieces:
            along = list(map(_through, sources, targets, piece.source, piece.target))
            if all(target is None or target for _, target in along):
                source, target = (tuple(pair[side] for pair in along) for side in (0, 1))
                pieces.append(Piece(len(kept) + operand, source, target))
    joined = dataclasses.replace(
        outer,
        sources=(*(outer.sources[index] for index in kept), *inner.sources),
        pieces=tuple(pieces),
        fill=inner.fill if has_gaps else outer.fill,
    )
    # Pieces that overlap must lie on one that is all of the result, or gaps could not be told.
    overlaps = inner.excess > 0 or outer.excess > 0
    is_covered = dataclasses.replace(joined, pieces=joined.pieces[:1]).excess == 0
    return joined if is_covered or not overlaps else None


def _through(
    source: range | None, placed: range, taken: range, target: range
) -> tuple[range | None, range | None]:
    """Along one dimension, `middle[placed] = x[source]; y[target] = middle[taken]` as one step."""
    if source is None:
        return None, None
    first, last = map(int, span(taken, placed.start, placed[-1] + 1))
    period = placed.step // math.gcd(taken.step, placed.step)
    hits = (place for place in range(first, min(last, first + period)) if taken[place] in placed)
    shared = slice(next(hits, last), last, period)
    if not (middle := taken[shared]):
        return range(0), range(0)
    start, step = source[placed.index(middle.start)], middle.step // placed.step * source.step
    return range(start, start + len(middle) * step, step), target[shared]
