"""Gives each process of a local cluster its task, its port and its GPUs, in its environment."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator, Mapping

import tensorflow as tf

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def environments(
    jobs: Mapping[str, int], gpus_per_process: int | None
) -> Iterator[dict[str, dict[str, str]]]:
    """The environment of each process, by names like "worker:0". Their ports are kept meanwhile."""
    tasks = [(job, index) for job, count in jobs.items() for index in range(count)]
    shares = _share_gpus(len(tasks), gpus_per_process)
    # gRPC would go through `http_proxy` even to this machine. It reads only one list of exceptions.
    not_proxied = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    common = os.environ | {
        "PYTHONUNBUFFERED": "1",
        "no_grpc_proxy": ",".join(filter(None, [_LOOPBACK, not_proxied])),
    }
    with contextlib.ExitStack() as stack:
        cluster = {
            job: [f"{_LOOPBACK}:{stack.enter_context(reserved_port())}" for _ in range(count)]
            for job, count in jobs.items()
        }
        each = {}
        for (job, index), gpus in zip(tasks, shares):
            config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
            each[f"{job}:{index}"] = common | {"TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": gpus}
        yield each


@contextlib.contextmanager
def reserved_port(port: int = 0) -> Iterator[int]:
    """A port that the system gives to nobody else. By default it picks a free one.

    The socket is bound but does not listen, so a server that asks for this very port can have it.
    """
    with socket.socket() as holder:
        holder.bind((_LOOPBACK, port))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


def _share_gpus(processes: int, each: int | None) -> list[str]:
    """Each process's CUDA_VISIBLE_DEVICES. Two processes share four GPUs as "0,1" and "2,3"."""
    if each is not None and each < 0:
        raise ValueError(f"gpus_per_process must be 0 or more, not {each}.")
    gpus = [] if each == 0 else _visible_gpus()
    if each is None:
        each = max(len(gpus) // processes, 1) if gpus else 0
    if each * processes > len(gpus):
        raise ValueError(
            f"{processes} processes with {each} GPU(s) each need {each * processes}, but this "
            f"machine shows {len(gpus)}, and processes cannot share one. Start fewer, or set "
            "gpus_per_process to 0 to run on CPUs."
        )
    return [",".join(gpus[each * index : each * (index + 1)]) for index in range(processes)]


def _visible_gpus() -> list[str]:
    """This process's GPUs, as CUDA names them. Listing them takes none of their memory."""
    count = len(tf.config.list_physical_devices("GPU"))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else list(map(str, range(count)))
