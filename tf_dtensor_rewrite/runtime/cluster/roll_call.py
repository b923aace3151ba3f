"""Keeps the processes of a cluster in step, and turns whatever would hang into an error.

Before they do anything together, all processes say what it is, in one small gather. A process that
has other plans, has left or has died is found out there. Afterwards they say how it went.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.collectives.groups import FIRST_SHARED_KEY, ROLL_CALL_KEY, Instance
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, own_host

EXITING = "exiting"
OWN_DATA_ADVICE = (
    "To give each process its own data, use dr.distribute_datasets_from_function or dr.from_local."
)
_ROUND_BYTES, _LENGTH_BYTES, _TEXT_BYTES = 1024, 8, 400
_POLL_SECONDS, _POLL_TIMEOUT_MS, _HEALTH_TIMEOUT_MS = 1.0, 100, 2000


@functools.cache
def cluster() -> Cluster:
    """The cluster that this process has joined."""
    return Cluster(cluster_hosts())


@dataclasses.dataclass
class _Task:
    """Work in progress. A process in which it fails sets the key `alarm` for all to see."""

    alarm: str
    manager: tf_private.CancellationManager
    was_called_off: bool = False


class Cluster:
    """The processes of a cluster, as one of them sees it.

    Args:
        channel: Meetings on different channels are independent, so another thread can have its own.

    Attributes:
        lock: Held for everything that they do together.
        next_key: An instance key from which on this process has used none.
        has_lost_nccl: Whether a call has failed that used NCCL in any process.
    """

    def __init__(self, hosts: tuple[str, ...], channel: int = 0) -> None:
        self.hosts, self.index = hosts, hosts.index(own_host())
        self.lock = threading.RLock()
        self.next_key = FIRST_SHARED_KEY
        self.has_lost_nccl = False
        self._channel, self._meetings = channel, 0
        self._ended: Exception | None = None
        self._running: _Task | None = None
        with tf.init_scope():
            self._keys = list(map(tf.constant, Instance.of(hosts, ROLL_CALL_KEY + channel)))
        threading.Thread(target=self._watch, name="roll-call", daemon=True).start()

    def meet(self, doing: str, note: Any = None) -> list[Any]:
        """Waits until every process is `doing` the same, and returns their notes, sent as JSON."""
        digest = hashlib.sha256(doing.encode()).hexdigest()[:16]
        digests, doings, notes = zip(*self._gather([digest, _brief(doing), note]))
        if len(set(digests)) == 1:
            return list(notes)
        plans = "".join(f"\n  {process_name(h)} is {plan}" for h, plan in zip(self.hosts, doings))
        error = MeshError(
            f"The processes are running different programs:{plans}\nEvery process must make the "
            "same calls in the same order, with the same shapes, layouts, seeds and plain values. "
            + OWN_DATA_ADVICE
        )
        if EXITING in doings:
            self._ended = error
        raise error

    def collect(self, doing: str, make_note: Callable[[], Any]) -> list[Any]:
        """Like `meet`, for a note whose making can fail. If it fails in one, it fails in all."""
        try:
            note = make_note()
        except Exception as error:
            self.meet(doing, [None, _report(error)])
            raise
        notes, reports = zip(*self.meet(doing, [note, None]))
        self._raise_first(reports)
        return list(notes)

    @contextlib.contextmanager
    def together(self, doing: str) -> Iterator[tf_private.CancellationManager]:
        """Meets the others, and then runs a block as `sharing_failure` does."""
        with self.lock:
            self.meet(doing)
            with self.sharing_failure(doing) as manager:
                yield manager

    @contextlib.contextmanager
    def sharing_failure(self, doing: str) -> Iterator[tf_private.CancellationManager]:
        """Runs a block in processes that have met. If it fails in one, it is cancelled in all."""
        alarm = f"failed/{self._channel}/{self._meetings}"
        task = _Task(alarm, tf_private.CancellationManager())
        outer, self._running = self._running, task
        failure = None
        try:
            yield task.manager
        except Exception as error:
            failure = error
            with contextlib.suppress(tf.errors.OpError):  # Another was first, or is dead.
                tf_private.context.context().set_config_key_value(task.alarm, "")
        finally:
            self._running = outer
        is_cause = failure is not None and not task.was_called_off
        reports = self.meet(f"done {doing}", _report(failure) if is_cause else None)
        if not is_cause:
            self._raise_first(reports)
        if failure:
            raise failure

    def _raise_first(self, reports: Sequence[Any]) -> None:
        """Raises the error of the first process that reports one, with the same type."""
        for host, report in zip(self.hosts, reports):
            if report:
                kind, text = report[0], f"In process {process_name(host)}: {report[1]}"
                if isinstance(kind, str):
                    raise getattr(builtins, kind)(text)
                raise tf.compat.v1.errors.exception_type_from_error_code(kind)(None, None, text)

    def _gather(self, message: Any) -> list[Any]:
        """Every process's message. It starts with its length, and long ones take more rounds."""
        body = json.dumps([self.index, message], ensure_ascii=False).encode()
        data = len(body).to_bytes(_LENGTH_BYTES, "little") + body
        with self.lock:
            if self._ended:
                raise self._ended
            self._meetings += 1
            received = self._gather_round(data[:_ROUND_BYTES])
            longest = max(int.from_bytes(row[:_LENGTH_BYTES], "little") for row in received)
            for start in range(_ROUND_BYTES, _LENGTH_BYTES + longest, _ROUND_BYTES):
                more = self._gather_round(data[start : start + _ROUND_BYTES])
                received = [row + rest for row, rest in zip(received, more)]
        # The rows come in TensorFlow's order of ranks, in which task 10 is before task 2.
        messages = dict(json.loads(row[_LENGTH_BYTES:]) for row in received)
        return [messages[index] for index in range(len(self.hosts))]

    def _gather_round(self, data: bytes) -> list[bytes]:
        words = np.frombuffer(data.ljust(_ROUND_BYTES), np.int64)
        row = tf_private.host_tensor(words[None], tf.int64)
        attrs = ("T", tf.int64.as_datatype_enum, "Nordering_token", 0)
        # Unlike tf.device, this holds for eager ops in the middle of a trace too, and is quick.
        with tf_private.context.context().device(own_host()):
            try:
                (rows,) = tf_private.run_op("CollectiveGatherV2", [row, *self._keys], attrs, 1)
            except tf.errors.OpError as error:
                self._ended = self._loss(error)
                raise self._ended from error
            return [row.tobytes() for row in rows.numpy()]

    def _loss(self, error: tf.errors.OpError) -> Exception:
        lost = [process for process in map(process_name, self.hosts) if not _answers(process)]
        return tf.errors.UnavailableError(
            None,
            None,
            f"Lost the connection to {', '.join(lost) or 'a peer'}: the process has died or cannot "
            "be reached. Restart all processes, and resume from the last checkpoint. TensorFlow "
            f"said: {_brief(error.message)}",
        )

    def _watch(self) -> None:
        """Cancels a long call if another process has failed, and so will never take part."""
        seen = None
        while True:
            time.sleep(_POLL_SECONDS)
            if (running := self._running) and running is seen:
                with contextlib.suppress(tf.errors.OpError):
                    tf_private.context.context().get_config_key_value(
                        running.alarm, _POLL_TIMEOUT_MS
                    )
                    running.was_called_off = True
                    running.manager.start_cancel()
            seen = running


def _answers(process: str) -> bool:
    try:
        tf_private.context.context().check_collective_ops_peer_health(process, _HEALTH_TIMEOUT_MS)
    except tf.errors.OpError:
        return False
    return True


def process_name(host: str) -> str:
    return host.rpartition("/device:")[0]


def _report(error: Any) -> list[Any]:
    """An error's kind and text. The kind is TensorFlow's code, or a built-in exception's name."""
    if isinstance(error, tf.errors.OpError):
        return [error.error_code, _brief(error.message)]
    # Unicode errors and exception groups cannot be made from a text alone.
    bases = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    name = next(k.__name__ for k in bases if not k.__name__.startswith(("Unicode", "ExceptionG")))
    return [name, _brief(repr(error))]


def _brief(text: str) -> str:
    """The start of a text, on one line."""
    line = text[:_TEXT_BYTES]
    if not line.isprintable():
        line = "".join(c if c.isprintable() else " " for c in line)
    return line.encode()[:_TEXT_BYTES].decode(errors="ignore")
