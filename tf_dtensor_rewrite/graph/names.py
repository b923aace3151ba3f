"""Names the nodes of a graph that is written out. These are the names that a profile shows.

    encoder/up/MatMul/CPU_1                                 one device's copy of the user's op
    encoder/up/MatMul/all_reduce_over_model/AddN/CPU_0      an op that was built in its place

A copy never has the very name of the user's op, so a fetch cannot take a block for the whole.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.graph.ir import Node


def unique_names(nodes: Sequence[Node], taken: Sequence[str]) -> dict[Any, str]:
    """A name for each node. One that has a name of its own keeps it if it can."""
    used = set(taken)
    names = {}
    for node in nodes:
        if node.name and node.name not in used:
            used.add(node.name)
            names[node] = node.name
    repeats: collections.Counter[str] = collections.Counter()
    for node in (node for node in nodes if node not in names):
        name = stem = node.name or _describe(node)
        while name in used:
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem]}"
        used.add(name)
        names[node] = name
    return names


def _describe(node: Node) -> str:
    origin, device = node.origin, _short(node.device)
    is_copy = device and node.op == origin.op and not origin.step
    parts = [origin.scope, origin.name, origin.step, "" if is_copy else node.op.lstrip("_"), device]
    return "/".join(filter(None, parts))


@functools.cache
def _short(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}_{spec.device_index or 0}" if spec.device_type else ""
