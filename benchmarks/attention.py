"""Runs causal attention and its gradient on one device, in chunks and in plain TensorFlow.

    python -m benchmarks.attention [--tokens 8192] [--heads 4] [--depth 64]

Each side has a fresh process, and is charged for the memory that it takes beyond its operands. On a
GPU, both are compiled by XLA. Exits with 1 if the gradients differ.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import sys
import time

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from benchmarks.memory_models import causal_attention

CALLS = 3


def peak_bytes(on_gpu):
    if on_gpu:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def gradients(*qkv):
    with tf.GradientTape() as tape:
        tape.watch(qkv)
        loss = tf.reduce_sum(tf.square(causal_attention(*qkv)))
    return tape.gradient(loss, qkv)


def measure(shape, in_chunks):
    on_gpu = bool(tf.config.list_physical_devices("GPU"))
    step = tf.function(gradients, jit_compile=on_gpu or None)
    step = dr.function(step, mesh=dr.Mesh({"x": 1})) if in_chunks else step
    qkv = [tf.random.stateless_normal(shape, [seed, 0]) for seed in range(3)]
    before, seconds = peak_bytes(on_gpu), []
    for _ in range(1 + CALLS):
        start = time.perf_counter()
        results = [each.numpy() for each in step(*qkv)]
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), peak_bytes(on_gpu) - before, results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"tokens": 8192, "heads": 4, "depth": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags, context, results = parser.parse_args(), multiprocessing.get_context("spawn"), []
    for name, in_chunks in {"plain TensorFlow": False, "in chunks": True}.items():
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            shape = [1, flags.heads, flags.tokens, flags.depth]
            seconds, nbytes, found = pool.submit(measure, shape, in_chunks).result()
        rate = flags.tokens / seconds
        print(f"{name:18}{seconds:7.3f} s {rate:10,.0f} tokens a second {nbytes / 1e6:8,.0f} MB")
        results.append(found)
    return int(not np.allclose(*results, rtol=1e-3, atol=1e-3))


if __name__ == "__main__":
    sys.exit(main())
