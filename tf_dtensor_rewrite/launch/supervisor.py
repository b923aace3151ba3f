"""Starts a local cluster, passes its output on, and ends all of it together.

The first failure, a signal to the launcher or the time limit stops the run. All processes then get
a signal that they can handle, so that they may save a checkpoint. Those that are left after the
grace period are killed.
"""

import contextlib
import dataclasses
import math
import os
import pathlib
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tf_dtensor_rewrite.launch.environments import environments
from tf_dtensor_rewrite.launch.groups import ProcessGroups
from tf_dtensor_rewrite.launch.output import Relay

GRACE_SECONDS = 30.0
_POLL_SECONDS = 0.05
_PIPE_BYTES = 1 << 20  # The most that a pipe can hold, so that one read empties it.
_STDOUT, _STDERR = 1, 2
_TIMED_OUT, _SIGNALLED = 124, 128  # The statuses that `timeout` and shells use.
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a launch ended.

    Attributes:
        status: The launcher's exit status. It is 0 if all went well, and otherwise that of the
            first process that failed, 128 plus the number of a signal, or 124 after the timeout.
        returncodes: Each process's, by names like "worker:0". A signal is negative there.
    """

    status: int
    returncodes: dict[str, int]


def run(
    arguments: Sequence[Any],
    processes: int | Mapping[str, int],
    *,
    gpus_per_process: int | None = None,
    cwd: str | os.PathLike[str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    echo: bool = True,
    timeout: float | None = None,
    grace: float = GRACE_SECONDS,
    keep_going: bool = False,
) -> Outcome:
    """Runs `python *arguments` in each process of a new cluster, and returns when all have ended.

    A signal such as Ctrl-C goes to the cluster first. When that has ended, the signal takes its
    usual effect in the caller.

    Args:
        arguments: Such as `["train.py", "--epochs=3"]` or `["-m", "package.train"]`.
        processes: The number of workers, or of each job's, as in `{"chief": 1, "worker": 3}`.
        gpus_per_process: By default the GPUs are shared out equally. With 0, all run on CPUs.
        cwd: The folder in which the processes start.
        log_dir: A folder in which each process's output is added to a file like `worker-0.log`.
        echo: Whether the output goes to this process's stdout and stderr.
        timeout: The seconds after which the run is stopped.
        grace: The seconds between the signal that stops the run and SIGKILL.
        keep_going: Whether the others go on when a process fails.
    """
    jobs = dict(processes) if isinstance(processes, Mapping) else {"worker": processes}
    if not jobs or not all(isinstance(count, int) and count > 0 for count in jobs.values()):
        raise ValueError(f"The number of processes must be a positive integer, not {processes!r}.")
    if isinstance(arguments, str) or not arguments:
        raise ValueError(f"Expected a list of arguments, such as ['train.py'], not {arguments!r}.")
    if not (grace >= 0 and (timeout is None or timeout >= 0)):
        raise ValueError("The timeout and the grace period must be 0 seconds or more.")
    if log_dir is not None:
        os.makedirs(log_dir, exist_ok=True)
    sys.stdout.flush()  # What the caller has printed comes before the cluster's output.
    with contextlib.ExitStack() as stack:
        by_name = stack.enter_context(environments(jobs, gpus_per_process))
        groups = stack.enter_context(contextlib.closing(ProcessGroups(cwd)))
        supervisor = _Supervisor(stack, groups, echo, grace)
        stack.enter_context(_handling_signals(supervisor.interrupt))
        for name, environment in by_name.items():
            supervisor.start(name, [sys.executable, *map(str, arguments)], environment, log_dir)
        codes = supervisor.wait(math.inf if timeout is None else timeout, keep_going)
    if supervisor.received:
        signal.raise_signal(supervisor.received)
    return Outcome(supervisor.status, {name: codes[name] for name in by_name})


class _Supervisor:
    """Watches the processes of one launch. What it opens is closed with the stack.

    Attributes:
        status: The exit status, which the first thing that goes wrong decides.
        received: The signal that the launcher has received, if any.
    """

    def __init__(
        self, stack: contextlib.ExitStack, groups: ProcessGroups, echo: bool, grace: float
    ) -> None:
        self.status = 0
        self.received: int | None = None
        self._stack, self._groups, self._grace = stack, groups, grace
        self._kill_time: float | None = None
        self._pipes = stack.enter_context(selectors.DefaultSelector())
        self._targets = [_STDOUT, _STDERR]
        if not echo:
            self._targets = [stack.enter_context(open(os.devnull, "wb")).fileno()] * 2  # noqa: SIM115
        self._messages = Relay("launch", self._targets[1])

    def start(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], log_dir: Any
    ) -> None:
        log = None
        if log_dir is not None:
            path = pathlib.Path(log_dir, f"{name.replace(':', '-')}.log")
            log = self._stack.enter_context(path.open("ab", buffering=0))
        process = self._groups.start(name, command, environment)
        for pipe, target in zip([process.stdout, process.stderr], self._targets):
            assert pipe is not None
            relay = Relay(name, target, log)
            self._pipes.register(self._stack.enter_context(pipe), selectors.EVENT_READ, relay)

    def wait(self, timeout: float, keep_going: bool) -> dict[str, int]:
        """Relays output until all processes have ended, and gives their return codes."""
        codes: dict[str, int] = {}
        deadline = time.monotonic() + timeout
        while self._groups.running:
            ended = self._groups.reap()
            codes |= ended
            self._relay_output(0 if ended else _POLL_SECONDS)
            # The others fail because of a process that is killed, so that one is the cause.
            for name in sorted(filter(ended.get, ended), key=lambda name: ended[name] > 0):
                self._note_failure(name, ended[name], keep_going)
            if self._kill_time is None and self._groups.running and time.monotonic() > deadline:
                self._stop(signal.SIGTERM, _TIMED_OUT)
                self._say(f"The time limit of {timeout:g} s has passed.")
            if self._kill_time is not None and time.monotonic() > self._kill_time:
                self._groups.send(signal.SIGKILL)
        # A daemon that has left its group may keep a pipe open, so nothing waits for their ends.
        for key in self._pipes.get_map().values():
            with self._writing():
                key.data.close()
        return codes

    def interrupt(self, number: int, frame: Any) -> None:
        """Passes a signal on. A second Ctrl-C does not wait for the grace period."""
        is_repeated = number == self.received == signal.SIGINT
        self.received = number
        self._stop(signal.SIGKILL if is_repeated else number, _SIGNALLED + number)

    def _stop(self, number: int, status: int) -> None:
        self.status = self.status or status
        self._kill_time = self._kill_time or time.monotonic() + self._grace
        self._groups.send(number)

    def _note_failure(self, name: str, code: int, keep_going: bool) -> None:
        self.status = self.status or (code if code > 0 else _SIGNALLED - code)
        how = f"status {code}" if code > 0 else f"signal {-code} ({signal.strsignal(-code)})"
        self._say(f"{name} ended with {how}.")
        if self._kill_time is None and self._groups.running and not keep_going:
            self._stop(signal.SIGTERM, self.status)
            self._say("Ending the others.")

    def _relay_output(self, patience: float) -> None:
        for key, _ in self._pipes.select(patience):
            with self._writing():
                if data := os.read(key.fd, _PIPE_BYTES):
                    key.data.write(data)
                else:
                    self._pipes.unregister(key.fileobj)
                    key.data.close()

    def _say(self, message: str) -> None:
        with self._writing():
            self._messages.write(f"{message}\n".encode())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Output that cannot be written, as after `| head`, stops the run in the usual way."""
        try:
            yield
        except OSError as error:
            if self._kill_time is None:
                self._stop(signal.SIGTERM, _SIGNALLED + signal.SIGPIPE)
                self._say(f"The output cannot be written: {error}")


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can. A signal that is ignored, as under `nohup`, stays so."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _PASSED_ON:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
