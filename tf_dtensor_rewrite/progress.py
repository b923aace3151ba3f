"""Says on standard error what a long job is doing. A quick job says nothing.

Code names its steps with `with progress.step(...)`, and steps nest. While the outermost one runs, a
thread prints the steps that are open, at ever longer intervals. Each report is a whole line, so it
reads the same in a terminal and in a log file:

    tf-dtensor-rewrite: [  2 s] Searching layouts > Lowering candidate 2
    tf-dtensor-rewrite: [  4 s] Searching layouts > Solving for candidate 3

`logging.getLogger("tf_dtensor_rewrite.progress").disabled = True` turns it off.
"""

import contextlib
import contextvars
import logging
import sys
import threading
import time
from collections.abc import Iterator

_SHORTEST_WAIT = 2.0
_LONGEST_WAIT = 60.0
_WAIT_SHARE = 0.25
"""Between those two, the wait for the next line is this share of the seconds so far."""

_open_steps: contextvars.ContextVar[list[str]] = contextvars.ContextVar("open_steps")


class _ToStandardError(logging.Handler):
    """Looks `sys.stderr` up for each line, since a notebook or a caller may replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"tf-dtensor-rewrite: {self.format(record)}\n")
        sys.stderr.flush()


log = logging.getLogger(__name__)
log.setLevel(log.level or logging.INFO)
log.addHandler(_ToStandardError())
log.propagate = False


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    """Names what the code inside is doing."""
    with job() as steps:
        steps.append(name)
        try:
            yield
        finally:
            steps.pop()


@contextlib.contextmanager
def job(*, quiet: bool = False) -> Iterator[list[str]]:
    """Times the steps inside as one job, unless they are already part of one. Yields those open."""
    if (steps := _open_steps.get(None)) is not None:
        yield steps
        return
    steps, done = [], threading.Event()
    reporter = threading.Thread(target=_report, args=(steps, done), daemon=True)
    if quiet:
        done.set()
    reporter.start()
    token = _open_steps.set(steps)
    try:
        yield steps
    finally:
        _open_steps.reset(token)
        done.set()
        reporter.join()


def _report(steps: list[str], done: threading.Event) -> None:
    start, wait = time.monotonic(), _SHORTEST_WAIT
    while not done.wait(wait):
        elapsed = time.monotonic() - start
        if doing := " > ".join(steps):
            log.info("[%3.0f s] %s", elapsed, doing)
        wait = min(max(_WAIT_SHARE * elapsed, _SHORTEST_WAIT), _LONGEST_WAIT)
