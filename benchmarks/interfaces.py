"""Times what users call around a step, beside DTensor or plain TensorFlow, small and large.

python -m benchmarks.interfaces
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr

dtensor = tf.experimental.dtensor
Race = tuple[str, Callable[[], object], str, Callable[[], object]]


def races(side: int, folder: str) -> Iterator[Race]:
    array = np.random.default_rng(0).random((side, side), np.float32)
    mesh, their_mesh = dr.Mesh({"x": 4}), dtensor.create_mesh([("x", 4)])
    rows, columns = dr.Layout(["x", None], mesh), dr.Layout([None, "x"], mesh)
    their_rows, their_columns, their_whole = (
        dtensor.Layout([axis or dtensor.UNSHARDED for axis in specs], their_mesh)
        for specs in (["x", None], [None, "x"], [None, None])
    )

    def their_shard() -> tf.Tensor:
        return dtensor.pack([tf.constant(part) for part in np.split(array, 4)], their_rows)

    ours, theirs = dr.shard(array, rows), their_shard()
    yield "shard", lambda: dr.shard(array, rows), "dtensor", their_shard
    yield "numpy", ours.numpy, "dtensor", lambda: dtensor.relayout(theirs, their_whole).numpy()
    yield (
        "eager relayout",
        lambda: dr.relayout(ours, columns),
        "dtensor",
        lambda: dtensor.unpack(dtensor.relayout(theirs, their_columns)),
    )

    dataset = tf.data.Dataset.from_tensors(array).repeat()
    sharded_batches, batches = iter(dr.distribute_dataset(dataset, rows)), iter(dataset)
    yield "dataset batch", lambda: next(sharded_batches), "plain", lambda: next(batches)

    sharded, plain = (
        tf.train.Checkpoint(w=w) for w in (dr.Variable(array, rows), tf.Variable(array))
    )
    ours_path, plain_path = f"{folder}/sharded", f"{folder}/plain"
    yield (
        "checkpoint write",
        lambda: sharded.write(ours_path),
        "plain",
        lambda: plain.write(plain_path),
    )
    yield (
        "checkpoint read",
        lambda: sharded.read(ours_path),
        "plain",
        lambda: plain.read(plain_path),
    )


def median_times(*calls: Callable[[], object]) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + 1
    for turn in itertools.count():
        if turn > 5 and time.perf_counter() > end:
            break
        for call, times in zip(calls, samples):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def main() -> None:
    dr.configure_cpu_devices(4)
    for side in (32, 4096):
        with tempfile.TemporaryDirectory() as folder:
            for name, ours, peer, theirs in races(side, folder):
                mine, other = median_times(ours, theirs)
                print(
                    f"{name:17}{side:5} x {side:<5}{mine * 1e3:9.3f} ms  "
                    f"{peer:>8}{other * 1e3:9.3f} ms  {other / mine:6.2f} times its speed"
                )


if __name__ == "__main__":
    main()
