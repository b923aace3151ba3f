"""Cuts a GPU's program into segments, so that it computes while its collectives run.

Segment k is what a device computes just before it starts its collective k, and the last segment is
what follows all collectives. An op starts out in the segment where the schedule has put it. But a
compiled call waits for all its operands, so one op that needs the latest collective would stall
its whole segment. Such an op is put off until a segment that has to wait for that collective
anyway. In a data-parallel backward pass:

    g2 = MatMul(h, dy)          segment 0
    r2 = AllReduce(g2)          collective 0
    AssignSub(w2, r2)           segment 2: collective 1 does not need it
    g1 = MatMul(x, dh)          segment 1, which runs during collective 0
    r1 = AllReduce(g1)          collective 1
    AssignSub(w1, r1)           segment 2

Devices start their collectives in one order, so to wait for one is to wait for all before it.
"""

import bisect
import collections
import itertools
from collections.abc import Mapping, Sequence

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.grappler_like.cluster.levels import communicates

_NO_COLLECTIVE = -1


def segments(nodes: Sequence[Node], devices: Mapping[Node, str]) -> dict[Node, int]:
    """The number of each collective, and of the segment of each node that `devices` places."""
    numbers = _number_collectives(nodes)
    last = max(numbers.values(), default=_NO_COLLECTIVE) + 1
    needs, feeds = _latest_needed(nodes, numbers), _first_fed(nodes, numbers)

    own: dict[str, list[int]] = collections.defaultdict(list)  # The segments of each device.
    scheduled: dict[Node, int] = {}  # Each node's place in that list.
    for node in nodes:
        if node in numbers:
            for device in _devices_of(node):
                own[device].append(numbers[node])
        elif node in devices:
            scheduled[node] = len(own[devices[node]])

    # The latest collective that each segment cannot do without. The last waits for them all.
    waits = {device: [_NO_COLLECTIVE] * len(own[device]) + [last] for device in own}
    for node, device in devices.items():
        place = bisect.bisect_left(own[device], feeds.get(node, last))
        waits[device][place] = max(waits[device][place], needs[node])
    waits = {device: list(itertools.accumulate(each, max)) for device, each in waits.items()}

    found = dict(numbers)
    for node, device in devices.items():
        place = max(scheduled[node], bisect.bisect_left(waits[device], needs[node]))
        found[node] = own[device][place] if place < len(own[device]) else last
    return found


def _number_collectives(nodes: Sequence[Node]) -> dict[Node, int]:
    """Counts the collectives in order. The copies of one on several devices share a number."""
    numbers: dict[Node, int] = {}
    number, taking_part = 0, set[str]()
    for node in filter(communicates, nodes):
        devices = _devices_of(node)
        if not taking_part.isdisjoint(devices):
            number, taking_part = number + 1, set()
        taking_part |= devices
        numbers[node] = number
    return numbers


def _devices_of(node: Node) -> set[str]:
    return {node.device} | {inner.device for region in node.regions for inner in region.walk()}


def _latest_needed(nodes: Sequence[Node], numbers: Mapping[Node, int]) -> dict[Node, int]:
    """The last collective that each node depends on."""
    latest = dict(numbers)
    for node in nodes:
        if node not in numbers:
            latest[node] = max((latest[need] for need in node.needs), default=_NO_COLLECTIVE)
    return latest


def _first_fed(nodes: Sequence[Node], numbers: Mapping[Node, int]) -> dict[Node, int]:
    """The first collective that depends on each node, if any does."""
    first = dict(numbers)
    for node in reversed(nodes):
        if node in first:
            for need in node.needs:
                if need not in numbers:
                    first[need] = min(first.get(need, first[node]), first[node])
    return first
