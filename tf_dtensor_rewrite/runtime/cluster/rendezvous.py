"""Waits until all processes of a cluster have come, before TensorFlow's server starts.

TensorFlow would wait too, but it takes SIGTERM for itself and holds Python's global lock, so that
neither a scheduler nor Ctrl-C could end the wait. Here signals work as they do anywhere else.

The leader listens on its own port. Each other process connects, sends its name, and waits. When
all are connected, the leader gives the port up to TensorFlow and tells them to start.
"""

import contextlib
import logging
import socket
import time

from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.runtime.cluster.members import Members

_START = b"start\n"
_RETRY_SECONDS, _ANSWER_SECONDS = 0.1, 5.0
_REMIND_SECONDS, _GIVE_UP_SECONDS = 60.0, 3600.0  # TensorFlow gives up after an hour too.


def wait_for_all(members: Members) -> None:
    (leader, address), *others = members.addresses.items()
    host, _, port = address.rpartition(":")
    if members.own_name == leader:
        _lead(int(port), [name for name, _ in others])
    else:
        _follow((host.strip("[]"), int(port)), members.own_name, f"{leader} at {address}")


class _Patience:
    """Says now and then whom a process waits for, and gives up in the end."""

    def __init__(self) -> None:
        self._start = self._reminded = time.monotonic()

    def waiting_for(self, whom: str) -> None:
        now = time.monotonic()
        message = f"dr.initialize() has waited {now - self._start:.0f} s for {whom}."
        if now - self._start > _GIVE_UP_SECONDS:
            raise MeshError(f"{message} Start every process, and check that its port is open.")
        if now - self._reminded > _REMIND_SECONDS:
            self._reminded = now
            logging.getLogger(__name__).warning(message)


def _lead(port: int, names: list[str]) -> None:
    patience = _Patience()
    present: dict[str, socket.socket] = {}
    try:
        with _listen(port) as server:
            while missing := [name for name in names if name not in present]:
                patience.waiting_for(", ".join(missing))
                with contextlib.suppress(TimeoutError, ConnectionError):
                    _admit(server.accept()[0], names, present)
                if len(present) == len(names):  # One that has left meanwhile must come again.
                    for name in [name for name in names if _has_left(present[name])]:
                        present.pop(name).close()
        for connection in present.values():
            connection.sendall(_START)
    finally:
        for connection in present.values():
            connection.close()


def _listen(port: int) -> socket.socket:
    """Like TensorFlow's server, it listens on all interfaces."""
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    try:
        server = socket.create_server(("", port), family=family, dualstack_ipv6=has_ipv6)
    except OSError as error:
        raise MeshError(f"This process cannot listen on its port {port}: {error}") from None
    server.settimeout(_RETRY_SECONDS)
    return server


def _admit(connection: socket.socket, names: list[str], present: dict[str, socket.socket]) -> None:
    """Keeps a connection if it names a process. Another one may be a scheduler's health check."""
    connection.settimeout(_ANSWER_SECONDS)
    name = ""
    with contextlib.suppress(OSError), connection.makefile("rb") as lines:
        name = lines.readline(max(map(len, names)) + 1).decode(errors="replace").strip()
    if name not in names:
        connection.close()
        return
    if name in present:
        present[name].close()
    present[name] = connection


def _has_left(connection: socket.socket) -> bool:
    """A process sends nothing after its name, so all that there can be to read is its end."""
    connection.setblocking(False)
    try:
        connection.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _follow(address: tuple[str, int], name: str, leader: str) -> None:
    patience = _Patience()
    while True:
        try:
            with socket.create_connection(address, _ANSWER_SECONDS) as connection:
                connection.sendall(f"{name}\n".encode())
                if _answer(connection, patience) == _START:
                    return
            patience.waiting_for(f"{leader}, which does not expect {name}")
        except OSError as error:  # The leader has not started yet, or its host has no address yet.
            patience.waiting_for(f"{leader} ({error})")
        time.sleep(_RETRY_SECONDS)


def _answer(connection: socket.socket, patience: _Patience) -> bytes:
    while True:
        with contextlib.suppress(TimeoutError):
            return connection.recv(len(_START))
        patience.waiting_for("other processes, which the leader's log names")
