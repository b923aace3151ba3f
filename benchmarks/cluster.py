"""Times training steps in two processes of one core each, beside the other ways to run them.

    python -m benchmarks.cluster [--workloads wide,deep] [--engines data,mirrored] [--links free]

Each engine gets a fresh cluster in a network namespace of its own. The link is that namespace's
loopback interface, either free or limited to 2 Gbit/s for both directions together. Exits with 1
if the engines' losses differ. Needs Linux, `unshare`, `ip` and `tc`.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys

from tests.cluster.launch import logs_of_workers

WORKLOADS = {
    "wide": "MLP, 12 layers of 512, 512 rows",
    "deep": "MLP, 100 layers of 128, 64 rows",
    "transformer": "Transformer, 4 layers of 256, 16 rows of 64 tokens",
    "fit": "Keras's `fit`, 12 layers of 512, 512 rows",
}
ENGINES = {
    "alone": "One share alone",
    "mirrored": "Mirrored",
    "dtensor": "DTensor",
    "data": "Ours",
    "dtensor_fsdp": "DTensor, FSDP",
    "fsdp": "Ours, FSDP",
}
LINKS = ("free", "slow")
RATIOS = {
    "Our speed over Mirrored's": [("mirrored", "data")],
    "Our speed over DTensor's": [("dtensor", "data"), ("dtensor_fsdp", "fsdp")],
    "FSDP's time over data parallelism's": [("fsdp", "data")],
}
LOSS_TOLERANCE = 1e-4

# The engines of one line run in the same two processes, and take turns.
CLUSTERS = [("alone", "data", "fsdp"), ("mirrored",), ("dtensor", "dtensor_fsdp")]
IN_OWN_NETWORK = ["unshare", "--map-root-user", "--net"]


def run_cluster(job):
    """Returns a record for each workload, engine and link of the job."""
    command = [*IN_OWN_NETWORK, sys.executable, "-m", "benchmarks.cluster", "--job"]
    job = job | {"outer_network": os.readlink("/proc/self/ns/net")}
    output = subprocess.run([*command, json.dumps(job)], stdout=subprocess.PIPE, text=True)
    if output.returncode:
        sys.exit(output.returncode)
    return [json.loads(line[4:]) for line in output.stdout.splitlines() if line[:4] == "ROW "]


def launch_processes(job):
    """Runs inside the network namespace."""
    if os.readlink("/proc/self/ns/net") == json.loads(job)["outer_network"]:
        sys.exit("The benchmark slows its loopback interface, so it needs a network of its own.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print(logs_of_workers(["-m", "benchmarks.cluster_worker", job], 2)[0])


def print_table(records, flags):
    ms = {(r["workload"], r["link"], r["engine"]): r["ms"] for r in records if "ms" in r}
    rows = [(workload, link) for link in flags.links for workload in flags.workloads]
    print("| Workload | Link |", " | ".join(ENGINES[name] for name in flags.engines), "|")
    print("|---" * (2 + len(flags.engines)) + "|")
    for workload, link in rows:
        times = [ms.get((workload, link, engine)) for engine in flags.engines]
        cells = [f"{time:.1f}" if time else "cannot" for time in times]
        print(f"| {WORKLOADS[workload]} | {link} |", " | ".join(cells), "|")
    print()
    for record in records:
        if "refusal" in record:
            print(f"{record['engine']} cannot run {record['workload']}: {record['refusal']}")
    for title, pairs in RATIOS.items():
        keys = [((*row, over), (*row, under)) for row in rows for over, under in pairs]
        if ratios := [ms[over] / ms[under] for over, under in keys if over in ms and under in ms]:
            mean = statistics.geometric_mean(ratios)
            print(f"{title}: {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


def losses_agree(records):
    """Compares the first steps' losses. A share alone sees other data, so it is left out."""
    expected, agree = {}, True
    for record in records:
        if "losses" in record and record["engine"] != "alone":
            pairs = zip(record["losses"], expected.setdefault(record["workload"], record)["losses"])
            if not all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in pairs):
                print(f"The losses differ: {record} and {expected[record['workload']]}")
                agree = False
    return agree


def some_of(choices):
    def parse(text):
        if not set(names := text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"takes some of {', '.join(choices)}")
        return names

    return {"type": parse, "default": list(choices), "help": ",".join(choices)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", **some_of(WORKLOADS))
    parser.add_argument("--engines", **some_of(ENGINES))
    parser.add_argument("--links", **some_of(LINKS))
    parser.add_argument("--rounds", type=int, default=10, help="timed steps of each row")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.job:
        return launch_processes(flags.job)
    records = []
    for together in CLUSTERS:
        if engines := [engine for engine in together if engine in flags.engines]:
            records += run_cluster(vars(flags) | {"engines": engines})
    print_table(records, flags)
    sys.exit(0 if losses_agree(records) else 1)


if __name__ == "__main__":
    main()
