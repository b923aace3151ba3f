"""Checkpoints in the background, and signals, in real processes on the loopback interface."""

import signal

import pytest
import tensorflow as tf

from tests.cluster.launch import launch

pytestmark = pytest.mark.timeout(480)


def run(folder, mode):
    arguments = ["-m", "tests.cluster.saving_worker", folder, mode]
    return launch(arguments, {"chief": 1, "worker": 1}, folder, keep_going=True)


def test_a_cluster_saves_in_the_background_and_on_preemption(tmp_path):
    for code, log in run(tmp_path, "handled"):
        assert code == 0, log
    last = tf.train.load_variable(tmp_path / "at exit", "w/.ATTRIBUTES/VARIABLE_VALUE")
    assert last.tolist() == [10] * 5


def test_sigterm_ends_a_process_that_has_no_handler(tmp_path):
    codes = [code for code, _ in run(tmp_path, "unhandled")]
    # The slower one may learn of the other's death before it signals itself.
    assert -signal.SIGTERM in codes and set(codes) <= {-signal.SIGTERM, 1}
