"""What a pipeline costs: when each task runs, and what each stage holds for other micro-batches."""

import collections
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tf_dtensor_rewrite.cost.pipelines.schedules import Pipeline
from tf_dtensor_rewrite.cost.pipelines.tasks import Kind, Task, is_pipeline, is_transfer
from tf_dtensor_rewrite.cost.totals import Cost, Devices
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import VIEWS
from tf_dtensor_rewrite.layouts import Mesh


class Run(NamedTuple):
    """One task on one micro-batch, with its times in seconds."""

    task: Task
    microbatch: int
    start: float
    end: float


def timetable(pipeline: Pipeline, seconds: Cost) -> list[Run]:
    """The runs of a pipeline whose ops take these times. Transfers overlap with other tasks."""
    devices = Devices(pipeline.tasks.body.meshes())

    def total(task: Task, transfers: bool) -> float:
        nodes = [node for node in pipeline.tasks.nodes[task] if is_transfer(node) == transfers]
        return float(devices.total(Graph(nodes=nodes), seconds).max())

    work, arrival = ({t: total(t, each) for t in pipeline.tasks.nodes} for each in (False, True))
    return simulate(pipeline, work.__getitem__, arrival.__getitem__)


def simulate(
    pipeline: Pipeline,
    work: Callable[[Task], float],
    arrival: Callable[[Task], float] = lambda task: 0,
) -> list[Run]:
    """Starts each task when its stage is free and what it needs from other stages has arrived."""
    senders = collections.defaultdict(list)
    for source, target in pipeline.tasks.edges:
        if source.mesh != target.mesh:
            senders[target].append(source)
    free: dict[Mesh, float] = collections.defaultdict(float)
    runs: dict[tuple[Task, int], Run] = {}
    for task, index in pipeline.runs():
        arrivals = [runs[sender, index].end + arrival(task) for sender in senders[task]]
        start = max([free[task.mesh], *arrivals])
        free[task.mesh] = start + work(task)
        runs[task, index] = Run(task, index, start, free[task.mesh])
    return list(runs.values())


def duration(runs: list[Run]) -> float:
    return max(run.end for run in runs)


def idle_share(runs: list[Run], stage: Mesh) -> float:
    """The part of the pipeline's time for which a stage has no task to run."""
    busy = sum(run.end - run.start for run in runs if run.task.mesh == stage)
    return 1 - busy / duration(runs) if duration(runs) else 0.0


def bubble_seconds(program: Graph, devices: Devices, seconds: Cost) -> np.ndarray:
    """For each device, the time that it spends in pipelines beyond that of its own ops."""
    bubbles = np.zeros(devices.count)
    for loop in filter(is_pipeline, program.nodes):
        pipeline = Pipeline.of(loop)
        own = devices.total(Graph(nodes=[loop]), seconds)
        places = np.unique(np.concatenate([devices.places[mesh] for mesh in pipeline.stages]))
        bubbles[places] += np.maximum(duration(timetable(pipeline, seconds)) - own[places], 0)
    return bubbles


def in_flight_bytes(loop: Node) -> Mapping[Mesh, int]:
    """The most that a device of each stage holds besides what one trip of the loop would.

    That is what its tasks have saved for the later tasks of other micro-batches. Empty for an op
    that is no pipeline.
    """
    if not is_pipeline(loop):
        return {}
    pipeline = Pipeline.of(loop)
    of, offsets = pipeline.tasks.of, pipeline.offsets
    last_users: dict[tuple[Value, Mesh], Task] = {}
    for (_, user), values in pipeline.tasks.edges.items():
        for key in ((_buffer(value), user.mesh) for value in values):
            last_users[key] = max(user, last_users.get(key, user), key=offsets.__getitem__)
    spans: collections.Counter[tuple[Mesh, int, int]] = collections.Counter()
    for (value, mesh), user in last_users.items():
        if maker := value.node and of.get(value.node):
            # One trip frees a gradient at once, but a task for weights keeps it for its turn.
            is_kept = (maker.kind, user.kind) == (Kind.BACKWARD, Kind.WEIGHTS)
            spans[mesh, offsets[maker], offsets[user] + is_kept] += value.nbytes
    changes = {mesh: np.zeros(pipeline.ticks + 1, np.int64) for mesh in pipeline.stages}
    for (mesh, first, last), size in spans.items():
        changes[mesh][np.add(pipeline.entries, first)] += size
        changes[mesh][np.add(pipeline.entries, last)] -= size
    return {mesh: int(each.cumsum().max()) for mesh, each in changes.items()}


def _buffer(value: Value) -> Value:
    while value.node and value.node.op in VIEWS:
        value = value.node.inputs[0]
    return value
