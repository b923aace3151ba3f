"""Keeps threads from seeing or making half of an update of a sharded variable.

TensorFlow locks each block by itself, and only for one op. That is too little: a reader could get
blocks of different steps, and a program, which reads a variable once and writes it once, would
overwrite what another thread added in between. So whatever uses sharded variables holds their lock.

- Variables that a program uses together share one lock from then on, so that a call takes one lock
  however many variables it has. Unrelated models keep separate locks.
- A program that only reads takes no lock. If a writer came in between, it runs again with it.
- A program gives up the lock while it waits for Python, an iterator or a queue, since what it waits
  for may need the variables too. This is called a pause.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private

_T = TypeVar("_T")
_POLL_SECONDS = 0.0005


@dataclasses.dataclass(eq=False)
class _Call:
    """A call of a program that has pauses."""

    thread: int


_paused: dict[int, _Call] = {}
"""The calls that are in a pause, by their ids. Each may occupy a thread of TensorFlow's pool, and
the process has only one such pool."""


class VariableLock:
    """The lock of one sharded variable, and of all that it has been merged with."""

    def __init__(self) -> None:
        self._mutex = threading.RLock()  # A signal handler may well save a checkpoint.
        self._merged_into: VariableLock | None = None
        self._size = 1
        # A call with pauses holds the lock by being named here, as it goes from thread to thread.
        self._holder: _Call | None = None
        # Another object after each write, and None during one.
        self._version: object | None = object()

    @staticmethod
    def merge(locks: Iterable[VariableLock]) -> VariableLock:
        """Makes several locks one, as soon as all of them are free."""
        locks = list(locks)
        while len(roots := sorted({lock._root() for lock in locks}, key=id)) > 1:
            with contextlib.ExitStack() as held:
                for root in roots:
                    held.enter_context(root._mutex)
                if not any(root._merged_into or root._holder for root in roots):
                    largest = max(roots, key=lambda root: root._size)
                    for root in set(roots) - {largest}:
                        largest._size += root._size
                        root._merged_into, root._version = largest, None
                    return largest
            time.sleep(_POLL_SECONDS)
        return roots[0]

    def read(self, work: Callable[..., _T], *args: Any) -> _T:
        """Calls `work`, which reads the variables by eager ops."""
        return self._hold(work, args, writes=False, needs_pool=False)

    def write(self, work: Callable[..., _T], *args: Any) -> _T:
        """Calls `work`, which writes the variables by eager ops."""
        return self._hold(work, args, writes=True, needs_pool=False)

    def run(self, launch: Callable[..., _T], *args: Any) -> _T:
        """Launches a program that has no pauses."""
        return self._hold(launch, args, True, True)

    def run_read_only(self, launch: Callable[..., _T], *args: Any) -> _T:
        """Launches a program that has no effects, and so may be launched twice."""
        root = self._root()
        if (version := root._version) is not None:
            try:
                results = launch(*args)
            except tf.errors.OpError:
                if root._version is version:
                    raise
            else:
                if root._version is version:
                    return results
        return self._hold(launch, args, writes=False, needs_pool=True)

    def run_with_pauses(self, launch: Callable[..., _T], *args: Any) -> _T:
        """Launches a program that calls `pause` and `resume`."""
        call = _Call(threading.get_ident())
        try:
            self._hold(self._claim, (call,), writes=False, needs_pool=True)
            return launch(*args)
        finally:
            _paused.pop(id(call), None)  # The program may have failed in a pause.
            if self._root()._holder is call:
                self._release()

    def pause(self) -> np.int64:
        """Frees the lock. Returns the ticket with which the same call takes it again."""
        call = self._root()._holder
        assert call is not None
        _paused[id(call)] = call
        self._release()
        return np.int64(id(call))

    def resume(self, ticket: np.ndarray) -> None:
        self._hold(self._claim, (_paused[int(ticket)],), writes=False, needs_pool=False)

    def _claim(self, call: _Call) -> None:
        root = self._root()
        root._holder, root._version = call, None
        _paused.pop(id(call), None)

    def _release(self) -> None:
        root = self._root()
        root._version, root._holder = object(), None

    def _root(self) -> VariableLock:
        lock = self
        while lock._merged_into:
            lock = lock._merged_into
        return lock

    def _hold(
        self, work: Callable[..., _T], args: tuple[Any, ...], writes: bool, needs_pool: bool
    ) -> _T:
        """Waits for the lock, and calls `work` with it.

        Args:
            needs_pool: Whether the work runs on TensorFlow's thread pool. It must not take the
                lock while paused calls could fill that pool, waiting for the lock in their turn.
        """
        while True:
            root = self._root() if self._merged_into else self
            with root._mutex:
                holder = root._holder
                is_free = holder is None or holder.thread == threading.get_ident()
                could_starve = _paused and needs_pool and len(_paused) >= tf_private.pool_size()
                if is_free and not root._merged_into and not could_starve:
                    if not writes or root._version is None:
                        return work(*args)
                    try:
                        root._version = None
                        return work(*args)
                    finally:
                        root._version = object()
            time.sleep(_POLL_SECONDS)
