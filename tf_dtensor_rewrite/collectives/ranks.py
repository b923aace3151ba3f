"""Finds out in which order TensorFlow ranks the devices of a group.

A collective kernel lays out its rows by rank, and the runtime chooses the ranks: it sorts tasks as
text, so that task 10 comes before task 2, and the GPUs of a task by the links between them. Say
that a mesh has its blocks on [A, B, C], and the runtime ranks these as [B, C, A]. Then

    block_at_rank = [1, 2, 0]      puts rows that are in block order into rank order, and
    rank_of_block = [2, 0, 1]      puts them back.

A program that runs in this process asks the runtime once, before it is lowered, and has both as
constants. A graph that is stored cannot know who will run it, so it asks each time that it runs.
"""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives.groups import RANK_QUERY_KEY, Instance
from tf_dtensor_rewrite.graph import Builder, Value
from tf_dtensor_rewrite.layouts.devices import is_local, share_a_card

_query_lock = threading.Lock()


class GroupFacts(NamedTuple):
    """What the runtime says about a group.

    Attributes:
        ranked: Its devices in the order of their ranks.
        shares_a_card: Whether two of them, in any process, are logical GPUs of one card.
    """

    ranked: tuple[str, ...]
    shares_a_card: bool


class RowOrder(NamedTuple):
    """The two permutations between block order and rank order, as vectors on one device."""

    block_at_rank: Value
    rank_of_block: Value

    @staticmethod
    def known(b: Builder, devices: Sequence[str], ranked: Sequence[str]) -> "RowOrder":
        block = {device: index for index, device in enumerate(devices)}
        block_at_rank = np.array([block[device] for device in ranked])
        return RowOrder(b.const(block_at_rank), b.const(np.argsort(block_at_rank)))

    @staticmethod
    def from_matrix(b: Builder, matrix: Value) -> "RowOrder":
        """From a matrix that has a 1 in [rank, block] for each device, and 0 elsewhere."""
        return RowOrder(b.ArgMax(matrix, 1), b.ArgMax(matrix, 0))


def permute_rows(b: Builder, rows: Value, indices: Value) -> Value:
    """`rows[indices]`, which costs nothing if the rows are known to stay where they are."""
    if indices.tolist() == list(range(rows.sizes[0])):
        return rows
    return b.GatherV2(rows, indices, 0)


def query_group(devices: tuple[str, ...]) -> GroupFacts:
    """Asks the runtime about a group. Every process that has a device in it must do so too.

    This is also the group's first collective. If that were part of a call that fails, the group
    would stay broken for good.
    """
    with _query_lock:
        return _query_group(devices)


@functools.cache
def _query_group(devices: tuple[str, ...]) -> GroupFacts:
    def gather_answers() -> list[tf.Tensor]:
        answers, shares_a_card = [], share_a_card(devices)
        for device in filter(is_local, devices):
            with tf.device(device):
                # A token for each device keeps tf.function from chaining their ops.
                token = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])
                answers.append(
                    tf.raw_ops.CollectiveGatherV2(
                        input=[[float(devices.index(device)), float(shares_a_card)]],
                        ordering_token=[token],
                        communication_hint="ring",  # Whether NCCL works is yet to be seen.
                        **Instance.of(devices, RANK_QUERY_KEY)._asdict(),
                    )
                )
        return answers

    answers = tf.function(gather_answers, autograph=False).get_concrete_function()()
    indices, sharing = answers[0].numpy().astype(int).T
    return GroupFacts(tuple(devices[index] for index in indices), bool(sharing.any()))
