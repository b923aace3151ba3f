"""The time and the memory of each schedule, against its closed form."""

import pytest

import tf_dtensor_rewrite as dr
from tests.stages import SCHEDULES, plan
from tf_dtensor_rewrite.cost.pipelines.schedules import Pipeline
from tf_dtensor_rewrite.cost.pipelines.tasks import Kind, is_pipeline
from tf_dtensor_rewrite.cost.pipelines.timetable import duration, simulate

F, B, W = 3, 4, 2


def stages(count):
    return [dr.Mesh.abstract({"x": 1}, name=f"stage {i}") for i in range(count)]


def pipeline(path, schedule, count):
    program = plan(path, dr.Config(microbatches=count, schedule=schedule), batch=8 * count)
    return Pipeline.of(*filter(is_pipeline, program.graph.nodes))


@pytest.mark.parametrize(("count", "microbatches"), [(2, 8), (4, 12)])
@pytest.mark.parametrize(
    ("schedule", "laps", "bubble"),
    [
        ("gpipe", 1, F + B + W),
        ("gpipe", 2, (F + B + W) / 2),
        ("1f1b", 1, F + B + W),
        ("zero_bubble", 1, F + B - W),
        ("interleaved", 2, (F + B + W) / 2),
        ("interleaved", 3, (F + B + W) / 3),
    ],
)
def test_bubbles_have_their_closed_form(schedule, laps, bubble, count, microbatches):
    found = pipeline(stages(count) * laps, schedule, microbatches)

    def seconds(task):
        has_weights_task = task._replace(kind=Kind.WEIGHTS) in found.offsets
        return {Kind.FORWARD: F, Kind.WEIGHTS: W}.get(task.kind, B if has_weights_task else B + W)

    work = microbatches * (F + B + W)
    assert duration(simulate(found, seconds)) / laps == pytest.approx(work + (count - 1) * bubble)


def test_the_first_stage_alternates_under_1f1b():
    found = pipeline(stages(3), "1f1b", 5)
    order = [f"{task.kind.name[0]}{i}" for task, i in found.runs() if task.mesh.name == "stage 0"]
    assert " ".join(order) == "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4"


def test_only_gpipe_holds_more_with_more_microbatches():
    def activations(schedule, count):
        """Of the middle stage, whose eight layers each save a micro-batch of 512 rows."""
        first, middle, last = stages(3)
        config = dr.Config(microbatches=count, schedule=schedule)
        program = plan([first, *[middle] * 8, last], config, batch=512 * count, width=64)
        return program.microbatches.stages[1].peak_bytes / (512 * 64 * 4)

    for schedule in ("1f1b", "interleaved", "zero_bubble"):
        assert activations(schedule, 4) == pytest.approx(activations(schedule, 32), abs=0.01)
    assert 2 * 9 <= activations("1f1b", 32) < 3 * 9
    assert activations("gpipe", 32) > 32 * 9


def test_the_estimate_of_a_step_counts_its_bubbles():
    hardware, path = (
        dr.Hardware(bandwidth=1e15, latency=0),
        [m for m in stages(4) for _ in range(8)],
    )

    def seconds(count):
        return hardware.seconds(plan(path, dr.Config(microbatches=count, schedule="1f1b"), 8192))

    assert seconds(2) / seconds(16) == pytest.approx((1 + 3 / 2) / (1 + 3 / 16), rel=0.03)


def test_auto_takes_the_fastest_schedule_that_fits():
    first, last = stages(2)

    def planned(schedule="auto", limit=None):
        config = dr.Config(microbatches=8, schedule=schedule, memory_limit=limit)
        return plan([first] * 6 + [last] * 6, config, batch=4096)

    assert planned().microbatches.schedules == ["zero_bubble"]
    peaks = {name: planned(name).peak_bytes_per_device for name in SCHEDULES}
    assert peaks["1f1b"] < peaks["zero_bubble"]
    assert planned(limit=peaks["1f1b"]).microbatches.schedules == ["1f1b"]


def test_the_plan_gives_each_stage_and_draws_the_timeline():
    path = [mesh for mesh in stages(2) for _ in range(8)]
    program = plan(path, dr.Config(microbatches=4, schedule="1f1b"), batch=4096, width=1024)
    assert "Micro-batches: 4, on 2 stages, as 1f1b\n  stage 0: peak memory" in str(program)
    assert program.microbatches.stages[1].idle_share == pytest.approx(1 / 5, abs=0.02)
    assert program.to_html().count('["backward",') == 8
