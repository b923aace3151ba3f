"""The schedules of a pipeline, as orders of one set of tasks.

Time is counted in ticks. A micro-batch enters at some tick, and each task takes it a fixed number
of ticks later, its *offset*. Within a tick a stage runs its forward task, then its backward task,
then the one for its weights. Ticks only give that order: a stage never waits for a tick to end.

These are the offsets for three stages and m micro-batches, with the time for which each stage is
idle if its tasks take F, B and W. B includes W wherever W is not a task.

                  forward   backward    weights   idle
    stage         A B C     C  B  A     C B
    gpipe         0 0 0     m  m  m               2 (F + B)
    1f1b          0 0 0     0  1  2               2 (F + B)
    zero_bubble   0 0 0     0  1  2     2 2       2 (F + B - W)
    interleaved   0 1 2     2  3  4               2 (F + B) / v

So under 1F1B stage A runs F0 F1 F2 B0 F3 B1 and so on, and holds three micro-batches at most. The
zero-bubble schedule is ZB-H1 of Qi et al. (2023). The interleaved one is Megatron's, for a model
that passes through the stages v times: micro-batches enter in groups of one for each stage, and a
group has gone round v times when the next one enters.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tf_dtensor_rewrite.cost.pipelines.tasks import (
    MICROBATCHES,
    SCHEDULE,
    Kind,
    Task,
    Tasks,
    find_tasks,
)
from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.layouts import Mesh

NAMES = ("1f1b", "interleaved", "zero_bubble", "gpipe")
"""As a rule, from least memory to most. Until "auto" has chosen, it stands for the first."""


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A loop's tasks under one schedule.

    Attributes:
        entries: The tick at which each micro-batch enters.
    """

    schedule: str
    tasks: Tasks
    offsets: Mapping[Task, int]
    entries: Sequence[int]

    @staticmethod
    def of(loop: Node) -> "Pipeline":
        name = NAMES[0] if loop.attrs[SCHEDULE] == "auto" else loop.attrs[SCHEDULE]
        return arrange(find_tasks(loop.regions[1]), name, loop.attrs[MICROBATCHES])

    @functools.cached_property
    def stages(self) -> list[Mesh]:
        return list(dict.fromkeys(task.mesh for task in self.tasks.nodes))

    @property
    def ticks(self) -> int:
        return self.entries[-1] + max(self.offsets.values()) + 1

    def microbatches(self, task: Task) -> np.ndarray:
        """For each tick, the micro-batch that the task takes then, or -1."""
        table = np.full(self.ticks, -1, np.int32)
        table[np.add(self.entries, self.offsets[task])] = range(len(self.entries))
        return table

    def runs(self) -> Iterator[tuple[Task, int]]:
        """Every task with every micro-batch. Each stage takes its own in this order."""
        tables = {task: self.microbatches(task).tolist() for task in self.tasks.nodes}
        for tick in range(self.ticks):
            yield from ((task, table[tick]) for task, table in tables.items() if table[tick] >= 0)


def arrange(tasks: Tasks, schedule: str, count: int) -> Pipeline:
    """Puts the tasks of `count` micro-batches in the order of a schedule."""
    stages, turn = len(set(tasks.path)), tasks.turn
    laps = _laps(tasks.path[: turn + 1])

    def offset(task: Task) -> int:
        lap, back = laps[min(task.level, turn)], max(task.level - turn, 0)
        if schedule == "interleaved":
            return task.level
        if schedule == "gpipe" and task.kind == Kind.FORWARD:
            return count * lap
        if schedule == "gpipe":
            return count * (2 * lap + 1 - laps[turn - back])
        return stages * lap + back

    offsets = {task: offset(task) for task in tasks.nodes}
    if schedule == "zero_bubble":
        last = max(offsets.values())
        early = [task for task in offsets if task.kind == Kind.BACKWARD and offsets[task] < last]
        tasks = tasks.with_weight_tasks(early)
        offsets = {task: offsets.get(task, last) for task in tasks.nodes}
    period = stages * (laps[-1] + 1 if schedule == "interleaved" else 1)
    entries = [index // stages * period + index % stages for index in range(count)]
    return Pipeline(schedule, tasks, offsets, entries)


def _laps(path: Sequence[Mesh]) -> list[int]:
    """For each level, how often the path has come back to a stage on which it has been."""
    visits: collections.Counter[Mesh] = collections.Counter()
    laps = []
    for mesh in path:
        visits[mesh] += 1
        laps.append(max(visits.values()) - 1)
    return laps
