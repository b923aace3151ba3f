"""Makes repeated layers share their decisions, without knowing what a layer is.

Decisions start with one colour for each subject. Each round then parts those whose neighbours'
colours differ (Weisfeiler and Leman's refinement). Stopping early leaves the layers in the middle
of a stack alike; a small problem is refined to the end and shares only what is symmetric.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable

from tf_dtensor_rewrite.search.problem import Cost, Problem, Source

_MIN_ROUNDS = 2
_MAX_DECISIONS = 300
"""Further rounds are taken while they leave no more decisions than this."""


def share_layers(problem: Problem) -> Problem:
    labels = _numbered(cost for cost, _ in problem.costs)
    around: list[list[tuple[int, int, int]]] = [[] for _ in problem.decisions]
    for label, (_, decisions) in zip(labels, problem.costs):
        for side, decision in enumerate(decisions):
            around[decision].append((label, side, decisions[-1 - side]))

    colours = _numbered(problem.decisions)
    for done in itertools.count():
        finer = _numbered(
            (colour, frozenset([(label, side, colours[other]) for label, side, other in links]))
            for colour, links in zip(colours, around)
        )
        if finer == colours or (done >= _MIN_ROUNDS and max(finer) >= _MAX_DECISIONS):
            break
        colours = finer

    costs: dict[tuple[Cost, tuple[int, ...]], float] = collections.defaultdict(float)
    for (cost, decisions), weight in problem.costs.items():
        costs[cost, tuple(colours[decision] for decision in decisions)] += weight

    def shared(source: Source) -> Source:
        return Source(colours[source.decision], source.subject, source.result)

    return dataclasses.replace(
        problem,
        decisions=list(dict(zip(colours, problem.decisions)).values()),
        costs=costs,
        ops={node: shared(source) for node, source in problem.ops.items()},
        values={value: shared(source) for value, source in problem.values.items()},
        results=list(map(shared, problem.results)),
    )


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    """A number for each key, in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
