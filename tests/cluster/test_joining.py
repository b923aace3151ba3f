"""How processes find each other, on ports of the loopback interface that the tests reserve."""

import contextlib
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tf_dtensor_rewrite as dr
from tests.cluster.launch import launch
from tf_dtensor_rewrite.launch.environments import reserved_port
from tf_dtensor_rewrite.runtime.cluster import rendezvous
from tf_dtensor_rewrite.runtime.cluster.members import Members


@pytest.fixture
def ports(monkeypatch):
    monkeypatch.setattr(rendezvous, "_GIVE_UP_SECONDS", 30)
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(reserved_port()) for _ in range(3)]


def wait_as(index, ports):
    addresses = [f"127.0.0.1:{port}" for port in ports]
    rendezvous.wait_for_all(Members({"worker": addresses}, "worker", index))


def visit(port, words):
    """Connects once the leader listens, says something, and leaves."""
    for _ in range(300):
        with socket.socket() as connection:
            if connection.connect_ex(("127.0.0.1", port)) == 0:
                return connection.sendall(words)
        time.sleep(0.1)
    pytest.fail("The leader never listened.")


def test_nobody_starts_until_all_are_there(ports):
    with ThreadPoolExecutor(3) as pool:
        early = [pool.submit(wait_as, index, ports) for index in (1, 0)]
        for words in (b"", b"GET /health\r\n", b"/job:worker/replica:0/task:2\n"):
            visit(ports[0], words)
        time.sleep(0.5)
        assert not any(future.done() for future in early)
        wait_as(2, ports)
        assert [future.result() for future in early] == [None, None]
    socket.create_server(("127.0.0.1", ports[0])).close()  # The port is free for TensorFlow.


@pytest.mark.parametrize(("index", "missing"), [(0, "task:1, .*task:2"), (1, "task:0 at 127")])
def test_a_wait_in_vain_names_who_is_missing(ports, monkeypatch, caplog, index, missing):
    monkeypatch.setattr(rendezvous, "_GIVE_UP_SECONDS", 0.5)
    monkeypatch.setattr(rendezvous, "_REMIND_SECONDS", 0)
    with pytest.raises(dr.MeshError, match=missing):
        wait_as(index, ports)
    assert "has waited" in caplog.text


def test_a_port_that_is_taken_is_a_clear_error(ports):
    with (
        socket.create_server(("127.0.0.1", ports[0])),
        pytest.raises(dr.MeshError, match=f"cannot listen on its port {ports[0]}"),
    ):
        wait_as(0, ports)


WAITING = """
import json, os, sys, threading
if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 2:
    sys.exit()
import tf_dtensor_rewrite as dr
threading.Timer(2, os.kill, [os.getpid(), int(sys.argv[1])]).start()
dr.initialize()
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_processes_that_wait_for_another(tmp_path, number):
    results = launch(["-c", WAITING, int(number)], {"worker": 3}, tmp_path, 90, keep_going=True)
    assert [code for code, _ in results] == [-number, -number, 0], results


UNDER_SLURM = """
import json, os, sys
task = json.loads(os.environ.pop("TF_CONFIG"))["task"]["index"]
os.environ.update(
    SLURM_PROCID=str(task),
    SLURM_STEP_NUM_TASKS="2",
    SLURM_STEP_NODELIST="127.0.0.1",
    SLURM_STEP_TASKS_PER_NODE="2",
)
import tensorflow as tf
import tf_dtensor_rewrite as dr
slurm = tf.distribute.cluster_resolver.SlurmClusterResolver
dr.initialize(slurm(port_base=int(sys.argv[1]), gpus_per_node=2, auto_set_gpu=False))
x = dr.from_local([10 + task], dr.Layout(["x"], dr.Mesh({"x": 2})))
print("total", int(dr.function(tf.reduce_sum)(x)), "at", x.layout.mesh.local[0])
"""


@pytest.mark.slow
def test_processes_join_through_slurms_resolver(tmp_path):
    with contextlib.ExitStack() as stack:
        while True:  # The resolver numbers a host's ports in a row.
            base = stack.enter_context(reserved_port())
            with contextlib.suppress(OSError):
                stack.enter_context(reserved_port(base + 1))
                break
        results = launch(["-c", UNDER_SLURM, base], {"worker": 2}, tmp_path)
    for index, (code, log) in enumerate(results):
        assert code == 0 and f"total 21 at {index}" in log, log
