"""Real processes on the loopback interface. Starting one is dear, so each launch does much."""

import json
import signal

import numpy as np
import pytest

import tf_dtensor_rewrite as dr
from tests.cluster import data_checks, pipeline_checks  # noqa: F401 (They add to CHECKS.)
from tests.cluster.checks import CHECKS
from tests.cluster.launch import launch
from tests.cluster.training import STEPS, train

pytestmark = pytest.mark.timeout(900)


def run(folder, jobs, device_count, *acts):
    """What each process reported, with its exit code and its whole log."""
    arguments = ["-m", "tests.cluster.worker", folder, device_count, *acts]
    reports = []
    for code, log in launch(arguments, jobs, folder, keep_going=True):
        found = [json.loads(line[7:]) for line in log.splitlines() if line.startswith("RESULT ")]
        reports.append(dict(found) | {"exit code": code, "log": log})
    return reports


def losses(report):
    return {step: report[f"loss {step}"] for step in range(STEPS) if f"loss {step}" in report}


def assert_told_of_the_death(reports, victim, name):
    dead = reports[victim]
    assert dead["exit code"] == -signal.SIGKILL, dead["log"]
    for survivor in reports[:victim] + reports[victim + 1 :]:
        assert survivor["exit code"] == 1, survivor["log"]
        kind, message, time = survivor["error"]
        assert kind == "UnavailableError"
        assert name in message.partition("the process has died")[0]
        assert time - dead["died at"] < 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def two_by_two(folder):
    return run(folder, {"worker": 2}, 2, "checks", "train_until_killed:1:3")


@pytest.fixture(scope="module")
def four_by_one(folder, two_by_two):
    """Takes over the training, until the leader is killed."""
    return run(folder, {"chief": 1, "worker": 3}, 1, "checks", "train_until_killed:0:6")


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("cluster", ["two_by_two", "four_by_one"])
def test_in_every_process(request, cluster, check):
    for report in request.getfixturevalue(cluster):
        assert report.get(check) == "passed", report.get(check, report["log"])


def test_a_killed_peer_is_a_clear_error_within_a_minute(two_by_two):
    assert_told_of_the_death(two_by_two, 1, "/job:worker/replica:0/task:1")


def test_a_killed_leader_is_a_clear_error_within_a_minute(four_by_one):
    assert_told_of_the_death(four_by_one, 0, "/job:chief/replica:0/task:0")


def test_training_killed_in_a_save_resumes_on_other_processes(
    folder, two_by_two, four_by_one, tmp_path
):
    alone = dict(train(folder / "run", dr.Mesh({"x": 3, "y": 1})))
    runs = [*map(losses, two_by_two), *map(losses, four_by_one), alone]
    assert list(map(list, runs)) == [[0, 1, 2, 3]] * 2 + [[3, 4, 5, 6]] * 4 + [[6, 7, 8]]
    want = dict(train(tmp_path))
    for got in runs:
        np.testing.assert_allclose(list(got.values()), [want[step] for step in got], 1e-4)
    assert not (folder / "run" / "ckpt-4_temp").exists()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_peer_killed_during_a_call_is_a_clear_error(tmp_path, victim):
    reports = run(tmp_path, {"worker": 2}, 1, f"die_in_a_call:{victim}")
    assert_told_of_the_death(reports, victim, f"task:{victim}")


@pytest.mark.slow
def test_a_process_that_ends_early_is_an_error_in_the_others(tmp_path):
    left, stayed = run(tmp_path, {"worker": 2}, 1, "leave_early:0")
    assert (left["exit code"], stayed["exit code"]) == (0, 1)
    assert "task:0 is exiting" in stayed["error"][1]
