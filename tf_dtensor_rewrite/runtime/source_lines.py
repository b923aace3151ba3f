"""Says where an op of a traced graph comes from: a line of the user's code, a layer, or both.

train.py:31                          an op that the user's own function made
model/up (gradient)                  one that a Keras layer made, inside Keras's own step
model/block at layers.py:12          one that the user's own layer made
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private

_TENSORFLOW = os.path.dirname(tf.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRACER = os.path.join(os.path.dirname(__file__), "tracing.py")
_LIBRARIES = ("site-packages", "dist-packages", "__autograph_generated", "<", "contextlib.py")
_GRADIENT_SCOPE = "gradient_tape/"


def label_name_scope(label: str) -> None:
    """Gives a label, such as a layer's path, to the ops of the name scope that is open."""
    graph = tf.compat.v1.get_default_graph()
    if not hasattr(graph, "scope_labels"):
        graph.scope_labels = {}
    graph.scope_labels[tf.get_current_name_scope()] = label


def source_locator(graph: tf.Graph) -> Callable[[str, str], str]:
    """A function from the names of a function and of an op in it to that op's source."""

    def locate(function: str, name: str) -> str:
        owner = tf_private.function_graph(graph, function) if function else graph
        if owner is None:
            return ""
        try:
            frames = list(reversed(owner.get_operation_by_name(name).traceback))
        except KeyError:
            return ""
        label = _label(owner, name)
        if not label:
            return _line(frames)
        # The line that called `fit` or `lower` says nothing about a layer.
        files = [frame.filename for frame in frames]
        inside = frames[: files.index(_TRACER)] if _TRACER in files else frames
        line = _line([frame for frame in inside if not _is_library(frame)])
        return f"{label} at {os.path.basename(line)}" if line else label

    return locate


def _line(frames: Sequence[Any]) -> str:
    """The innermost frame of the user's own code, or failing that of a library's."""
    frames = [frame for frame in frames if not frame.filename.startswith((_TENSORFLOW, _PACKAGE))]
    frames.sort(key=_is_library)
    return f"{frames[0].filename}:{frames[0].lineno}" if frames else ""


def _is_library(frame: Any) -> bool:
    return any(part in frame.filename for part in _LIBRARIES)


def _label(graph: Any, name: str) -> str:
    """The label of the innermost labelled scope around an op, or around its loop or branch."""
    suffix = " (gradient)" if name.startswith(_GRADIENT_SCOPE) else ""
    path, separator = name.removeprefix(_GRADIENT_SCOPE), "/"
    while graph is not None:
        labels = getattr(graph, "scope_labels", {})
        around = [s for s in labels if path.startswith(f"{s}/".replace("/", separator))]
        if around:
            return str(labels[max(around, key=len)]) + suffix
        # TensorFlow names the body of a loop after the loop's scope, with "_" for each "/".
        path, separator = getattr(graph, "name", ""), "_"
        graph = getattr(graph, "outer_graph", None)
    return ""
