"""Finds the line of the user's code that made an op of a traced graph."""

import os
from collections.abc import Callable

import tensorflow as tf

from tf_dtensor_rewrite.graph import tf_private

_TENSORFLOW = os.path.dirname(tf.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = ("site-packages", "dist-packages", "__autograph_generated", "<", "contextlib.py")


def source_locator(graph: tf.Graph) -> Callable[[str, str], str]:
    def locate(function: str, name: str) -> str:
        owner = tf_private.function_graph(graph, function) if function else graph
        try:
            frames = list(owner.get_operation_by_name(name).traceback) if owner else []
        except KeyError:
            return ""
        frames = [f for f in reversed(frames) if not f.filename.startswith((_TENSORFLOW, _PACKAGE))]
        frames.sort(key=lambda frame: any(part in frame.filename for part in _LIBRARIES))
        return f"{frames[0].filename}:{frames[0].lineno}" if frames else ""

    return locate
