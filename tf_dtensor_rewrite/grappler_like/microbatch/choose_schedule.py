"""Gives each pipeline whose schedule is "auto" the fastest one that fits the memory limit."""

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost import memory
from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.cost.pipelines.schedules import NAMES, arrange
from tf_dtensor_rewrite.cost.pipelines.tasks import MICROBATCHES, SCHEDULE, find_tasks, is_pipeline
from tf_dtensor_rewrite.cost.pipelines.timetable import duration, timetable
from tf_dtensor_rewrite.cost.totals import Devices
from tf_dtensor_rewrite.graph import Graph, Node

_WORTHWHILE = 0.01
"""A schedule must be faster by this share than the one before it in NAMES, which holds less."""


def choose_schedule(program: Graph, config: Config) -> Graph:
    for loop in filter(is_pipeline, program.nodes):
        for name in _fastest_first(loop) if loop.attrs[SCHEDULE] == "auto" else ():
            loop.attrs = loop.attrs | {SCHEDULE: name}
            if name == NAMES[0] or _fits(program, config.memory_limit):
                break
    return program


def _fastest_first(loop: Node) -> list[str]:
    tasks, hardware = find_tasks(loop.regions[1]), Hardware()

    def seconds(name: str) -> float:
        pipeline = arrange(tasks, name, loop.attrs[MICROBATCHES])
        handicap = 1 + _WORTHWHILE * NAMES.index(name)
        return handicap * duration(timetable(pipeline, hardware.node_seconds))

    return sorted(NAMES, key=seconds)


def _fits(program: Graph, limit: float | None) -> bool:
    return limit is None or memory.timeline(program, Devices(program.meshes())).bytes.max() <= limit
