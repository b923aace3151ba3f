"""Times a pipeline of two stages, in two processes of one core each, beside one unsharded core.

    python -m benchmarks.pipeline [--schedules 1f1b,zero_bubble] [--microbatches 8]
    python -m benchmarks.pipeline --memory

The engines take turns in the same processes. With `--memory`, each run gets fresh processes
instead, and reports what a step adds to their memory, for 4 and 16 micro-batches of one size.
Exits with 1 if the losses differ. Needs Linux.
"""

import argparse
import json
import math
import os
import pathlib
import statistics
import sys
import time

from benchmarks.cluster import LOSS_TOLERANCE, some_of
from benchmarks.planned_memory import status_bytes
from tests.cluster.launch import logs_of_workers

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")


def make_step(weights, cross):
    """A step of gradient descent on an MLP. `cross(x, layer)` brings x to that layer."""
    import tensorflow as tf

    def step(x, y):
        with tf.GradientTape() as tape:
            for layer, weight in enumerate(weights):
                x = tf.tanh(cross(x, layer) @ weight)
            loss = tf.reduce_mean(tf.square(x - y))
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.1 * gradient)
        return loss

    return tf.function(step, autograph=False)


def engines(flags):
    """For each name, a function that runs a step and returns the loss if this process has it.

    Also returns a function that waits for the other process.
    """
    import numpy as np
    import tensorflow as tf

    import tf_dtensor_rewrite as dr

    dr.initialize()
    rng, width = np.random.default_rng(0), flags.width
    values = rng.normal(0, width**-0.5, (flags.layers, width, width)).astype("float32")
    x, y = rng.standard_normal((2, flags.rows * flags.microbatches, width), "float32")
    devices = dr.Mesh({"process": 2}).devices
    whole = [dr.Layout([None, None], dr.Mesh({"x": 1}, [device])) for device in devices]
    batch = dr.shard(x, whole[0]), dr.shard(y, whole[1])

    def pipeline(schedule):
        run = flags.layers // (4 if schedule == "interleaved" else 2)
        layouts = [whole[layer // run % 2] for layer in range(flags.layers)]
        weights = list(map(dr.Variable, values, layouts))
        step = make_step(weights, lambda x, layer: dr.copy_to_mesh(x, layouts[layer]))
        config = dr.Config(microbatches=flags.microbatches, schedule=schedule)
        partitioned = dr.function(step, config=config)
        return lambda: [float(loss) for loss in partitioned(*batch).shards]

    def unsharded():
        if not whole[1].mesh.local:  # The process that has the pipeline's loss runs this one too.
            return list
        step = make_step(list(map(tf.Variable, values)), lambda x, layer: x)
        tensors = tf.constant(x), tf.constant(y)
        return lambda: [float(step(*tensors))]

    meet = dr.function(tf.reduce_sum)
    ones = dr.shard(tf.ones([2]), dr.Layout(["process"], dr.Mesh({"process": 2})))
    made = {schedule: pipeline(schedule) for schedule in flags.schedules}
    return made if flags.memory else {"unsharded": unsharded(), **made}, lambda: meet(ones)


def work(flags):
    """What each process does. TensorFlow sizes its thread pools by the cores that it finds."""
    task = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[task]])
    steps, meet = engines(flags)
    before = status_bytes("RssAnon")
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of making the batch.
    losses = {name: step() + step() for name, step in steps.items()}
    seconds = {name: [] for name in steps}
    for name, step in [*steps.items()] * flags.rounds:
        meet()
        start = time.perf_counter()
        step()
        seconds[name].append(time.perf_counter() - start)
    mib = (status_bytes("VmHWM") - status_bytes("RssFile") - before) / 2**20
    print("ROW", json.dumps({"losses": losses, "seconds": seconds, "mib": mib}))


def run(*arguments):
    """Each process's record."""
    logs = logs_of_workers(["-m", "benchmarks.pipeline", *sys.argv[1:], *arguments, "--work"], 2)
    return [json.loads(log.partition("ROW ")[2].splitlines()[0]) for log in logs]


def print_speed():
    first, second = run()
    alone = statistics.median(second["seconds"]["unsharded"])
    print(f"| Step | ms | Speed |\n|---|---|---|\n| unsharded | {1e3 * alone:.0f} | 1 |")
    for name, seconds in first["seconds"].items():
        if name != "unsharded":
            median = statistics.median(map(max, seconds, second["seconds"][name]))
            print(f"| {name} | {1e3 * median:.0f} | {alone / median:.2f} |")
    losses = second["losses"]
    pairs = [pair for own in losses.values() for pair in zip(own, losses["unsharded"], strict=True)]
    if not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs):
        sys.exit(f"The losses differ: {losses}")


def print_memory(flags):
    print("| Schedule | Micro-batches | First stage, MiB | Second stage, MiB |\n|---|---|---|---|")
    for schedule in flags.schedules:
        for count in (4, 16):
            records = run("--schedules", schedule, "--microbatches", count, "--rounds", 0)
            print(f"| {schedule} | {count} |", " | ".join(f"{r['mib']:.0f}" for r in records), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--schedules", **some_of(SCHEDULES))
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--rows", type=int, default=512, help="of one micro-batch")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9, help="timed steps of each row")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.work:
        work(flags)
    else:
        print_memory(flags) if flags.memory else print_speed()


if __name__ == "__main__":
    main()
