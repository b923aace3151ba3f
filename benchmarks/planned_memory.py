"""Compares the memory that a step takes with its plan, in two processes of one device each.

    python -m benchmarks.planned_memory [-k transformer]

Each row has fresh processes. It gives the highest resident memory of a few steps, less what the
process held when the cluster had started, and less the code that TensorFlow's libraries have paged
in since. Exits with 1 if a row is more than 15% off. Needs Linux.
"""

import argparse
import json
import os
import pathlib
import re
import sys
import tempfile

from tests.cluster.launch import launch

PROCESSES, STEPS, TOLERANCE, GB = 2, 2, 0.15, 1e9

ROWS = {
    "mlp": ("mlp", None),
    "mlp, limited": ("mlp", 1.2 * GB),
    "fsdp": ("fsdp", None),
    "transformer": ("transformer", None),
    "transformer, limited": ("transformer", 1.5 * GB),
    "attention": ("attention", None),
}


def status_bytes(field):
    return 1024 * int(
        re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]
    )


def work(row):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[task_index()]])
    import tensorflow as tf

    import tf_dtensor_rewrite as dr
    from benchmarks import memory_models

    dr.initialize()
    mesh = dr.Mesh({"data": PROCESSES})
    dr.function(tf.reduce_sum)(memory_models.batch(mesh, PROCESSES)).numpy()
    start, (model, limit) = status_bytes("RssAnon"), ROWS[row]
    step, inputs = getattr(memory_models, model)(mesh)
    step = dr.function(step, config=dr.Config(memory_limit=limit))
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the initializers' peak.
    for _ in range(STEPS):
        step(*inputs).numpy()
    peak = status_bytes("VmHWM") - status_bytes("RssFile")
    print("ROW", step.lower(*inputs).peak_bytes_per_device, peak - start)


def task_index():
    return json.loads(os.environ["TF_CONFIG"])["task"]["index"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", default="", help="only the rows whose name has this in it")
    flags, worst = parser.parse_args(), 0.0
    print("| Step | Limit, GB | Planned | Measured | Ratio |\n|---|---|---|---|---|")
    for row in (row for row in ROWS if flags.k in row):
        with tempfile.TemporaryDirectory() as logs:
            command = ["-m", "benchmarks.planned_memory", row]
            results = launch(command, {"worker": PROCESSES}, logs)
        if failed := [log for code, log in results if code]:
            sys.exit(failed[0])
        figures = [re.search(r"ROW (\d+) (\d+)", log).groups() for _, log in results]
        planned, measured = (max(map(int, each)) / GB for each in zip(*figures))
        limit = f"{ROWS[row][1] / GB:.1f}" if ROWS[row][1] else ""
        print(f"| {row} | {limit} | {planned:.2f} | {measured:.2f} | {measured / planned:.2f} |")
        worst = max(worst, abs(measured / planned - 1))
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(work(sys.argv[1]) if "TF_CONFIG" in os.environ else main())
