"""The launcher with real processes. Their scripts do without TensorFlow, so they start quickly."""

import json
import os
import pathlib
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

from tests.cluster.launch import ROOT
from tf_dtensor_rewrite import launch
from tf_dtensor_rewrite.launch.__main__ import main

PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
folder = pathlib.Path(__file__).parent

def meet():
    "Starts a child that ignores signals, notes both ids, and waits for the other process."
    global child  # Its finaliser could swallow a KeyboardInterrupt.
    child = subprocess.Popen(["sh", "-c", "trap '' INT TERM; echo; exec sleep 200"], stdout=-1)
    child.stdout.readline()
    (folder / f"{os.getpid()} {child.pid}.ids").touch()
    while len(list(folder.glob("*.ids"))) < 2:
        time.sleep(0.01)
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "my train.py"
        path.write_text(PRELUDE + body)
        return str(path)

    return write


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def noted_ids(folder):
    return [pid for file in folder.glob("*.ids") for pid in file.stem.split()]


def is_alive(pid):
    try:
        return ") Z " not in pathlib.Path("/proc", pid, "stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_nothing_is_left(folder):
    assert len(noted_ids(folder)) == 4
    wait_until(lambda: not any(map(is_alive, noted_ids(folder))))


def reports(capfd):
    lines = sorted(capfd.readouterr().out.splitlines())
    return [json.loads(line.partition("] ")[2]) for line in lines]


def test_each_process_gets_its_task_a_port_that_it_can_serve_and_the_arguments(script, capfd):
    path = script("""
import socket
host, port = config["cluster"]["worker"][index].split(":")
socket.create_server((host, int(port))).close()
print(json.dumps([config, sys.argv[1:]]))
""")
    arguments = ["-n", "9", "--", "a b; $HOME", "--help", "-m", "--g"]
    assert main(["-n", "3", path, *arguments]) == 0
    configs, given = zip(*reports(capfd))
    assert given == (arguments,) * 3
    assert [config["task"] for config in configs] == [
        {"type": "worker", "index": index} for index in range(3)
    ]
    (addresses,) = {tuple(config["cluster"]["worker"]) for config in configs}
    assert len(set(addresses)) == 3 and all(each.startswith("127.0.0.1:") for each in addresses)


def test_a_module_runs_and_a_folder_keeps_each_log(tmp_path, monkeypatch, capfdbinary):
    (tmp_path / "job.py").write_text("import os; os.write(1, b'\\xff\\n'); os.write(2, b'bye')")
    monkeypatch.chdir(tmp_path)
    assert main(["-n", "1", "--log_dir", "new/logs", "-m", "job"]) == 0
    assert capfdbinary.readouterr() == (b"[worker:0] \xff\n", b"[worker:0] bye\n")
    assert (tmp_path / "new/logs/worker-0.log").read_bytes() == b"\xff\nbye"


def test_lines_that_are_written_in_pieces_are_not_mixed(script, capfd):
    path = script("""
meet()
for _ in range(20):
    for _ in range(50):
        print(str(index) * 2000, end="")
    print()
""")
    assert launch.run([path], 2).status == 0
    want = [f"[worker:{index}] " + str(index) * 100_000 for index in (0, 1) for _ in range(20)]
    assert sorted(capfd.readouterr().out.splitlines()) == want


def test_a_line_arrives_while_its_process_runs_also_from_another_thread(script, tmp_path, capfd):
    path = script("print('ready')\nwhile not (folder / 'seen').exists(): time.sleep(0.01)")
    with ThreadPoolExecutor() as pool:
        future = pool.submit(launch.run, [path], {"chief": 1}, timeout=90)
        wait_until(lambda: capfd.readouterr().out == "[chief:0] ready\n")
        (tmp_path / "seen").touch()
        assert future.result() == launch.Outcome(0, {"chief:0": 0})


@pytest.mark.parametrize(
    ("failure", "code", "status", "words"),
    [("sys.exit(3)", 3, 3, "status 3"), ("os.kill(os.getpid(), 9)", -9, 137, "signal 9")],
)
def test_one_failure_ends_all_and_gives_the_status(
    script, tmp_path, capfd, failure, code, status, words
):
    outcome = launch.run([script(f"meet()\nif index: {failure}\ntime.sleep(200)")], 2)
    assert outcome == launch.Outcome(status, {"worker:0": -signal.SIGTERM, "worker:1": code})
    assert f"[launch] worker:1 ended with {words}" in capfd.readouterr().err
    assert_nothing_is_left(tmp_path)


def test_the_others_can_be_left_to_finish(script):
    path = script("meet()\nif index: sys.exit(3)\ntime.sleep(0.5)")
    assert launch.run([path], 2, keep_going=True).returncodes == {"worker:0": 0, "worker:1": 3}


def test_a_process_that_ignores_the_time_limit_is_killed(script, tmp_path):
    path = script("""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
meet()
time.sleep(200 * index)
""")
    outcome = launch.run([path], 2, timeout=3, grace=0.2)
    assert outcome == launch.Outcome(124, {"worker:0": 0, "worker:1": -signal.SIGKILL})
    assert_nothing_is_left(tmp_path)


@pytest.fixture
def received():
    """The signals that reach the launcher's caller."""
    numbers = []
    both = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(each, lambda number, _: numbers.append(number)) for each in both]
    yield numbers
    for number, handler in zip(both, before):
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_all_save_and_then_reaches_the_caller(
    script, tmp_path, capfd, received, number
):
    path = script(f"""
def save(number, frame):
    time.sleep(0.2)
    sys.exit(print(number))
signal.signal({int(number)}, save)
meet()
if index: os.kill(os.getppid(), {int(number)})
time.sleep(200)
""")
    assert launch.run([path], 2) == launch.Outcome(128 + number, {"worker:0": 0, "worker:1": 0})
    assert reports(capfd) == [number, number] and received == [number]
    assert_nothing_is_left(tmp_path)


