r"""Passes a process's output on in whole lines, each with the process's name before it.

    "loss 2", ".5\n"                  ->  "[worker:0] loss 2.5\n"
    "\r1/3", "\r2/3", "\r3/3\n"       ->  "[worker:0] 3/3\n"

A progress bar is a line that is drawn again after each carriage return. A terminal shows the latest
unfinished line in its last row, so a bar moves there. A file gets a bar's state every ten seconds.
Bytes are never decoded, so any encoding passes.
"""

import os
import time
from typing import BinaryIO

_BAR_SECONDS = 10.0
_CLEAR_ROW, _WRAP_OFF, _WRAP_ON = b"\r\x1b[K", b"\x1b[?7l", b"\x1b[?7h"


class Relay:
    """The way from one stream of one process to one of the launcher's.

    Args:
        target: A file descriptor.
        log: A file that gets the bytes as they come.
    """

    def __init__(self, name: str, target: int, log: BinaryIO | None = None) -> None:
        self._label, self._target, self._log = f"[{name}] ".encode(), target, log
        self._is_terminal = os.isatty(target)
        self._unfinished = bytearray()
        self._bar_due = time.monotonic() + _BAR_SECONDS

    def write(self, data: bytes) -> None:
        if self._log:
            self._log.write(data)
        self._unfinished += data
        if b"\n" in data:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            self._bar_due = time.monotonic() + _BAR_SECONDS
            self._send_lines(lines)
        if self._is_terminal and self._unfinished:
            # Without wrapping it takes one row, which the next line can clear.
            row = self._label + _last_drawn(self._unfinished)
            self._send(_CLEAR_ROW + _WRAP_OFF + row + _WRAP_ON)
        elif b"\r" in self._unfinished and time.monotonic() >= self._bar_due:
            self._bar_due = time.monotonic() + _BAR_SECONDS
            self._send_lines([self._unfinished])
        if b"\r" in data:  # What a bar has drawn over is not needed again.
            del self._unfinished[: max(self._unfinished.rstrip(b"\r\b").rfind(b"\r"), 0)]

    def close(self) -> None:
        """Ends a last line that has no newline."""
        if self._unfinished:
            self._send_lines([self._unfinished])

    def _send_lines(self, lines: list[bytearray]) -> None:
        start = (_CLEAR_ROW if self._is_terminal else b"") + self._label
        self._send(b"".join(start + _last_drawn(line) + b"\n" for line in lines))

    def _send(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._target, data) :]


def _last_drawn(line: bytearray) -> bytearray:
    """What follows the last carriage return. Keras also backspaces over a bar before it returns."""
    return line.rstrip(b"\r\b").rpartition(b"\r")[2]
