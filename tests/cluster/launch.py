"""Starts the processes of a cluster on the loopback interface."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).parents[2]


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def launch(arguments, jobs, logs, seconds=420):
    """Runs `python *arguments` in each process of `jobs`, such as {"worker": 2}.

    Returns each one's exit code, None if it had to be ended, and what it printed.
    """
    addresses = iter(free_addresses(sum(jobs.values())))
    cluster = {job: [next(addresses) for _ in range(count)] for job, count in jobs.items()}
    tasks = [{"type": job, "index": i} for job, count in jobs.items() for i in range(count)]
    files = [pathlib.Path(logs, f"process-{i}.log") for i in range(len(tasks))]
    processes, deadline = [], time.monotonic() + seconds
    try:
        for task, file in zip(tasks, files):
            config = json.dumps({"cluster": cluster, "task": task})
            env = os.environ | {"TF_CONFIG": config, "no_grpc_proxy": "127.0.0.1"}
            with file.open("w") as log:
                command = [sys.executable, "-u", *map(str, arguments)]
                processes.append(
                    subprocess.Popen(command, env=env, cwd=ROOT, stdout=log, stderr=log)
                )
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(deadline - time.monotonic())
        return [(process.poll(), file.read_text()) for process, file in zip(processes, files)]
    finally:
        for process in processes:
            process.kill()
            process.wait()