def test_a_second_ctrl_c_kills_at_once(script, received):
    path = script("""
signal.signal(signal.SIGINT, lambda *_: os.kill(os.getppid(), signal.SIGINT))
os.kill(os.getppid(), signal.SIGINT)
time.sleep(200)
""")
    assert launch.run([path], 1, grace=250) == launch.Outcome(130, {"worker:0": -signal.SIGKILL})


COMMAND = [sys.executable, "-m", "tf_dtensor_rewrite.launch", "-n", "2"]


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL]
    + [pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGINT, signal.SIGTERM)],
)
def test_no_process_outlives_the_command(script, tmp_path, number):
    with subprocess.Popen([*COMMAND, script("meet()\ntime.sleep(200)")], cwd=ROOT) as launcher:
        try:
            wait_until(lambda: len(noted_ids(tmp_path)) == 4)
        finally:
            launcher.send_signal(number)
    assert launcher.returncode == -number
    assert_nothing_is_left(tmp_path)


@pytest.mark.slow
def test_the_run_ends_when_nobody_reads_its_output(script, tmp_path):
    path = script("meet()\nwhile True: print('more')")
    with subprocess.Popen([*COMMAND, path], cwd=ROOT, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline().endswith(b"] more\n")
    assert launcher.returncode == 128 + signal.SIGPIPE
    assert_nothing_is_left(tmp_path)


@pytest.fixture
def five_gpus(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind] * 5)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "each", "want"),
    [
        (None, None, ["0,1", "2,3"]),
        ("7,GPU-ab,2,3,1", 1, ["7", "GPU-ab"]),
        (None, 0, ["", ""]),
    ],
)
def test_each_process_gets_its_own_gpus(script, five_gpus, monkeypatch, capfd, visible, each, want):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    path = script("print(json.dumps(os.environ['CUDA_VISIBLE_DEVICES']))")
    launch.run([path], 2, gpus_per_process=each)
    assert reports(capfd) == want


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "2"], "name a script"),
        (["-n", "2", "absent.py"], "there is no script 'absent.py'"),
        (["-n", "0", os.devnull], "positive integer"),
        (["-n", "6", os.devnull], "need 6, but this machine shows 5"),
        (["-n", "2", "--gpus_per_process=-1", os.devnull], "0 or more"),
        (["-n", "2", "--grace=nan", os.devnull], "0 seconds or more"),
        (["-n", "2", f"--log_dir={__file__}", os.devnull], "File exists"),
    ],
)
def test_says_what_is_wrong(five_gpus, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
