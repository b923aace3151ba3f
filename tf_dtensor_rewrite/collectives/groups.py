"""Numbers the groups and instances of TensorFlow's collectives, alike in every process."""

import collections
import functools
import itertools
import threading
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.layouts.devices import is_gpu, is_local, rank_key

GREETING_KEY, ROLL_CALL_KEY = 1, 2
FIRST_SHARED_KEY = 1 << 30

# The runtime remembers each instance key with its shape for as long as the process lives.
_private_keys = itertools.count(1 << 24)
_greeting = threading.Lock()


class Instance(NamedTuple):
    """The operands that tell one collective from all others."""

    group_size: int
    group_key: int
    instance_key: int

    @staticmethod
    def of(devices: tuple[str, ...], instance_key: int) -> "Instance":
        return Instance(len(devices), zlib.crc32(",".join(devices).encode()) >> 1, instance_key)


def ranked(devices: Iterable[str]) -> tuple[str, ...]:
    """The devices in the order in which the runtime numbers them, which is by name."""
    return tuple(sorted(devices, key=rank_key))


def hints(device: str) -> dict[str, Any]:
    """Asks for NCCL on a GPU. A TensorFlow that lacks it falls back on its own ring."""
    return {"communication_hint": "nccl"} if is_gpu(device) else {}


class Instances:
    """Hands out the instances of one program.

    A process lowers only the collectives that it takes part in. All members of a group see that
    group's collectives in one order, though, so a count for each group agrees among them.
    """

    def __init__(self, first_shared_key: int) -> None:
        self._first = first_shared_key
        self._used: collections.Counter[tuple[str, ...]] = collections.Counter()

    def take(self, devices: tuple[str, ...], count: int = 1) -> Instance:
        """A new instance. Between processes, the next `count - 1` keys are reserved with it."""
        is_private = all(map(is_local, devices))
        key = next(_private_keys) if is_private else self._first + self._used[devices]
        self._used[devices] += count
        return Instance.of(devices, key)

    @property
    def next_shared_key(self) -> int:
        return self._first + max(self._used.values(), default=0)

    def greet_groups(self) -> None:
        """Uses each group once: if a failed call were its first use, it would stay broken."""
        with _greeting:
            for devices in self._used:
                _greet(devices)


@functools.cache
def _greet(devices: tuple[str, ...]) -> None:
    def gather_ranks() -> list[tf.Tensor]:
        ranks = []
        for device in filter(is_local, devices):
            with tf.device(device):
                # A token for each device keeps tf.function from chaining their ops.
                token = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])
                ranks.append(
                    tf.raw_ops.CollectiveGatherV2(
                        input=[float(devices.index(device))],
                        ordering_token=[token],
                        **Instance.of(devices, GREETING_KEY)._asdict(),
                        **hints(device),
                    )
                )
        return ranks

    order = tf.function(gather_ranks, autograph=False).get_concrete_function()()[0].numpy().tolist()
    if order != sorted(order):  # TensorFlow may renumber GPUs after the links between them.
        raise MeshError(
            f"TensorFlow ranks the devices {list(devices)} in the order {list(map(int, order))}, "
            "which would shuffle their blocks. Set CUDA_VISIBLE_DEVICES to list them in that order."
        )
