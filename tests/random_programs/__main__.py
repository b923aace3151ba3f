"""Checks a range of seeds, and prints those that give a wrong result, an error, a crash or a hang.

TensorFlow never frees some of what a function registers, so each batch has a process of its own.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import traceback

BATCH, HANG_SECONDS = 100, 120


def check_batch(seeds, current, failures):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tf_dtensor_rewrite as dr
    from tests.random_programs import program

    dr.configure_cpu_devices(program.DEVICES)
    program.tf.get_logger().setLevel("ERROR")
    for seed in seeds:
        current.value = seed
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            program.check_seed(seed)
        except Exception:
            failures.value += 1
            print(f"Seed {seed} failed:\n{traceback.format_exc(limit=-4)}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_programs", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    args = parser.parse_args()
    context = multiprocessing.get_context("fork")  # This process has not loaded TensorFlow.
    current, failures = context.Value("q", args.start), context.Value("q", 0)
    while current.value < args.stop:
        seeds = range(current.value, min(current.value + BATCH, args.stop))
        worker = context.Process(target=check_batch, args=(seeds, current, failures))
        worker.start()
        worker.join()
        if worker.exitcode:
            failures.value += 1
            print(f"Seed {current.value} crashed or hung (exit code {worker.exitcode}).")
        current.value += 1
        print(f"{current.value - args.start} programs, {failures.value} failures", flush=True)
    return int(failures.value > 0)


if __name__ == "__main__":
    sys.exit(main())
