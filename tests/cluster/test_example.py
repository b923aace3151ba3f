import re
import subprocess
import sys

import pytest

from tests.cluster.launch import ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_llama_that_is_killed_resumes_and_matches_the_unsharded_losses():
    pytest.importorskip("keras_hub")
    command = [sys.executable, "examples/llama_on_a_cluster.py", "--processes=2", "--steps=4"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    runs = run.stdout.split("It was killed.")
    assert [re.findall(r"Epoch (\d)/4", text) for text in runs] == [["1", "2", "3"], ["3", "4"]]
    assert "The losses match." in run.stdout
