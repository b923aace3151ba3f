"""Tells whether the code that is running is being traced in order to be partitioned."""

import contextlib
from typing import Any

import tensorflow as tf


def partitioning() -> contextlib.AbstractContextManager[Any]:
    """Marks the trace in progress, and those nested in it.

    One tf.function may be called both partitioned and plainly, and a sharded variable is traced
    differently for each. A device function, though it changes nothing, is part of the key under
    which TensorFlow caches a trace, and so keeps the two apart.
    """
    graph = tf.compat.v1.get_default_graph()
    graph.is_partitioned = True
    return graph.device(_same_device)


def is_partitioning() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and not hasattr(graph, "is_partitioned"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def _same_device(op: tf.Operation) -> str:
    return str(op.device)
