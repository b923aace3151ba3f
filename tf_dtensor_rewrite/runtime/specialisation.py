"""A function on one set of shapes and layouts: partitioned at once, and built when first run."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.exporter import export_graph
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.lower.span_processes import is_shared
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.report import Program, warn_of_large_gathers
from tf_dtensor_rewrite.runtime import gradient
from tf_dtensor_rewrite.runtime.cluster.executable import executable
from tf_dtensor_rewrite.runtime.cut_results import cut_results, with_padded_results
from tf_dtensor_rewrite.runtime.pauses import order_stateless_python
from tf_dtensor_rewrite.runtime.tracing import Trace
from tf_dtensor_rewrite.tf_private import GraphDef, could_possibly_record

_Runner = Callable[[Sequence[Any]], list[Any]]


class Specialisation:
    """A traced function and its per-device program.

    Attributes:
        shapes: The whole shape of each result of the program.
    """

    def __init__(self, traced: Trace, mesh: Mesh | None, config: Config) -> None:
        whole = pipeline.simplify(traced.graph, config)
        self._own_shapes = [value.shape for value in whole.results]
        whole, self._padded = with_padded_results(whole)
        order_stateless_python(whole)
        self._param_shapes = [value.shape for value in whole.params]
        self.shapes = [value.shape for value in whole.results]
        self.graph = pipeline.partition(whole, mesh, config)
        warn_of_large_gathers(self.graph)
        self.pack, self._captures, self._concrete = traced.pack, traced.captures, traced.concrete
        self._mesh, self._config = mesh, config
        self._runners: dict[bool, _Runner] = {}
        self._lock = threading.Lock()

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        """The flat results for a call's tensors."""
        is_taped = could_possibly_record() and gradient.is_watched(
            [*tensors, *self._captures], self._concrete.trainable_variables
        )
        return (self._runners.get(is_taped) or self._build(is_taped))(tensors)

    def _build(self, is_taped: bool) -> _Runner:
        with self._lock:
            if is_taped not in self._runners:
                self._runners[is_taped] = self._taped() if is_taped else self._untaped()
            return self._runners[is_taped]

    def _untaped(self) -> _Runner:
        run = executable(self.graph, self._captures, self.shapes, self._config)
        padded, in_cluster = self._padded, is_shared(self.graph)
        return (lambda tensors: cut_results(run(tensors), padded, in_cluster)) if padded else run

    def _taped(self) -> _Runner:
        arguments = self.graph.params[: len(self.graph.params) - len(self._captures)]
        params = list(zip(self._param_shapes, arguments))
        results = list(zip(self._own_shapes, self.graph.results))
        for place in self._padded:  # It is cut inside the taped program, and so is whole.
            shape, value = results[place]
            layout = value.layout and value.layout.whole()
            results[place] = shape, dataclasses.replace(value, layout=layout)
        return gradient.TapedCall(self._concrete, params, results, self._mesh, self._config)

    @functools.cached_property
    def program(self) -> Program:
        export = functools.partial(_graph_def, self.graph, self._config)
        return Program(self.graph, export, self._param_shapes + self.shapes)


def _graph_def(program: Graph, config: Config) -> GraphDef:
    """What this process would run, or with no devices to run on, the per-device program."""
    if all(mesh.devices for mesh in program.meshes()):
        program = pipeline.finish(program, pipeline.backend_for(program, config), config)
    return export_graph(program)
