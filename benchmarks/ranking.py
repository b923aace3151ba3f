"""Checks that the cost model ranks plans as the clock does, in two processes of one core each.

    python -m benchmarks.ranking

The rates of `Hardware` are measured first, on products and all-reduces. Then each model's
training step runs under several plans, which take turns. Exits with 1 if the model puts two plans
in the wrong order although their measured times are more than a tenth apart. Needs Linux.
"""

import functools
import itertools
import json
import os
import statistics
import sys
import time

from tests.cluster.launch import logs_of_workers

ROUNDS, NOISE = 15, 0.1


def median_seconds(calls):
    """Every process makes the same number of calls, since they communicate."""
    samples = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in samples.items()}


def measure_hardware(mesh):
    import tensorflow as tf

    import tf_dtensor_rewrite as dr

    rows, size = dr.Layout(["x", None], mesh), 1024
    tall, tiny, wide = (
        dr.shard(tf.ones(s), rows) for s in ([2 * size, size], [2, 1], [2, size**2])
    )
    few_rows = dr.shard(tf.ones([2 * 8, 4 * size]), rows)
    kernel, large = (dr.shard(tf.ones([n, n]), rows.whole()) for n in (size, 4 * size))
    product, total = dr.function(tf.matmul), dr.function(lambda x: tf.reduce_sum(x, 0))

    @dr.function
    def eleven_totals(x):
        for _ in range(11):
            x /= tf.reduce_sum(x, 0)
        return x

    seconds = median_seconds(
        {
            "arithmetic": lambda: product(tall, kernel),
            "reading": lambda: product(few_rows, large),
            "one": lambda: total(tiny),
            "eleven": lambda: eleven_totals(tiny),
            "wide": lambda: total(wide),
        }
    )
    # All processes must search with the same figures, so they take their mean.
    means = total(dr.from_local(tf.constant([list(seconds.values())]), rows)).numpy() / 2
    seconds = dict(zip(seconds, means.tolist()))
    flops = 2 * size**3 / seconds["arithmetic"]
    return dr.Hardware(
        flops=flops,
        flops_per_byte=flops * seconds["reading"] / (4 * (4 * size) ** 2),
        bandwidth=4 * size**2 / (seconds["wide"] - seconds["one"]),
        latency=(seconds["eleven"] - seconds["one"]) / 10,
    )


def work():
    task = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[task]])
    import tensorflow as tf

    import tf_dtensor_rewrite as dr
    from tests.search import models

    dr.initialize()
    mesh = dr.Mesh({"x": 2})
    hardware = measure_hardware(mesh)
    print("ROW", json.dumps(["rates", str(hardware), 0, 0]))
    for title, model in {
        "Wide MLP, small batch": models.mlp(32, 1024, 2048, pairs=2),
        "Narrow MLP, large batch": models.mlp(8192, 128, 256, pairs=2),
        "Transformer": models.transformer(4, 128, 256),
    }.items():
        plans = {name: model.by_hand(mesh)[name] for name in ("data", "fsdp", "tensor")}
        plans["replicated"] = tf.nest.map_structure(lambda k: k.whole(), plans["data"])
        plans["searched"] = dr.auto_layouts(model.step, *model.specs, mesh=mesh, hardware=hardware)
        step, values = dr.function(model.step), model.values()
        placed = {name: tf.nest.map_structure(dr.shard, values, k) for name, k in plans.items()}
        calls = {name: functools.partial(step, *args) for name, args in placed.items()}
        for name, seconds in median_seconds(calls).items():
            estimate = hardware.seconds(step.lower(*placed[name]))
            print("ROW", json.dumps([title, name, estimate, seconds]))


def main():
    lines = logs_of_workers(["-m", "benchmarks.ranking", "work"], 2)[0].splitlines()
    rates, *rows = [json.loads(line[4:]) for line in lines if line.startswith("ROW ")]
    print(f"{rates[1]}\n\n| Model | Plan | Estimated ms | Measured ms |\n|---|---|---|---|")
    for title, name, estimate, seconds in sorted(rows, key=lambda row: (row[0], row[2])):
        print(f"| {title} | {name} | {estimate * 1e3:.1f} | {seconds * 1e3:.1f} |")
    pairs = [(a, b) for a, b in itertools.permutations(rows, 2) if a[0] == b[0]]
    apart = [(quick, slow) for quick, slow in pairs if slow[3] > quick[3] * (1 + NOISE)]
    wrong = [(quick, slow) for quick, slow in apart if quick[2] >= slow[2]]
    print(f"\n{len(apart) - len(wrong)} of {len(apart)} pairs that differ are ranked correctly.")
    sys.exit(int(bool(wrong)))


if __name__ == "__main__":
    work() if sys.argv[1:] == ["work"] else main()
