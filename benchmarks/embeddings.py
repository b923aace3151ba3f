"""Times a recommender's tables in two processes of one core each, beside Mirrored and TorchRec.

    python -m benchmarks.embeddings [--engines rows,searched,mirrored] [--rows 100000]
        [--torchrec_python PYTHON]

The model has 26 tables with rows of 32 floats, and a linear layer on the tanh of their bags. Each
example has a bag of 10 uniformly random ids for each table. Each process has 1,024 examples, which
change from step to step, and trains by SGD. Exits with 1 if the losses differ. Needs Linux.

TorchRec takes part if an interpreter is named that has it:

    python -m venv ../torchrec && cd ../torchrec
    bin/pip install torch==2.13.0 fbgemm-gpu-cpu==1.8.0
    bin/pip install numpy pyre-extensions tensordict torchmetrics==1.0.3 tqdm
    bin/pip install --no-deps torchrec==1.8.0
"""

import argparse
import json
import math
import os
import shutil
import statistics
import sys
import tempfile
import time

from benchmarks.cluster import LOSS_TOLERANCE, some_of
from tests.cluster.launch import logs_of_workers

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


def torchrec(rows, task, folder):
    from benchmarks.embeddings_torchrec import engine

    return engine(initial_weights(rows), own_batches(rows, task), RATE, task, PROCESSES, folder)


def work(flags):
    """One process's part."""
    if flags.work == "torchrec" and flags.torchrec_python:
        os.execvp(flags.torchrec_python, [flags.torchrec_python, *arguments("torchrec", flags)])
    task = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    # The frameworks size their thread pools by the cores that they find when they are imported.
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[task]])
    if flags.work == "torchrec":
        step, batches, facts = torchrec(flags.rows, task, flags.folder)
    elif flags.work == "mirrored":
        step, batches, facts = mirrored(flags.rows, task)
    else:
        step, batches, facts = ours(flags.rows, task, flags.work)
    losses, seconds, busy = [], [], []
    for number in range(CHECKED_STEPS + flags.steps):
        start, start_busy = time.perf_counter(), time.process_time()
        losses.append(float(step(*batches[number % BATCHES])))
        seconds.append(time.perf_counter() - start)
        busy.append(time.process_time() - start_busy)
    ms, busy_ms = (1e3 * statistics.median(each[CHECKED_STEPS:]) for each in (seconds, busy))
    print("ROW", json.dumps(facts | {"ms": ms, "busy": busy_ms, "losses": losses[:CHECKED_STEPS]}))


def arguments(engine, flags):
    options = {"work": engine, "rows": flags.rows, "steps": flags.steps, "folder": flags.folder}
    return ["-m", "benchmarks.embeddings", *(f"--{name}={x}" for name, x in options.items())]


def measure(engine, flags):
    other_python = [f"--torchrec_python={flags.torchrec_python}"] if engine == "torchrec" else []
    with tempfile.TemporaryDirectory() as flags.folder:
        log, *_ = logs_of_workers([*arguments(engine, flags), *other_python], PROCESSES)
    return next(json.loads(line[4:]) for line in log.splitlines() if line[:4] == "ROW ")


def interpreter(name):
    if (path := shutil.which(name)) is None:
        raise argparse.ArgumentTypeError(f"{name!r} is no program that can be run")
    return os.path.abspath(path)  # The processes start in the project's folder.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engines", **some_of(ENGINES))
    parser.add_argument("--rows", type=int, default=100_000, help="of each table")
    parser.add_argument("--steps", type=int, default=20, help="that are timed")
    parser.add_argument("--torchrec_python", type=interpreter, help="adds TorchRec, run by this")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.work:
        return work(flags)
    engines = [*flags.engines, *(["torchrec"] if flags.torchrec_python else [])]
    records = {engine: measure(engine, flags) for engine in engines}
    print("| Engine | ms a step | Processor ms | Share of tables held | Planned MiB | Layouts |")
    print("|---" * 6 + "|")
    for engine, record in records.items():
        received = f"{record['bytes'] / 2**20:.1f}" if "bytes" in record else ""
        cells = (
            f"{record['ms']:.1f}",
            f"{record['busy']:.1f}",
            f"{record['held']:.2f}",
            received,
            *record.get("layouts", [""]),
        )
        print(f"| {ENGINES.get(engine, 'TorchRec')} |", " | ".join(cells), "|")
    first, *others = (record["losses"] for record in records.values())
    pairs = [pair for losses in others for pair in zip(first, losses)]
    if not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs):
        sys.exit(f"The losses differ: {[first, *others]}")


if __name__ == "__main__":
    main()
