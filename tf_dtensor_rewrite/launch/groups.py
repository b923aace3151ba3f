"""Starts processes so that neither they nor their children can outlive the launcher.

Each process leads a process group, which its children join, and signals go to whole groups. A
launcher that is killed cannot send any, so a guard stands by. It reads the list of groups from a
pipe whenever that changes, and when the pipe closes it kills those of the last list.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL, PIPE

_GUARD = "while read -r line; do groups=$line; done; kill -s KILL -- $groups"

Process = subprocess.Popen[bytes]


class ProcessGroups:
    """The processes of one launch.

    Args:
        cwd: The folder in which they start.

    Attributes:
        running: Those whose end has not been seen yet, by name.
    """

    def __init__(self, cwd: str | os.PathLike[str] | None) -> None:
        self._cwd = cwd
        self.running: dict[str, Process] = {}
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            bufsize=0,
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> Process:
        """Starts a process that has no input, and pipes for its output."""
        self.running[name] = subprocess.Popen(
            command,
            cwd=self._cwd,
            env=environment,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            start_new_session=True,
        )
        self._tell_guard()
        return self.running[name]

    def send(self, number: int) -> None:
        """Sends a signal to all the groups."""
        for process in self.running.values():
            _signal_group(process, number)

    def reap(self) -> dict[str, int]:
        """The return codes of the processes that have just ended. Kills what they left running."""
        codes = {name: process.poll() for name, process in self.running.items()}
        ended = {name: code for name, code in codes.items() if code is not None}
        for name in ended:
            _signal_group(self.running.pop(name), signal.SIGKILL)
            self._tell_guard()  # The group's number may now go to another program.
        return ended

    def close(self) -> None:
        """Kills all that still run."""
        self.send(signal.SIGKILL)
        for process in self.running.values():
            process.wait()
        self.reap()
        self._guard.communicate()

    def _tell_guard(self) -> None:
        assert self._guard.stdin is not None
        groups = " ".join(f"-{process.pid}" for process in self.running.values())
        self._guard.stdin.write(f"{groups}\n".encode())


def _signal_group(leader: Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # No member is left to signal.
        os.killpg(leader.pid, number)
