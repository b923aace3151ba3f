"""Runs a cluster with the package's launcher, and gives each process's log."""

import pathlib
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[2]


def launch(arguments, jobs, logs, seconds=420, keep_going=False):
    """Runs `python *arguments` in each process of `jobs`, such as {"worker": 2}, on CPUs.

    Returns each one's exit code and what it printed. The logs stay in a new folder in `logs`.
    """
    # A benchmark's processes import this file, and choose their cores before TensorFlow is loaded.
    from tf_dtensor_rewrite.launch import run

    folder = pathlib.Path(tempfile.mkdtemp(prefix="logs-", dir=logs))
    options = {"echo": False, "timeout": seconds, "keep_going": keep_going, "gpus_per_process": 0}
    codes = run(arguments, jobs, cwd=ROOT, log_dir=folder, **options).returncodes
    return [
        (code, (folder / f"{name.replace(':', '-')}.log").read_text(errors="replace"))
        for name, code in codes.items()
    ]


def logs_of_workers(arguments, count):
    """What each process printed. If any fails, this exits with the logs of those that did."""
    with tempfile.TemporaryDirectory() as logs:
        results = launch(arguments, {"worker": count}, logs)
    if failed := [log for code, log in results if code]:
        sys.exit("\n".join(failed))
    return [log for _, log in results]
