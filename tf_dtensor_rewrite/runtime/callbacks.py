"""Lets a graph that we build call a Python function."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Node, Value, attrs


class Callback:
    """A function of NumPy arrays, which graphs can call for as long as this object lives."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._owner = tf.Graph()  # TensorFlow forgets the function when this graph is freed.
        with self._owner.as_default():
            call = tf.numpy_function(function, [], [])
        self._token = attrs.decode(call.node_def.attr["token"])

    def call(self, b: Builder, inputs: Sequence[Value], outputs: Sequence[Value] = ()) -> Node:
        """Appends a call of the function."""
        types = {"Tin": tuple(v.dtype for v in inputs), "Tout": tuple(v.dtype for v in outputs)}
        return b.add("PyFunc", inputs, {"token": self._token, **types}, outputs)
