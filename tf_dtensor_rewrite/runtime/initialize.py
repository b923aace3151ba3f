"""Joins the cluster that TF_CONFIG describes, on TensorFlow's own distributed runtime."""

import atexit
import contextlib
import json
import os
import re
from typing import Any, NoReturn

import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import tf_private
from tf_dtensor_rewrite.layouts import devices
from tf_dtensor_rewrite.runtime.cluster import checkpoint as cluster_checkpoint
from tf_dtensor_rewrite.runtime.cluster.roll_call import EXITING, cluster

_JOBS = ("chief", "worker")
_HEARTBEAT_TIMEOUT_MS = 20_000
_EXAMPLE = {
    "cluster": {"worker": ["host0:2222", "host1:2222"]},
    "task": {"type": "worker", "index": 0},
}


def initialize() -> None:
    """Joins the cluster that TF_CONFIG describes, and returns once every process has.

    Call it after `configure_cpu_devices` and before any other use of TensorFlow. Afterwards a
    mesh spans all processes. A second call does nothing.
    """
    if devices.cluster_hosts():
        return
    jobs, job, index = _read(os.environ.get("TF_CONFIG"))
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec(jobs).as_cluster_def(),
        job_name=job,
        task_index=index,
        protocol="grpc",
    )
    sizes = {name: len(jobs[name]) for name in _JOBS if name in jobs}
    tasks = [f"/job:{name}/replica:0/task:{i}" for name, n in sizes.items() for i in range(n)]
    try:
        tf_private.start_server(server, tasks[0], sizes, _HEARTBEAT_TIMEOUT_MS)
    except RuntimeError:
        raise MeshError(
            "TensorFlow has already started on its own. Call dr.initialize() right after the "
            "imports and dr.configure_cpu_devices, before any tensor, variable or mesh is made."
        ) from None
    own = f"/job:{job}/replica:0/task:{index}/device:CPU:0"
    devices.join_cluster(own, [f"{task}/device:CPU:0" for task in tasks])
    if len(tasks) > 1:
        cluster().meet("joining")
        cluster_checkpoint.install()
        atexit.register(_leave)


def _leave() -> None:
    """Stays until the others need nothing more from this process, or learn that it has gone."""
    with contextlib.suppress(MeshError, tf.errors.OpError):
        cluster().meet(EXITING)


def _read(text: str | None) -> tuple[dict[str, list[str]], str, int]:
    """The addresses of each job, and this process's job and index."""
    if not text:
        _refuse("is not set")
    try:
        config = json.loads(text)
    except ValueError as error:
        _refuse(f"is not JSON ({error})")
    jobs, task = (_section(config, name) for name in ("cluster", "task"))
    for name, addresses in jobs.items():
        if name not in _JOBS:
            _refuse(f"has the job {name!r}, but every process must be a 'chief' or a 'worker'")
        if not (isinstance(addresses, list) and addresses and all(map(_is_address, addresses))):
            _refuse(f"gives the job {name!r} the addresses {addresses!r}, not a list of host:port")
    everyone = [address for addresses in jobs.values() for address in addresses]
    if len(set(everyone)) < len(everyone):
        _refuse("gives two processes the same address")
    job, index = task.get("type"), task.get("index")
    index = int(index) if isinstance(index, str) and index.isdecimal() else index
    if job not in list(jobs) or type(index) is not int or not 0 <= index < len(jobs[job]):
        _refuse(f"names the task {task}, which is not in its cluster")
    return jobs, job, index


def _section(config: Any, name: str) -> dict[str, Any]:
    section = config.get(name) if isinstance(config, dict) else None
    if not (isinstance(section, dict) and section):
        _refuse(f"has no {name!r} section")
    return section


def _is_address(address: Any) -> bool:
    match = isinstance(address, str) and re.fullmatch(r"\S+:(\d{1,5})", address)
    return bool(match and 0 < int(match[1]) < 1 << 16)


def _refuse(fault: str) -> NoReturn:
    raise MeshError(
        f"The environment variable TF_CONFIG {fault}. For dr.initialize() it should look like "
        f"{json.dumps(_EXAMPLE)}, with each process's own index."
    )
