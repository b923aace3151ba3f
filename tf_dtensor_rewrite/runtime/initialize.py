"""Joins the cluster that TF_CONFIG describes, on TensorFlow's own distributed runtime."""

import atexit
import contextlib
import ctypes
import json
import os
import re
import signal
from collections.abc import Iterator
from typing import Any, NoReturn

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts import devices
from tf_dtensor_rewrite.runtime.cluster import checkpoint as cluster_checkpoint
from tf_dtensor_rewrite.runtime.cluster.roll_call import EXITING, cluster

_JOBS = ("chief", "worker")
_EVALUATOR = "evaluator"
_HEARTBEAT_TIMEOUT_MS = 20_000
_EXAMPLE = {
    "cluster": {"worker": ["host0:2222", "host1:2222"]},
    "task": {"type": "worker", "index": 0},
}


def initialize() -> None:
    """Joins the cluster that TF_CONFIG describes, and returns once every process has.

    Call it after `configure_cpu_devices` and before any other use of TensorFlow. Afterwards a
    mesh spans all processes. A second call does nothing. An `evaluator` does not join: its meshes
    have only its own devices, and the others do not wait for it.
    """
    if devices.cluster_hosts():
        return
    config = _parse(os.environ.get("TF_CONFIG"))
    if _section(config, "task").get("type") == _EVALUATOR:
        return
    jobs = _jobs(config)
    job, index = _task(config, jobs)
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec(jobs).as_cluster_def(),
        job_name=job,
        task_index=index,
        protocol="grpc",
    )
    sizes = {name: len(jobs[name]) for name in _JOBS if name in jobs}
    tasks = [f"/job:{name}/replica:0/task:{i}" for name, n in sizes.items() for i in range(n)]
    try:
        with _keeping_sigterm_handler():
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


def any_process(flag: bool) -> bool:
    """Whether `flag` is true in any process. All must call this, and all get the same answer.

    It lets processes act together on what only one has seen, such as a signal to stop.
    """
    if len(devices.cluster_hosts()) < 2:
        return bool(flag)
    return any(cluster().meet("calling dr.any_process", bool(flag)))


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """TensorFlow's server installs a handler that only notes the signal. This puts the old back.

    Python's `signal` module would do so only in the main thread, and only for its own handlers.
    """
    pointer = ctypes.c_void_p
    get_handler = ctypes.PYFUNCTYPE(pointer, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    set_handler = ctypes.PYFUNCTYPE(pointer, ctypes.c_int, pointer)(
        ("PyOS_setsig", ctypes.pythonapi)
    )
    handler = get_handler(signal.SIGTERM)
    try:
        yield
    finally:
        set_handler(signal.SIGTERM, handler)


def _leave() -> None:
    """Stays until the others need nothing more from this process, or learn that it has gone."""
    with contextlib.suppress(MeshError, tf.errors.OpError):
        cluster().meet(EXITING)


def _parse(text: str | None) -> Any:
    if not text:
        _refuse("is not set")
    try:
        return json.loads(text)
    except ValueError as error:
        _refuse(f"is not JSON ({error})")


def _jobs(config: Any) -> dict[str, list[str]]:
    """The addresses of each job that trains. Launchers also list jobs that have no process."""
    listed = _section(config, "cluster").items()
    jobs = {name: addresses for name, addresses in listed if addresses and name != _EVALUATOR}
    for name, addresses in jobs.items():
        if name not in _JOBS:
            _refuse(
                f"has the job {name!r}, but every process must be a 'chief', a 'worker' or an "
                "'evaluator'"
            )
        if not (isinstance(addresses, list) and all(map(_is_address, addresses))):
            _refuse(f"gives the job {name!r} the addresses {addresses!r}, not a list of host:port")
    everyone = [address for addresses in jobs.values() for address in addresses]
    if len(set(everyone)) < len(everyone):
        _refuse("gives two processes the same address")
    return jobs


def _task(config: Any, jobs: dict[str, list[str]]) -> tuple[str, int]:
    """This process's job and index. The only process of a job needs no index."""
    task = _section(config, "task")
    job, index = task.get("type"), task.get("index")
    count = len(jobs.get(job, ())) if isinstance(job, str) else 0
    if index is None:
        if count > 1:
            _refuse(f"gives no 'index' to say which of the {count} processes of {job!r} this is")
        index = 0
    if isinstance(index, str) and index.isdecimal():
        index = int(index)
    if type(index) is not int or not 0 <= index < count:
        _refuse(f"names the task {task}, which is not in its cluster")
    return str(job), index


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
