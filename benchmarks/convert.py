"""Measures the peak memory of converting a large SavedModel, above TensorFlow's own.

    python -m benchmarks.convert [--layers=16] [--width=4096]

Each step is a process of its own, whose peak the operating system reports.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_SAVE = """
import sys, tensorflow as tf
path, layers, width = sys.argv[1], *map(int, sys.argv[2:])
model = tf.Module()
model.kernels = [
    tf.Variable(tf.random.normal([width, width]), name=f"{i}/{('up', 'down')[i % 2]}/kernel")
    for i in range(layers)
]
@tf.function(input_signature=[tf.TensorSpec([None, width])])
def serve(x):
    for kernel in model.kernels:
        x = tf.tanh(x @ kernel)
    return x
tf.saved_model.save(model, path, serve)
"""
_MIB = 1 << 20


def peak_bytes(*args: object) -> int:
    """Runs Python, and returns the most memory that it held."""
    process = subprocess.Popen([sys.executable, *map(str, args)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"A step failed with status {os.waitstatus_to_exitcode(status)}.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="at least 2")
    parser.add_argument("--width", type=int, default=4096)
    options = parser.parse_args()
    size = options.layers * options.width**2 * 4
    flags = Path(__file__).parents[1] / "configs" / "megatron.flags"
    with tempfile.TemporaryDirectory() as scratch:
        peak_bytes("-c", _SAVE, f"{scratch}/in", options.layers, options.width)
        own = peak_bytes("-c", "import tensorflow as tf; tf.zeros([2]) + 1")
        paths = (f"--input={scratch}/in", f"--output={scratch}/out", f"--flagfile={flags}")
        extra = peak_bytes("-m", "tf_dtensor_rewrite", *paths, "--quiet") - own
    print(
        f"Model {size / _MIB:,.0f} MiB, TensorFlow alone {own / _MIB:,.0f} MiB. Converting takes "
        f"{extra / _MIB:,.0f} MiB more at its peak: {extra / size:.2f} times the model."
    )
    sys.exit(extra >= 2 * size)


if __name__ == "__main__":
    main()
