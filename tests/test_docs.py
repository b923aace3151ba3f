"""The first pages that a user reads must run as they stand."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cluster.launch import launch
from tests.pages import ROOT, before_and_after, mirrored_strategy, python_blocks, run_program


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/parallelism.md"])
def test_the_examples_on_a_page_run_in_order(page):
    code = "\n".join(python_blocks((ROOT / page).read_text()))
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "all_reduce over data" in run.stdout


@pytest.mark.parametrize(
    ("heading", "needs"), [("A MirroredStrategy loop", "keras"), ("A tf_keras model", "tf_keras")]
)
def test_a_move_from_a_strategy_keeps_the_losses(tmp_path, monkeypatch, heading, needs):
    pytest.importorskip(needs)
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", mirrored_strategy)
    codes = before_and_after(heading)
    before, after = map(run_program, codes, [tmp_path / "before.py", tmp_path / "after.py"])
    np.testing.assert_allclose(after["losses"], before["losses"], rtol=1e-5)
    assert len(set(after["losses"])) > 2
    kernel = after["model"].weights[0]
    assert isinstance(kernel if needs == "tf_keras" else kernel.value, dr.Variable)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_move_from_a_multi_worker_job_keeps_the_losses(tmp_path):
    found = []
    for code in before_and_after("A multi-worker job"):
        (tmp_path / "train.py").write_text(code + "print('LOSSES', losses)")
        for status, log in launch([tmp_path / "train.py"], {"worker": 2}, tmp_path):
            assert status == 0, log
            found.append(json.loads(re.search("LOSSES (.*)", log)[1]))
    assert np.shape(found) == (4, 4)
    np.testing.assert_allclose(found[1:], [found[0]] * 3, rtol=1e-5)


def test_every_link_between_pages_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([\w./-]+\.\w+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
