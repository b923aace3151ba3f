import html
import json
import os
import re
import shutil
import subprocess

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr

HOSTILE = "</script><img src=x onerror=alert(1)>"
MESH = dr.Mesh.abstract({"x": 2, "y": 3})


def program(steps):
    def fn(state):
        x = state[HOSTILE]
        for _ in range(steps):
            x = x * tf.reduce_sum(x, 0)
        return x

    state = {HOSTILE: dr.TensorSpec([6, 8], tf.float32, dr.Layout(["y", "x"], MESH))}
    return dr.function(tf.function(fn, autograph=False)).lower(state)


def test_the_page_needs_nothing_else_and_keeps_names_as_text():
    page = program(1).to_html()
    assert "<img" not in page and not re.search(r"https?:|<link|<\w+ src|@import", page)
    (plan,) = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    assert plan["tensors"][0][0] == f"state/{HOSTILE}"
    ((source, *_, received, why),) = plan["collectives"]
    assert "test_page.py:" in source and received == pytest.approx(4 / 3 * 16) and "sum" in why


def test_a_notebook_gets_the_same_page_in_a_frame():
    plan = program(1)
    assert html.unescape(re.search('srcdoc="([^"]*)"', plan._repr_html_())[1]) == plan.to_html()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_blocks_and_a_page_of_rows_of_a_large_program(tmp_path):
    plan = program(5000)
    assert len(plan.graph.nodes) >= 15_000
    click = '<script>document.querySelectorAll("th")[1].click()</script>'
    (tmp_path / "plan.html").write_text(plan.to_html() + click, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    profile, page = f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "plan.html").as_uri()
    done = subprocess.run(
        ["chromium", *flags.split(), profile, page], capture_output=True, text=True, timeout=200
    )
    drawn = re.search("<main>.*</main>", done.stdout)[0]
    holders = [device % 2 * 3 + device // 2 for device in range(6)]
    assert re.findall(r'title="device (\d)"', drawn) == list(map(str, holders))
    assert html.escape(HOSTILE) in drawn and "<img" not in drawn
    assert drawn.count("<tr>") < 60 and "Show more of 5,000" in drawn
    assert re.findall(r">(Sum\w*)<", drawn)[:3] == ["Sum", "Sum_1", "Sum_2"]
