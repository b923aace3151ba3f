"""Runs a `per_device` call in a trace that is not partitioned, as a SavedModel's is.

The call is traced with its markers as usual, unrolled into stock ops that go through the blocks on
one device, and put into the trace in that form.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import inference
from tf_dtensor_rewrite.graph.exporter import export_functions
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.simplify.unroll_per_device import unroll_per_device
from tf_dtensor_rewrite.runtime.taps import without_layouts
from tf_dtensor_rewrite.runtime.tracing import import_traced

_BEFORE = ("inline_calls", "match_sizes", "fold_constants", "prepare_per_device")
_AFTER = ("prune", "order_effects", "compile_marked")

# Simplification drops what only gradients need, such as StopGradient.
_NO_GRADIENT = "per_device has a gradient only when partitioned. Use dr.function, not tf.function."


def call_unrolled(marked: Callable[[], Any]) -> Any:
    """What a function with markers returns, computed in the current trace."""
    concrete = tf.function(marked, autograph=False).get_concrete_function()
    traced, job = concrete.graph, pipeline.Job(Config())
    params = {tensor.op.name: inference.describe(tensor) for tensor in traced.inputs}
    graph = unroll_per_device(pipeline.run(import_traced(traced, params), _BEFORE, job))
    graph = pipeline.run(without_layouts(graph), _AFTER, job)

    for variable in concrete.variables:
        tf_private.variable_accessed(variable)
    inputs = list(map(tf.compat.v1.get_default_graph().capture, concrete.captured_inputs))
    with tf_private.record.stop_recording():
        outputs = tf_private.call_functions(export_functions(graph, "per_device_"), inputs)
        results = [
            tf.raw_ops.PreventGradient(input=tf.ensure_shape(y, like.shape), message=_NO_GRADIENT)
            for y, like in zip(outputs, traced.outputs)
        ]
    tf_private.record.record_operation("per_device", results, inputs, _refuse_gradient)
    return concrete.function_type.pack_output(results)


def _refuse_gradient(*upstream: tf.Tensor) -> None:
    raise UnsupportedError(_NO_GRADIENT)
