"""Finds what is connected, given the groups that belong together."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import tensorflow as tf

from tf_dtensor_rewrite.graph.ir import Graph, Value

_T = TypeVar("_T", bound=Hashable)


def components(groups: Iterable[Sequence[_T]]) -> list[list[_T]]:
    """Joins the groups that share an item. Items keep the order in which they first appear."""
    parents: dict[_T, _T] = {}

    def root(item: _T) -> _T:
        while parents.setdefault(item, item) != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for group in groups:
        for item in group:
            parents[root(item)] = root(group[0])
    members = collections.defaultdict(list)
    for item in parents:
        members[root(item)].append(item)
    return list(members.values())


def container_families(graph: Graph) -> list[list[Value]]:
    """The tensor lists and optionals that flow into one another, through ops and regions."""
    channels = (channel for node in graph.walk() for channel in node.channels())
    return components([v for v in channel if v.dtype is tf.variant] for channel in channels)
