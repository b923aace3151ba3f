"""Finds out which processes a cluster has, and which this is, from TF_CONFIG or a resolver."""

import dataclasses
import json
import os
import re
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError

_JOBS = ("chief", "worker")
_EVALUATOR = "evaluator"
_EXAMPLE = {
    "cluster": {"worker": ["host0:2222", "host1:2222"]},
    "task": {"type": "worker", "index": 0},
}


@dataclasses.dataclass(frozen=True)
class Members:
    """The processes that train together.

    Attributes:
        jobs: The addresses of each job's processes. The leader's is the very first.
        job, index: Which of them this process is.
    """

    jobs: dict[str, list[str]]
    job: str
    index: int

    @property
    def own_name(self) -> str:
        return _name(self.job, self.index)

    @property
    def addresses(self) -> dict[str, str]:
        """The address of each process, by its name."""
        return {
            _name(job, index): address
            for job, addresses in self.jobs.items()
            for index, address in enumerate(addresses)
        }


class _Fault(Exception):
    """What is wrong with a cluster's description, as the rest of a sentence about it."""


def from_tf_config() -> Members | None:
    """The cluster in the environment. It is None for an evaluator, which does not join."""
    try:
        return _members(_parse(os.environ.get("TF_CONFIG")))
    except _Fault as fault:
        raise MeshError(
            f"The environment variable TF_CONFIG {fault}. For dr.initialize() it should look like "
            f"{json.dumps(_EXAMPLE)}, with each process's own index. On one machine, "
            "`python -m tf_dtensor_rewrite.launch -n 2 SCRIPT` sets it."
        ) from None


def from_resolver(resolver: tf.distribute.cluster_resolver.ClusterResolver) -> Members | None:
    """The same for the cluster that a resolver describes."""
    if not isinstance(resolver, tf.distribute.cluster_resolver.ClusterResolver):
        raise MeshError(
            "dr.initialize() takes an instance of one of the classes in "
            f"tf.distribute.cluster_resolver, or nothing to read TF_CONFIG, but not {resolver!r}."
        )
    jobs = resolver.cluster_spec().as_dict()  # Slurm's resolver learns its own task in this call.
    task = {"type": resolver.task_type, "index": resolver.task_id}
    try:
        if not jobs and task["type"] != _EVALUATOR:
            raise _Fault("lists no processes")
        return _members({"cluster": jobs, "task": task})
    except _Fault as fault:
        raise MeshError(
            f"The {type(resolver).__name__} {fault}. Its cluster_spec() should list every process, "
            "and its task_type and task_id should say which this one is."
        ) from None


def _name(job: str, index: int) -> str:
    return f"/job:{job}/replica:0/task:{index}"


def _members(config: Any) -> Members | None:
    if _section(config, "task").get("type") == _EVALUATOR:
        return None
    jobs = _jobs(config)
    return Members(jobs, *_task(config, jobs))


def _parse(text: str | None) -> Any:
    if not text:
        raise _Fault("is not set")
    try:
        return json.loads(text)
    except ValueError as error:
        raise _Fault(f"is not JSON ({error})") from None


def _jobs(config: Any) -> dict[str, list[str]]:
    """The addresses of each job that trains. Launchers also list jobs that have no process."""
    listed = _section(config, "cluster").items()
    jobs = {name: addresses for name, addresses in listed if addresses and name != _EVALUATOR}
    for name, addresses in jobs.items():
        if name not in _JOBS:
            raise _Fault(
                f"has the job {name!r}, but every process must be a 'chief', a 'worker' or an "
                "'evaluator'"
            )
        if not (isinstance(addresses, list) and all(map(_is_address, addresses))):
            raise _Fault(
                f"gives the job {name!r} the addresses {addresses!r}, not a list of host:port"
            )
    everyone = [address for addresses in jobs.values() for address in addresses]
    if len(set(everyone)) < len(everyone):
        raise _Fault("gives two processes the same address")
    return {name: jobs[name] for name in _JOBS if name in jobs}


def _task(config: Any, jobs: dict[str, list[str]]) -> tuple[str, int]:
    """This process's job and index. The only process of a job needs no index."""
    task = _section(config, "task")
    job, index = task.get("type"), task.get("index")
    count = len(jobs.get(job, ())) if isinstance(job, str) else 0
    if index is None:
        if count > 1:
            raise _Fault(
                f"gives no 'index' to say which of the {count} processes of {job!r} this is"
            )
        index = 0
    if isinstance(index, str) and index.isdecimal():
        index = int(index)
    if type(index) is not int or not 0 <= index < count:
        raise _Fault(f"names the task {task}, which is not in its cluster")
    return str(job), index


def _section(config: Any, name: str) -> dict[str, Any]:
    section = config.get(name) if isinstance(config, dict) else None
    if not (isinstance(section, dict) and section):
        raise _Fault(f"has no {name!r} section")
    return section


def _is_address(address: Any) -> bool:
    match = isinstance(address, str) and re.fullmatch(r"\S+:(\d{1,5})", address)
    return bool(match and 0 < int(match[1]) < 1 << 16)
