"""Times the command on SavedModels, beside a plain load and save, and measures its peak memory.

It also times the loading and the first call of each converted model, beside the original's.

    python -m benchmarks.convert [-k heavy]

Each step is a process of its own, whose peak the operating system reports.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

MODELS = {"small": (4, 256), "deep": (400, 64), "heavy": (16, 4096)}
"""The layers and the width of each."""

_SAVE = """
import sys, tensorflow as tf
path, layers, width = sys.argv[1], *map(int, sys.argv[2:])
model = tf.Module()
model.kernels = [
    tf.Variable(tf.random.normal([width, width]), name=f"{i}/kernel") for i in range(layers)
]
@tf.function(input_signature=[tf.TensorSpec([None, width])])
def serve(x):
    for kernel in model.kernels:
        x = tf.tanh(x @ kernel)
    return x
tf.saved_model.save(model, path, serve)
"""
_COPY = """
import sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
tf.saved_model.save(model, sys.argv[2], model.signatures)
"""
_LOAD = """
import sys, time, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
label, path, width = sys.argv[1:]
x = tf.ones([2, int(width)])
start = time.perf_counter()
model = tf.saved_model.load(path)
loaded = time.perf_counter()
model.signatures["serving_default"](x)
called = time.perf_counter()
print(f"{label:>15} loads in {loaded - start:5.2f} s, and first runs in {called - loaded:5.2f} s")
"""
_FLAGS = ("--mesh=model=4", "--tensor=model", "--quiet")
_MIB = 1 << 20


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


def run(*args: object) -> Usage:
    sys.stdout.flush()  # A step may print too.
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, args)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"A step failed with status {os.waitstatus_to_exitcode(status)}.")
    unit = 1 if sys.platform == "darwin" else 1024
    return Usage(time.perf_counter() - start, usage.ru_maxrss * unit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only models whose name has this")
    options = parser.parse_args()
    alone = run("-c", "import tensorflow as tf; tf.zeros([2]) + 1")
    print(
        f"TensorFlow alone starts in {alone.seconds:.1f} s, in {alone.peak_bytes / _MIB:,.0f} MiB."
    )
    for name in (name for name in MODELS if options.k in name):
        layers, width = MODELS[name]
        size = layers * width**2 * 4 / _MIB
        with tempfile.TemporaryDirectory() as scratch:
            run("-c", _SAVE, f"{scratch}/in", layers, width)
            plain = run("-c", _COPY, f"{scratch}/in", f"{scratch}/copy")
            paths = (f"--input={scratch}/in", f"--output={scratch}/out")
            ours = run("-m", "tf_dtensor_rewrite", *paths, *_FLAGS)
            extra, theirs = ((each.peak_bytes - alone.peak_bytes) / _MIB for each in (ours, plain))
            print(
                f"{name:6}{layers:4} layers, {size:6,.0f} MiB: "
                f"{ours.seconds:5.1f} s and {extra:5,.0f} MiB more; "
                f"a plain load and save {plain.seconds:5.1f} s and {theirs:5,.0f} MiB"
            )
            run("-c", _LOAD, "the original", f"{scratch}/in", width)
            run("-c", _LOAD, "the converted", f"{scratch}/out", width)
        if name == "heavy" and extra >= 2 * size:
            sys.exit("Converting took twice the model's size in memory, or more.")


if __name__ == "__main__":
    main()
