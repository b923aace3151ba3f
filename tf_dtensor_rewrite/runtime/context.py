"""Tells whether the code that is running is being traced in order to be partitioned."""

import tensorflow as tf

from tf_dtensor_rewrite import tf_private


def mark_partitioning() -> None:
    """Marks the trace in progress, and with it those nested in it."""
    tf.compat.v1.get_default_graph().is_partitioned = True


def is_partitioning() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and not (hasattr(graph, "is_partitioned") or _is_scratch(graph)):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def _is_scratch(graph: tf.Graph) -> bool:
    """Whether tf_keras traces a layer in this graph only to learn its shapes, and never runs it.

    Such a trace counts as partitioned, so that it does not join sharded variables. A process of a
    cluster could not. A user's function may have a name like these, but it also has a signature.
    """
    name = getattr(graph, "name", "")
    is_named_so = name == "build_graph" or name.endswith("_scratch_graph")
    return is_named_so and graph.structured_input_signature is None


# One tf.function may be called both partitioned and plainly, and a sharded variable is traced
# differently for each.
tf_private.keep_traces_apart(is_partitioning)
