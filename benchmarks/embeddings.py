"""Times a recommender's tables in two processes of one core each, beside Mirrored.

    python -m benchmarks.embeddings [--engines rows,searched,mirrored] [--rows 100000]

The model has 26 tables with rows of 32 floats, and a linear layer on the tanh of their bags. Each
example has a bag of 10 uniformly random ids for each table. Each process has 1,024 examples, which
change from step to step, and trains by SGD. Exits with 1 if the losses differ. Needs Linux.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time

from benchmarks.cluster import LOSS_TOLERANCE, some_of
from tests.cluster.launch import launch

TABLES, WIDTH, BAG, EXAMPLES, PROCESSES = 26, 32, 10, 1024, 2
RATE, BATCHES, CHECKED_STEPS = 0.01, 4, 6
ENGINES = {
    "mirrored": "`MultiWorkerMirroredStrategy`",
    "rows": "Ours, tables sharded by row",
    "searched": "Ours, layouts from the search",
}


def initial_weights(rows):
    import numpy as np

    rng = np.random.default_rng(0)
    tables = (rng.random((rows, WIDTH), np.float32) - 0.5 for _ in range(TABLES))
    return [*tables, (rng.random((TABLES * WIDTH, 1), np.float32) - 0.5) / 10]


def own_batches(rows, task):
    import numpy as np

    rng = np.random.default_rng([1, task])
    return [
        (
            list(rng.integers(0, rows, (TABLES, EXAMPLES, BAG))),
            rng.random((EXAMPLES, 1), np.float32),
        )
        for _ in range(BATCHES)
    ]


def descend(weights, ids, labels, combine=lambda values: values):
    """One step. `combine` adds up what each replica has, where the engine needs to be told."""
    import tensorflow as tf

    *tables, head = weights
    with tf.GradientTape() as tape:
        bags = [tf.reduce_sum(tf.gather(table, own), 1) for table, own in zip(tables, ids)]
        errors = tf.tanh(tf.concat(bags, 1)) @ head - labels
        loss = tf.reduce_sum(tf.square(errors)) / (EXAMPLES * PROCESSES)
    loss, *changes, head_change = combine([loss, *tape.gradient(loss, weights)])
    for table, change in zip(tables, changes):
        table.scatter_sub(tf.IndexedSlices(RATE * change.values, change.indices))
    head.assign_sub(RATE * head_change)
    return loss


def mirrored(rows, task):
    """Returns a step, its batches, and what else there is to report."""
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    weights = list(map(tf.Variable, initial_weights(rows)))

    def total(values):
        return tf.distribute.get_replica_context().all_reduce("SUM", values)

    step = tf.function(lambda *batch: strategy.run(descend, (weights, *batch, total)))
    batches = tf.nest.map_structure(tf.constant, own_batches(rows, task))
    return step, batches, {"held": 1.0}


def ours(rows, task, engine):
    import tensorflow as tf

    import tf_dtensor_rewrite as dr

    dr.initialize()
    mesh, initial = dr.Mesh({"data": PROCESSES}), initial_weights(rows)
    by_row = dr.Layout(["data", None], mesh)
    batches = tf.nest.map_structure(lambda x: dr.from_local(x, by_row), own_batches(rows, task))
    layouts = [by_row] * TABLES + [by_row.whole()]
    whole = sum(array.nbytes for array in initial)
    if engine == "searched":
        plain = list(map(tf.Variable, initial))
        limit = whole / PROCESSES + 64e6
        layouts = dr.auto_layouts(descend, plain, *batches[0], mesh=mesh, memory_limit=limit)[0]
        del plain
    weights = list(map(dr.Variable, initial, layouts))
    step = dr.function(lambda *batch: descend(weights, *batch))
    held = sum(shard.numpy().nbytes for each in weights for shard in each.shards) / whole
    specs = sorted({str(list(layout.specs)) for layout in layouts[:TABLES]})
    facts = {"held": held, "layouts": specs, "bytes": step.lower(*batches[0]).bytes_per_device}
    return step, batches, facts


def work(engine, rows, steps):
    """One process's part."""
    task = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    # TensorFlow sizes its thread pools by the cores that it finds when it is imported.
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[task]])
    step, batches, facts = (
        mirrored(rows, task) if engine == "mirrored" else ours(rows, task, engine)
    )
    losses, seconds = [], []
    for number in range(CHECKED_STEPS + steps):
        start = time.perf_counter()
        losses.append(float(step(*batches[number % BATCHES])))
        seconds.append(time.perf_counter() - start)
    ms = 1e3 * statistics.median(seconds[CHECKED_STEPS:])
    print("ROW", json.dumps(facts | {"ms": ms, "losses": losses[:CHECKED_STEPS]}))


def measure(engine, flags):
    options = [f"--rows={flags.rows}", f"--steps={flags.steps}", f"--work={engine}"]
    with tempfile.TemporaryDirectory() as logs:
        results = launch(["-m", "benchmarks.embeddings", *options], {"worker": PROCESSES}, logs)
    for code, log in results:
        if code != 0:
            sys.exit(log)
    return next(json.loads(line[4:]) for line in results[0][1].splitlines() if line[:4] == "ROW ")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engines", **some_of(ENGINES))
    parser.add_argument("--rows", type=int, default=100_000, help="of each table")
    parser.add_argument("--steps", type=int, default=20, help="that are timed")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.work:
        return work(flags.work, flags.rows, flags.steps)
    records = {engine: measure(engine, flags) for engine in flags.engines}
    print("| Engine | ms a step | Share of the tables held | Planned MiB received | Layouts |")
    print("|---" * 5 + "|")
    for engine, record in records.items():
        received = f"{record['bytes'] / 2**20:.1f}" if "bytes" in record else ""
        cells = (
            f"{record['ms']:.1f}",
            f"{record['held']:.2f}",
            received,
            *record.get("layouts", [""]),
        )
        print(f"| {ENGINES[engine]} |", " | ".join(cells), "|")
    first, *others = (record["losses"] for record in records.values())
    pairs = [pair for losses in others for pair in zip(first, losses)]
    if not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs):
        sys.exit(f"The losses differ: {[first, *others]}")


if __name__ == "__main__":
    main()
