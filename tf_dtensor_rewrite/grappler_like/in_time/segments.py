"""Cuts a forward pass into segments, each of which the backward pass can compute again by itself.

What crosses a cut is kept, and of the rest only one segment is in memory at a time. So the best
cuts are narrow and evenly spread. With 4 GB saved in each of 16 layers, and 1 GB between two:

    a cut after every layer         15 GB kept + 4 GB for a segment = 19 GB
    after every second layer         7 GB      + 8 GB               = 15 GB
    after every fourth layer         3 GB      + 16 GB              = 19 GB

For a given largest segment, the cuts that keep least are a shortest path. Several sizes are tried.
"""

import collections
import itertools
import math
from collections.abc import Sequence


def choose_cuts(widths: Sequence[int], saved: Sequence[int]) -> list[int]:
    """The places before which to cut, from 0 up.

    Args:
        widths: For each op, the bytes that cross a cut just before it.
        saved: For each op, the bytes of its results that the backward pass needs.
    """
    before = [0, *itertools.accumulate(saved)]
    best, limit = (float(before[-1]), [0]), before[-1] / math.sqrt(2)
    while limit >= max(1, *saved):
        kept, cuts = _narrowest_cuts([*widths, 0], before, limit)
        if kept >= best[0]:  # Smaller segments could only keep more.
            break
        largest = max(before[b] - before[a] for a, b in itertools.pairwise([*cuts, len(saved)]))
        best = min(best, (kept + largest, cuts))
        limit /= math.sqrt(2)
    return best[1]


def _narrowest_cuts(
    widths: Sequence[int], before: Sequence[int], limit: float
) -> tuple[int, list[int]]:
    """The least that is kept if no segment saves more than the limit, and the cuts for that."""
    kept, previous = [0], [0]
    # The places at which the current segment may start, with `kept` rising from the left.
    starts = collections.deque([0])
    for place in range(1, len(widths)):
        while before[place] - before[starts[0]] > limit:
            starts.popleft()
        previous.append(starts[0])
        kept.append(kept[starts[0]] + widths[place])
        while starts and kept[starts[-1]] >= kept[place]:
            starts.pop()
        starts.append(place)
    cuts = [previous[-1]]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return kept[-1], cuts[::-1]
