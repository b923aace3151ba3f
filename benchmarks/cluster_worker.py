"""One of the two processes that `benchmarks.cluster` starts. It prints a record for each row."""

import contextlib
import json
import os
import statistics
import subprocess
import sys

CONFIG = json.loads(os.environ["TF_CONFIG"])
TASK = CONFIG["task"]["index"]
CHECKED_STEPS, STEPS_A_TURN = 3, 5
SLOW = "tbf rate 2gbit burst 256kb latency 500ms"


@contextlib.contextmanager
def link(name):
    """The first process sets the speed of the loopback interface, which both use."""
    is_slowed = name == "slow" and TASK == 0
    if is_slowed:
        subprocess.run(f"tc qdisc add dev lo root {SLOW}".split(), check=True)
    yield
    if is_slowed:
        subprocess.run("tc qdisc del dev lo root".split(), check=True)


def report(**record):
    print("ROW", json.dumps(record))


def main(job):
    # TensorFlow sizes its thread pools by the cores that it finds when it is imported.
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[TASK]])
    from benchmarks import cluster_engines

    engines = cluster_engines.join(job["engines"], CONFIG)
    for workload in job["workloads"]:
        trainers = {}
        for name, engine in engines.items():
            try:
                train = cluster_engines.trainer(engine, workload)
                losses = [step.loss for step in train(CHECKED_STEPS)]
            except cluster_engines.Refusal as refusal:
                report(workload=workload, engine=name, refusal=str(refusal))
            else:
                report(workload=workload, engine=name, losses=losses)
                trainers[name] = train
        for speed in job["links"]:
            seconds = {name: [] for name in trainers}
            with link(speed):
                for _ in range(0, job["rounds"], STEPS_A_TURN):
                    for name, train in trainers.items():
                        # A turn's first step waits for the other process to finish the turn before.
                        seconds[name] += [step.seconds for step in train(1 + STEPS_A_TURN)[1:]]
            for name, each in seconds.items():
                report(workload=workload, engine=name, link=speed, ms=1e3 * statistics.median(each))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
