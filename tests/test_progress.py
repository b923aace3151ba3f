import logging
import re
import threading
import time

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite import progress
from tf_dtensor_rewrite.grappler_like.pipeline import PASSES
from tf_dtensor_rewrite.search.solver import Solver


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(progress, "_SHORTEST_WAIT", 0.001)
    monkeypatch.setattr(progress, "_LONGEST_WAIT", 0.001)


def test_a_quick_job_says_nothing_and_leaves_no_thread(capsys):
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), progress.step("Dividing"):
        divmod(1, 0)
    assert capsys.readouterr() == ("", "") and set(threading.enumerate()) <= before


def test_one_long_step_is_reported_in_whole_lines(often, capsys):
    with progress.step("Searching"):
        with progress.step("Lowering"):
            pass
        with progress.step("Solving 100%"):
            time.sleep(0.2)
    lines = capsys.readouterr().err.splitlines(keepends=True)
    pattern = r"tf-dtensor-rewrite: \[ +\d+ s\] Searching > Solving 100%\n"
    assert sum(bool(re.fullmatch(pattern, line)) for line in lines) > 1


def test_the_logger_turns_it_off(often, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tf_dtensor_rewrite.progress"), "disabled", True)
    with progress.step("Waiting"):
        time.sleep(0.05)
    assert capsys.readouterr().err == ""


def test_a_search_and_a_fit_say_what_they_try(monkeypatch):
    seen = []

    def watched(function):
        return lambda *args: seen.append(" > ".join(steps)) or function(*args)

    monkeypatch.setattr(Solver, "solve", watched(Solver.solve))
    monkeypatch.setitem(PASSES, "schedule", watched(PASSES["schedule"]))

    def step(x, w):
        return tf.reduce_sum(tf.tanh(x @ w) @ w)

    specs = tf.TensorSpec([64, 64]), tf.TensorSpec([64, 64])
    with progress.job() as steps, pytest.raises(dr.LayoutError, match="least memory"):
        dr.auto_plan(step, *specs, mesh=dr.Mesh({"x": 2}), config=dr.Config(memory_limit=1024))
    assert seen[0] == "Searching layouts > Lowering candidate 1 > Planning"
    assert any(line.startswith("Searching layouts > Solving for candidate") for line in seen)
    assert re.search(r"micro-batches > Fitting 1.0 KiB a device > Trying .* recomputed", str(seen))
