"""Compares the bytes that cross the loopback interface with the plan's.

    unshare --map-root-user --net sh -c 'ip link set lo up && python -m benchmarks.loopback'

Four processes with one device each run a few reshards, and lookups of uniformly random ids with
their updates. The network namespace keeps other programs' traffic out of the count. Exits with 1 if
a case is more than 20% off. Needs Linux.
"""

import json
import pathlib
import sys
import time

from tests.cluster.launch import logs_of_workers

PROCESSES, SIZE, CALLS, TOLERANCE = 4, 1024, 5, 0.2


def loopback_bytes():
    rows = pathlib.Path("/proc/net/dev").read_text().replace(":", " ").splitlines()
    return next(int(fields[1]) for fields in map(str.split, rows) if fields[0] == "lo")


def work():
    """One process's part. In every case all devices receive alike, so the plan gives the total."""
    import tensorflow as tf

    import tf_dtensor_rewrite as dr

    dr.initialize()
    mesh = dr.Mesh({"x": PROCESSES})
    rows, columns, whole = (dr.Layout(s, mesh) for s in (["x", None], [None, "x"], [None, None]))
    cases = {
        "all-gather": lambda x: dr.relayout(x, whole),
        "all-to-all": lambda x: dr.relayout(x, columns),
        "all-reduce": lambda x: dr.relayout(tf.matmul(x, x, transpose_a=True), whole),
        "reduce-scatter": lambda x: dr.relayout(tf.matmul(x, x, transpose_a=True), rows),
        "exchange": lambda x: dr.relayout(tf.roll(x, SIZE // 8, 0), rows),
    }
    table = dr.Variable(lambda: tf.zeros([1_000_000, 32]), rows)

    def look_up(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(tf.reduce_sum(tf.gather(table, ids), 1)))
        table.scatter_sub(tape.gradient(loss, table))

    bags = {"routed lookup": 1, "pooled lookup": 20}
    cases |= dict.fromkeys(bags, look_up)
    meet, token = dr.function(tf.reduce_sum), dr.shard(tf.ones([PROCESSES, 1]), rows)
    for name, case in cases.items():
        height = 4 * SIZE if "reduce" in name else SIZE  # So that summing beats gathering.
        x = tf.ones([height, SIZE])
        if name in bags:
            x = tf.random.stateless_uniform([32 * SIZE, bags[name]], [0, 0], 0, 10**6, tf.int32)
        fn, x = dr.function(case), dr.shard(x, rows)
        fn(x)
        meet(token)
        before, start = loopback_bytes(), time.perf_counter()
        for _ in range(CALLS):
            fn(x)
        measured, seconds = loopback_bytes() - before, time.perf_counter() - start
        meet(token)
        planned = fn.lower(x).bytes_per_device
        print("CASE", json.dumps([name, planned, measured / CALLS / PROCESSES, seconds / CALLS]))


def main():
    log = logs_of_workers(["-m", "benchmarks.loopback", "work"], PROCESSES)[0]
    cases = [json.loads(line[5:]) for line in log.splitlines() if line[:5] == "CASE "]
    print("| Case | Planned bytes a device | Measured | Ratio | ms a call |\n|---|---|---|---|---|")
    for name, planned, measured, seconds in cases:
        ratio = measured / planned
        print(f"| {name} | {planned:,.0f} | {measured:,.0f} | {ratio:.3f} | {seconds * 1e3:.1f} |")
    sys.exit(int(any(abs(measured / planned - 1) > TOLERANCE for _, planned, measured, _ in cases)))


if __name__ == "__main__":
    work() if sys.argv[1:] == ["work"] else main()
