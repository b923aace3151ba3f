import subprocess
import sys

import pytest

from tests.cluster.launch import ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_dlrm_resumes_in_more_processes_and_is_served_by_stock_tensorflow():
    command = [sys.executable, "examples/dlrm_on_a_cluster.py", "--steps=3"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Step 3 on 2 devices" in run.stdout
    assert "Step 4 on 4 devices" in run.stdout
    assert "So do the predictions that stock TensorFlow serves." in run.stdout
