"""Cuts the body of a loop over micro-batches into the tasks of a pipeline.

A stage is a mesh, and a task is what a stage does for one micro-batch between two transfers. Each
transfer on the way from the batch raises the *level* by one, so a step on three stages has these:

    level    0          1          2                     3           4
    stage    A          B          C                     B           A
    task     forward    forward    forward, backward     backward    backward

The level at which the path turns back has two tasks, of which the first ends with the loss. An op
that could run at several levels takes the last, so what is recomputed for the backward pass runs
there. A backward task can also leave the gradients of its weights, which no other stage waits for,
to a task of their own.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tf_dtensor_rewrite.collectives.routing import Routing
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import EXCHANGE, RECOMPUTED
from tf_dtensor_rewrite.layouts import Mesh

MICROBATCHES, SCHEDULE, STALLED = "_microbatches", "_schedule", "_stalled"
"""Attributes of a loop over micro-batches: their number, the name of its schedule, and whether the
op that is the loop's origin needs the whole batch from it."""


class Kind(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    WEIGHTS = 2


class Task(NamedTuple):
    level: int
    kind: Kind
    mesh: Mesh


@dataclasses.dataclass(frozen=True)
class Tasks:
    """The tasks of one loop body.

    Attributes:
        of: The task of each op. A transfer belongs to the first task that needs it. Constants and
            the ops that count micro-batches belong to none.
        counters: The body's parameters that hold the micro-batch's index.
        path: The stage at each level of the longest path.
        turn: The level at which that path turns back, or its last.
    """

    body: Graph
    of: Mapping[Node, Task]
    counters: Sequence[Value]
    path: Sequence[Mesh]
    turn: int

    @functools.cached_property
    def nodes(self) -> dict[Task, list[Node]]:
        """The ops of each task. A task comes after those that it needs."""
        found = collections.defaultdict(list)
        for node in filter(self.of.__contains__, self.body.nodes):
            found[self.of[node]].append(node)
        return {task: found[task] for task in sorted(found, key=lambda t: (t.kind, t.level))}

    @functools.cached_property
    def edges(self) -> dict[tuple[Task, Task], list[Value]]:
        """The values that one task hands to another: saved on its stage, or sent to another."""
        found: dict[tuple[Task, Task], dict[Value, None]] = collections.defaultdict(dict)
        for node, task in self.of.items():
            for value in node.inputs:
                if value.node and self.of.get(value.node, task) != task:
                    found[self.of[value.node], task][value] = None
        return {edge: list(values) for edge, values in found.items()}

    def with_weight_tasks(self, tasks: Iterable[Task]) -> "Tasks":
        """Splits off from these backward tasks whatever no transfer waits for."""
        awaited = _ancestors(self.body, filter(is_transfer, self.of))
        parted = {task: task._replace(kind=Kind.WEIGHTS) for task in tasks}
        for node in reversed(self.body.nodes):  # Nor may a later task of the stage wait for it.
            if node in self.of and (node in awaited or self.of[node] not in parted):
                awaited.update([node, *(value.node for value in node.inputs)])
        of = {
            node: task if node in awaited or is_transfer(node) else parted.get(task, task)
            for node, task in self.of.items()
        }
        return dataclasses.replace(self, of=of)


def is_transfer(node: Node) -> bool:
    return node.op == EXCHANGE and Routing.of(node).crosses_meshes


def is_pipeline(node: Node) -> bool:
    """Whether an op of a per-device program is a loop over micro-batches that cross meshes."""
    return MICROBATCHES in node.attrs and any(map(is_transfer, node.regions[1].nodes))


def find_tasks(body: Graph) -> Tasks:
    counting = {
        result.node: param
        for param, result in zip(body.params, body.results)
        if result.node and _counts(result.node, param)
    }
    earliest: dict[Node, int] = {}
    for node in body.nodes:
        if node.op != "Const" and node not in counting:
            earliest[node] = _latest_operand(node, earliest)[0] + is_transfer(node)
    path = _longest_path(earliest)
    turn = next(level for level in range(len(path)) if _turns_at(path, level))
    levels = _levels(body, earliest, path)

    # At the turn, the forward task receives, and makes the loss and the metrics, which are scalars.
    ends = [value.node for value in body.results if not value.rank]
    ends += [node for node in levels if is_transfer(node)]
    forward = _ancestors(body, [node for node in ends if node and levels.get(node) == turn])
    of = {}
    for node in earliest:
        level = levels[node]
        is_forward = level < turn or node in forward or turn == len(path) - 1
        assert node.mesh is not None
        of[node] = Task(level, Kind.FORWARD if is_forward else Kind.BACKWARD, node.mesh)
        if _shrinks(node) and (maker := node.inputs[0].node) in of:
            of[node] = of[maker]
    return Tasks(body, of, list(counting.values()), path, turn)


def _counts(node: Node, param: Value) -> bool:
    """Whether an op is the one that advances a counter. Totals are added to by AddN."""
    return node.op == "AddV2" and node.inputs[0] is param and node.inputs[1].tolist() == 1


def _shrinks(node: Node) -> bool:
    """Whether an op's result is better saved than its operand, as a block of it is."""
    operands = [value for value in node.inputs if value.const is None]
    if is_transfer(node) or RECOMPUTED in node.attrs or operands != node.inputs[:1]:
        return False
    return sum(value.nbytes for value in node.outputs) < sum(value.nbytes for value in operands)


def _latest_operand(node: Node, levels: Mapping[Node, int]) -> tuple[int, Node | None]:
    made = [(levels[v.node], v.node) for v in node.inputs if v.node and v.node in levels]
    return max(made, key=lambda pair: pair[0], default=(0, None))


def _longest_path(earliest: Mapping[Node, int]) -> list[Mesh]:
    stages: dict[int, Mesh] = {}
    node: Node | None = max(earliest, key=earliest.__getitem__)
    while node and node.mesh:
        stages[earliest[node]] = node.mesh
        if is_transfer(node):
            stages[earliest[node] - 1] = Routing.of(node).sources[0][0].mesh
        node = _latest_operand(node, earliest)[1]
    return [stages[level] for level in sorted(stages)]


def _turns_at(path: Sequence[Mesh], level: int) -> bool:
    """Whether the rest of the path retraces its steps. It may stop short of a frozen stage."""
    back = list(path[level:])
    return back == list(path[: level + 1])[::-1][: len(back)]


def _levels(body: Graph, earliest: Mapping[Node, int], path: Sequence[Mesh]) -> dict[Node, int]:
    """A total takes the first level of its stage that it can, and any other op the last."""
    users, levels = body.users(), dict[Node, int]()
    for node in reversed(list(earliest)):
        own = [user for value in node.outputs for user in users[value]]
        latest = min((levels[user] - is_transfer(user) for user in own), default=len(path) - 1)
        possible = [n for n in range(earliest[node], latest + 1) if path[n] == node.mesh]
        if own:
            levels[node] = max(possible, default=latest)
        else:
            levels[node] = min(possible, default=earliest[node])
    return levels


def _ancestors(body: Graph, nodes: Iterable[Node]) -> set[Node | None]:
    found: set[Node | None] = set(nodes)
    for node in reversed(body.nodes):
        if node in found:
            found.update(value.node for value in node.inputs)
    return found
