"""Measures peak memory beside DTensor's, and whether it grows over 2,000 steps.

python -m benchmarks.memory

Each engine runs in a fresh process, and is charged for what it holds beyond the libraries and the
workload's own arrays.
"""

import concurrent.futures
import multiprocessing
import resource

import tf_dtensor_rewrite as dr
from benchmarks.engines import DEVICES, ENGINES
from benchmarks.workloads import STEPS

RUNS = {
    "transformer/small": (200, 2000),
    "long_sequence/large": (5,),
    "wide/large": (5,),
    "fsdp_mlp/large": (5,),
    "classifier/large": (5,),
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def peaks(workload: str, engine: str, marks: tuple[int, ...]) -> list[float]:
    dr.configure_cpu_devices(DEVICES)
    work = STEPS[workload]()
    before, step, found = peak_megabytes(), ENGINES[engine](work, True), []
    for number in range(1, marks[-1] + 1):
        step()
        if number in marks:
            found.append(peak_megabytes() - before)
    return found


def main() -> None:
    context = multiprocessing.get_context("spawn")
    for workload, marks in RUNS.items():
        for engine in ("rewrite", "dtensor"):
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                found = pool.submit(peaks, workload, engine, marks).result()
            figures = ", ".join(f"{mb:,.0f} MB by step {n:,}" for mb, n in zip(found, marks))
            print(f"{workload:22}{engine:9}{figures}", flush=True)


if __name__ == "__main__":
    main()
