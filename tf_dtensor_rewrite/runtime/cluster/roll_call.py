"""Keeps the processes of a cluster in step, and turns whatever would hang into an error.

Before they do anything together, all processes say what it is, in one small gather. A process that
has other plans, has left or has died is found out there. Afterwards they say how it went.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives.groups import FIRST_SHARED_KEY, ROLL_CALL_KEY, Instance
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import tf_private
from tf_dtensor_rewrite.layouts.devices import cluster_hosts, own_host

EXITING = "exiting"
_MESSAGE_BYTES, _TEXT_BYTES = 1024, 400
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

    Attributes:
        lock: Held for everything that they do together.
        next_key: An instance key from which on this process has used none.
    """

    def __init__(self, hosts: tuple[str, ...]) -> None:
        self.hosts, self.index = hosts, hosts.index(own_host())
        self.lock = threading.RLock()
        self.next_key = FIRST_SHARED_KEY
        self._meetings = 0
        self._ended: Exception | None = None
        self._running: _Task | None = None
        with tf.init_scope():
            self._keys = list(map(tf.constant, Instance.of(hosts, ROLL_CALL_KEY)))
        threading.Thread(target=self._watch, name="roll-call", daemon=True).start()

    def meet(self, doing: str, note: Any = None) -> list[Any]:
        """Waits until every process is `doing` the same, and returns their small notes."""
        digest = hashlib.sha256(doing.encode()).hexdigest()[:16]
        digests, doings, notes = zip(*self._gather([digest, _brief(doing), note]))
        if len(set(digests)) == 1:
            return list(notes)
        plans = "".join(f"\n  {_process(h)} is {plan}" for h, plan in zip(self.hosts, doings))
        error = MeshError(
            f"The processes are running different programs:{plans}\nEvery process must make the "
            "same calls in the same order, with the same shapes, layouts, seeds and plain values."
        )
        if EXITING in doings:
            self._ended = error
        raise error

    @contextlib.contextmanager
    def together(self, doing: str) -> Iterator[tf_private.CancellationManager]:
        """Runs a block in every process. If it fails in one, it is cancelled and fails in all."""
        with self.lock:
            self.meet(doing)
            task = _Task(f"failed/{self._meetings}", tf_private.CancellationManager())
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
        for host, (code, text) in ((h, r) for h, r in zip(self.hosts, reports) if r):
            kind = tf.compat.v1.errors.exception_type_from_error_code(code)
            raise kind(None, None, f"In process {_process(host)}: {text}")

    def _gather(self, message: Any) -> list[Any]:
        data = json.dumps(message, ensure_ascii=False).encode().ljust(_MESSAGE_BYTES)
        row = tf_private.host_tensor(np.frombuffer(data, np.int64)[None], tf.int64)
        attrs = ("T", tf.int64.as_datatype_enum, "Nordering_token", 0)
        with self.lock, tf.init_scope(), tf.device(own_host()):
            if self._ended:
                raise self._ended
            self._meetings += 1
            try:
                (rows,) = tf_private.run_op("CollectiveGatherV2", [row, *self._keys], attrs, 1)
            except tf.errors.OpError as error:
                self._ended = self._loss(error)
                raise self._ended from error
            return [json.loads(row.tobytes()) for row in rows.numpy()]

    def _loss(self, error: tf.errors.OpError) -> Exception:
        lost = [process for process in map(_process, self.hosts) if not _answers(process)]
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


def _process(host: str) -> str:
    return host.rpartition("/device:")[0]


def _report(error: Any) -> list[Any]:
    if not isinstance(error, tf.errors.OpError):
        return [tf.errors.UNKNOWN, _brief(repr(error))]
    return [error.error_code, _brief(error.message)]


def _brief(text: str) -> str:
    """The text on one line, so short that two of them fit in a message."""
    line = "".join(c if c.isprintable() and c != "\\" else " " for c in text).replace('"', "'")
    return line.encode()[:_TEXT_BYTES].decode(errors="ignore")
