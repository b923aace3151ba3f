"""What users call: `auto_layouts` and `auto_plan`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.tracing import Trace, VariablePieces, trace
from tf_dtensor_rewrite.search.candidates import checked_options, search
from tf_dtensor_rewrite.search.hardware import Hardware
from tf_dtensor_rewrite.search.plan import Plan


def auto_layouts(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mesh,
    memory_limit: float | None = None,
    hardware: Hardware | None = None,
    config: Config | None = None,
) -> tuple[Any, ...]:
    """Layouts for the arguments, in their structure, with the least estimated time for a call.

    Sharded values and `dr.TensorSpec`s keep their layouts, and what is no tensor gets None.
    Variables that the function captures stay as they are; `auto_plan` chooses for those too.

    Args:
        fn: Whatever `dr.function` takes or returns. It is traced, not run.
        args: Nests of tensors, arrays, tf.TensorSpecs and variables.
        memory_limit: The most that `Program.peak_bytes_per_device` may be.
        hardware: The rates by which time is estimated.
        config: The one with which the function will be partitioned.

    Raises:
        LayoutError: If no plan meets the limit. It gives the least memory found.
    """
    passed = [leaf for leaf in tf.nest.flatten(args) if isinstance(_held(leaf), tf.Variable)]
    options: dict[str, Any] = {"memory_limit": memory_limit, "hardware": hardware, "config": config}
    variables = [each for each in passed if not hasattr(_held(each), "layout")]
    return auto_plan(fn, *args, mesh=mesh, variables=variables, **options).arguments


def auto_plan(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mesh,
    memory_limit: float | None = None,
    hardware: Hardware | None = None,
    config: Config | None = None,
    variables: Sequence[Any] | None = None,
) -> Plan:
    """As `auto_layouts`, but chooses for captured variables too, and returns the whole plan.

    Args:
        variables: Those whose layouts are open, even if they are sharded now. By default, every
            plain variable that the function uses.
    """
    mesh = Mesh.convert(mesh)
    checked_options(mesh, memory_limit, hardware)
    if any(isinstance(leaf, _COMPOSITES) for leaf in tf.nest.flatten(args)):
        raise UnsupportedError("A sparse or ragged argument has no layout. Pass its dense parts.")
    function = fn if isinstance(fn, Function) else Function(fn)
    config, arguments = config or function.config, function.arguments(args, {})
    traced, count = trace(function.plain, arguments), len(arguments.tensors)
    graph = pipeline.simplify(traced.graph, config)

    used = {count + index: variable for index, variable in _variables(traced).items()}
    named = {id(_held(variable)): variable for variable in variables or ()}
    free = [i for i in (*range(count), *used) if graph.params[i].layout is None]
    if variables is not None:
        free = [i for i in free if i < count] + [i for i, v in used.items() if id(v) in named]
    for index, variable in used.items():
        param = graph.params[index]
        param.name = getattr(named.get(id(variable)), "path", param.name)
    plan = search(graph, free, mesh, memory_limit=memory_limit, hardware=hardware, config=config)

    layouts = plan.layouts
    chosen = {id(variable): layouts[index] for index, variable in used.items()}

    def layout_of(leaf: Any) -> Layout | None:
        if isinstance(held := _held(leaf), tf.Variable):
            unused = getattr(held, "layout", None) or Layout.replicated(mesh, len(held.shape))
            return chosen.get(id(held), unused)
        return leaf if isinstance(leaf, Layout) else None

    return dataclasses.replace(
        plan,
        arguments=tf.nest.map_structure(layout_of, arguments.rebuild(layouts[:count])[0]),
        captured=tuple((named.get(id(v), v), k) for i, v in used.items() if (k := layouts[i])),
    )


_COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)


def _held(leaf: Any) -> Any:
    """The TensorFlow variable behind a Keras variable; anything else as it is."""
    is_wrapper = hasattr(leaf, "path") and isinstance(getattr(leaf, "value", None), tf.Variable)
    return leaf.value if is_wrapper else leaf


def _variables(traced: Trace) -> dict[int, tf.Variable]:
    """The variables among a function's captures, by their places."""
    plain = {id(variable.handle): variable for variable in traced.concrete.variables}
    found = (
        capture.variable() if isinstance(capture, VariablePieces) else plain.get(id(capture))
        for capture in traced.captures
    )
    return {index: variable for index, variable in enumerate(found) if variable is not None}
