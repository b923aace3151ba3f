"""Times a step of each workload on every engine, interleaved, and checks that they agree.

python -m benchmarks [-k transformer] [--engines rewrite,jax] [--state variables] [--other_sizes]
"""

import argparse
import gc
import math
import statistics
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

import tf_dtensor_rewrite as dr
from benchmarks.engines import DEVICES, ENGINES
from benchmarks.workloads import OTHER_SIZES, STEPS, Workload

WARM_UP = 2


class Timing(NamedTuple):
    first_call: float
    step: float
    bytes: float


def timed(run: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def measure(work: Workload, variables: bool, names: list[str], seconds: float) -> dict[str, Timing]:
    engines, first, results = {}, {}, {}
    for name in names:
        try:
            engine = ENGINES[name](work, variables)
            first[name], result = timed(engine)
            results[name] = [result] + [engine() for _ in range(WARM_UP)]
            engines[name] = engine
        except Exception as error:
            if name not in ("dtensor", "jax"):
                raise
            print(f"  {name} fails: {' '.join(str(error).split())[:150]}")
    reference = results.get("plain", results[names[0]])
    for name in engines:
        if not np.allclose(results[name], reference, rtol=1e-3):
            assert name in ("dtensor", "jax"), f"{name} gives {results[name]}, not {reference}"
            print(f"  {name} is wrong: {results[name]}, not {reference}")
    samples: dict[str, list[float]] = {name: [] for name in engines}
    gc.collect()
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < end:
        rounds += 1
        for name, engine in engines.items():
            # Quick steps run in bursts, so that none is timed only on caches that another emptied.
            stop = time.perf_counter() + 0.02
            samples[name].append(timed(engine)[0])
            while time.perf_counter() < stop:
                samples[name].append(timed(engine)[0])
    return {
        name: Timing(
            first[name],
            statistics.median(samples[name]),
            engine.bytes_per_device() if name in ("rewrite", "jax") else math.nan,
        )
        for name, engine in engines.items()
    }


def summarise(title: str, ratios: Iterable[float]) -> None:
    if ratios := list(ratios):
        mean = statistics.geometric_mean(ratios)
        print(f"{title:46} geometric mean {mean:5.2f}, lowest {min(ratios):5.2f}, of {len(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only workloads whose name has one of these, a,b")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--state", default="variables,tensors")
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing, for each row")
    parser.add_argument("--other_sizes", action="store_true", help="sizes that were not tuned to")
    options = parser.parse_args()
    dr.configure_cpu_devices(DEVICES)
    names, rows = options.engines.split(","), []
    columns = "".join(f"{name:>9}" for name in names)
    print(f"{'median ms a step':34}{columns}  x dtensor  first call s (dtensor)  kB a device (jax)")
    for title, make in (OTHER_SIZES if options.other_sizes else STEPS).items():
        for state in options.state.split(",") * any(k in title for k in options.k.split(",")):
            row = measure(make(), state == "variables", names, options.seconds)
            rows.append((title, row))
            missing = Timing(math.nan, math.nan, math.nan)
            ours, dtensor, jax = (row.get(name, missing) for name in (names[0], "dtensor", "jax"))
            steps = "".join(f"{row.get(name, missing).step * 1e3:9.2f}" for name in names)
            print(
                f"{title:24} {state:9}{steps} {dtensor.step / ours.step:10.2f}"
                f"{ours.first_call:14.2f} ({dtensor.first_call:7.2f})"
                f"{ours.bytes / 1e3:11,.1f} ({jax.bytes / 1e3:,.1f})",
                flush=True,
            )
    for field, ours, peers in [
        ("step", "rewrite", ("dtensor", "jax", "plain")),
        ("step", "raw_ops", ("dtensor",)),
        ("first_call", "rewrite", ("dtensor",)),
    ]:
        for peer in peers:
            ratios = [
                (title, getattr(row[peer], field) / getattr(row[ours], field))
                for title, row in rows
                if peer in row and ours in row
            ]
            heading = f"{ours} over {peer}, {field.replace('_', ' ')}"
            summarise(f"{heading}:", (ratio for _, ratio in ratios))
            summarise("  small:", (r for title, r in ratios if not title.endswith("large")))
            summarise("  large:", (r for title, r in ratios if title.endswith("large")))


if __name__ == "__main__":
    main()
