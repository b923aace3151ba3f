"""The micro-batches of a plan: each stage's memory and idle share, its timeline, and the stalls."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.cost.memory import Timeline
from tf_dtensor_rewrite.cost.pipelines.schedules import Pipeline
from tf_dtensor_rewrite.cost.pipelines.tasks import MICROBATCHES, STALLED, is_pipeline
from tf_dtensor_rewrite.cost.pipelines.timetable import Run, duration, idle_share, timetable
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.cost.units import in_bytes
from tf_dtensor_rewrite.graph import Graph, Node, Origin
from tf_dtensor_rewrite.layouts import Mesh

_LISTED_STALLS = 4


@dataclasses.dataclass(frozen=True)
class Stage:
    """One mesh of a pipeline.

    Attributes:
        peak_bytes: The most that one of its devices holds for it, during the whole call.
        idle_share: The part of the pipeline's time for which it waits, by the cost model.
        runs: Its tasks, each with its micro-batch and its times.
    """

    mesh: Mesh
    peak_bytes: int
    idle_share: float
    runs: Sequence[Run] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """The loops of a program over its micro-batches. There are several if something stalls them.

    Attributes:
        schedules: Those of the loops that are pipelines.
        stalls: The ops that need the whole batch, for which every micro-batch has to wait.
    """

    count: int
    schedules: Sequence[str]
    stages: Sequence[Stage]
    stalls: Sequence[Origin]


def find_microbatches(graph: Graph, memory: Timeline) -> Microbatches | None:
    loops = [node for node in graph.nodes if MICROBATCHES in node.attrs]
    if not loops:
        return None
    pipelines = [Pipeline.of(loop) for loop in loops if is_pipeline(loop)]
    runs: list[Run] = []
    for loop in loops if pipelines else ():
        start = duration(runs) if runs else 0
        runs += [run._replace(start=start + run.start, end=start + run.end) for run in _runs(loop)]

    def stage(mesh: Mesh) -> Stage:
        buffers = [buffer for buffer in memory.buffers if buffer.mesh == mesh]
        peak = Timeline(memory.nodes, buffers, Devices([mesh])).bytes.max()
        own = [run for run in runs if run.task.mesh == mesh]
        return Stage(mesh, int(peak), idle_share(runs, mesh), own)

    return Microbatches(
        max(loop.attrs[MICROBATCHES] for loop in loops),
        list(dict.fromkeys(pipeline.schedule for pipeline in pipelines)),
        list(map(stage, dict.fromkeys(run.task.mesh for run in runs))),
        [loop.origin for loop in loops if loop.attrs[STALLED]],
    )


def _runs(loop: Node) -> list[Run]:
    return timetable(Pipeline.of(loop), Hardware().node_seconds)


def describe(found: Microbatches | None) -> list[str]:
    """The lines of the plan's text."""
    if found is None:
        return []
    lines = ["", _title(found)]
    lines += [f"  {_name(stage.mesh)}: {_figures(stage)}" for stage in found.stages]
    return lines + [f"  {line}" for line in _stall_lines(found.stalls)]


def drawing(found: Microbatches | None) -> dict[str, Any] | None:
    """What the plan's page draws. Times are shares of the whole."""
    if found is None:
        return None
    end = max((run.end for stage in found.stages for run in stage.runs), default=0) or 1
    stages = [
        {
            "text": f"{_name(stage.mesh)}: {_figures(stage)}",
            "runs": [
                [task.kind.name.lower(), index, start / end, (stop - start) / end]
                for task, index, start, stop in stage.runs
            ],
        }
        for stage in found.stages
    ]
    return {"title": _title(found), "stages": stages, "stalls": _stall_lines(found.stalls)}


def _title(found: Microbatches) -> str:
    if not found.stages:
        return f"Micro-batches: {found.count}"
    schedules = " and ".join(found.schedules)
    return f"Micro-batches: {found.count}, on {len(found.stages)} stages, as {schedules}"


def _name(mesh: Mesh) -> str:
    return mesh.name or str(mesh)


def _figures(stage: Stage) -> str:
    return f"peak memory {in_bytes(stage.peak_bytes)}, idle {stage.idle_share:.1%}"


def _stall_lines(stalls: Sequence[Origin]) -> list[str]:
    lines = [
        f"Stall: {origin} needs the whole batch, so what follows waits for every micro-batch."
        for origin in stalls[:_LISTED_STALLS]
    ]
    more = len(stalls) - _LISTED_STALLS
    return lines + ([f"... and {more:,} more stalls"] if more > 0 else [])
