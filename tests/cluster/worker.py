"""One process of a test cluster: `python -m tests.cluster.worker FOLDER DEVICES ACT...`.

It prints what it finds as lines of `RESULT [key, value]`.
"""

import json
import os
import pathlib
import signal
import sys
import time
import traceback

import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cluster import data_checks, pipeline_checks  # noqa: F401 (They add to CHECKS.)
from tests.cluster.checks import CHECKS, process
from tests.cluster.training import train
from tests.oracle import XY, layout


def report(key, value):
    sys.stdout.write(f"\nRESULT {json.dumps([key, value])}\n")


def die(*args, **kwargs):
    report("died at", time.time())
    os.kill(os.getpid(), signal.SIGKILL)


def checks(folder, *names):
    for name in names or CHECKS:
        try:
            CHECKS[name](folder)
            report(name, "passed")
        except BaseException:
            report(name, traceback.format_exc())


def train_until_killed(folder, victim, last_step):
    """The victim dies in the middle of a save, with its own slices written."""
    save = tf.raw_ops.SaveV2.__wrapped__.__globals__
    for step, loss in train(folder / "run", dr.Mesh(XY)):
        report(f"loss {step}", loss)
        if (process(), step) == (int(victim), int(last_step)):
            save["merge_v2_checkpoints"] = die


def die_in_a_call(folder, victim):
    x = dr.shard(tf.ones([4]), layout("x", dr.Mesh({"x": 2})))

    @dr.function
    def total(x):
        pause = tf.numpy_function(die if process() == int(victim) else lambda: 1.0, [], tf.float64)
        return tf.reduce_sum(x * tf.cast(pause, tf.float32))

    total(x)


def leave_early(folder, leaver):
    if process() != int(leaver):
        dr.function(tf.reduce_sum)(dr.shard(tf.ones([4]), layout("x", dr.Mesh({"x": 2}))))


def main(folder, device_count, *acts):
    dr.configure_cpu_devices(int(device_count))
    dr.initialize()
    try:
        for name, *arguments in (act.split(":") for act in acts):
            globals()[name](pathlib.Path(folder), *arguments)
    except Exception as error:
        report("error", [type(error).__name__, str(error), time.time()])
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
