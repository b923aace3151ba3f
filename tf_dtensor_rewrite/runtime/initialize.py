"""Joins a cluster, on TensorFlow's own distributed runtime."""

import atexit
import contextlib
import ctypes
import signal
from collections.abc import Iterator

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts import devices
from tf_dtensor_rewrite.runtime.cluster import checkpoint as cluster_checkpoint
from tf_dtensor_rewrite.runtime.cluster.members import from_resolver, from_tf_config
from tf_dtensor_rewrite.runtime.cluster.rendezvous import wait_for_all
from tf_dtensor_rewrite.runtime.cluster.roll_call import EXITING, cluster

_HEARTBEAT_TIMEOUT_MS = 20_000


def initialize(
    cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
) -> None:
    """Joins a cluster, and returns once every process has.

    Call it after `configure_cpu_devices` and before any other use of TensorFlow. Afterwards a
    mesh spans all processes. A second call does nothing. An `evaluator` does not join: its meshes
    have only its own devices, and the others do not wait for it.

    Args:
        cluster_resolver: One of `tf.distribute.cluster_resolver`, such as Slurm's. By default the
            environment variable TF_CONFIG describes the cluster.
    """
    if devices.cluster_hosts():
        return
    members = from_tf_config() if cluster_resolver is None else from_resolver(cluster_resolver)
    if members is None:
        return
    if tf_private.has_started():
        raise MeshError(
            "TensorFlow has already started on its own. Call dr.initialize() right after the "
            "imports and dr.configure_cpu_devices, before any tensor, variable or mesh is made."
        )
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec(members.jobs).as_cluster_def(),
        job_name=members.job,
        task_index=members.index,
        protocol="grpc",
    )
    names = list(members.addresses)
    sizes = {job: len(addresses) for job, addresses in members.jobs.items()}
    wait_for_all(members)
    with _keeping_sigterm_handler():
        tf_private.start_server(server, names[0], sizes, _HEARTBEAT_TIMEOUT_MS)
    devices.join_cluster(
        f"{members.own_name}/device:CPU:0", [f"{name}/device:CPU:0" for name in names]
    )
    if len(names) > 1:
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
