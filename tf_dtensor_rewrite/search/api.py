"""What users call: `auto_layouts` and `auto_plan`."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import progress
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.runtime.arguments import Arguments
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.nests import is_composite
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor
from tf_dtensor_rewrite.runtime.tracing import trace
from tf_dtensor_rewrite.search.candidates import checked_options, search
from tf_dtensor_rewrite.search.plan import Plan, variable_name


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
        memory_limit: The most that `Program.peak_bytes_per_device` may be. To let the search
            recompute in order to meet it, give it in the config instead.
        hardware: The rates by which time is estimated.
        config: The one with which the function will be partitioned.

    Raises:
        LayoutError: If no plan meets the limit. It gives the least memory found.
    """
    passed = [leaf for leaf in tf.nest.flatten(args) if isinstance(_held(leaf), tf.Variable)]
    options: dict[str, Any] = {"memory_limit": memory_limit, "hardware": hardware, "config": config}
    variables = [each for each in passed if not hasattr(_held(each), "layout")]
    return auto_plan(fn, *args, mesh=mesh, variables=variables, **options).arguments


@progress.job()
def auto_plan(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mesh,
    memory_limit: float | None = None,
    hardware: Hardware | None = None,
    config: Config | None = None,
    variables: Iterable[Any] | None = None,
) -> Plan:
    """As `auto_layouts`, but chooses for captured variables too, and returns the whole plan.

    Args:
        variables: Those whose layouts are open, even if they are sharded now. By default, every
            plain variable that the function uses. An entry may be a list of variables that are
            to have one layout, such as a weight and then its optimizer's slots. It is read once
            the function has been traced, and has made its variables.
    """
    mesh = Mesh.convert(mesh)
    checked_options(mesh, memory_limit, hardware)
    function = fn if isinstance(fn, Function) else Function(fn)
    config, arguments = config or function.config, function.arguments(args, {})
    with progress.step("Tracing for the layout search"):
        traced = trace(function.plain, arguments)
        graph = pipeline.simplify(traced.graph, config)

    dense, places = _dense(arguments)
    used = traced.captured_variables()
    if variables is None:
        variables = [variable for variable in used.values() if not hasattr(variable, "layout")]
    groups = _groups(variables, used)
    free = {index: index for index in places if graph.params[index].layout is None}
    for variable, indices in groups:
        free |= dict.fromkeys(indices, indices[0])
        graph.params[indices[0]].name = variable_name(variable)
    plan = search(graph, free, mesh, memory_limit=memory_limit, hardware=hardware, config=config)
    pinned = [(variable, [index]) for index, variable in used.items() if index not in free]

    def described(plan: Plan) -> Plan:
        """The plan with its layouts in terms of the user's arguments and variables."""
        layouts = plan.layouts
        chosen = {id(variable): layouts[index] for index, variable in used.items()}

        def layout_of(leaf: Any) -> Layout | None:
            if isinstance(held := _held(leaf), tf.Variable):
                unused = getattr(held, "layout", None) or Layout.replicated(mesh, len(held.shape))
                return chosen.get(id(held), unused)
            return leaf if isinstance(leaf, Layout) else None

        given = dense.rebuild([layouts[index] for index in places])[0]
        placed = tuple((v, k) for v, indices in groups + pinned if (k := layouts[indices[0]]))
        return dataclasses.replace(
            plan, arguments=tf.nest.map_structure(layout_of, given), variables=placed
        )

    return plan.map(described)


def _dense(arguments: Arguments) -> tuple[Arguments, list[int]]:
    """The arguments without sparse and ragged tensors, and the places of the tensors left."""

    def is_in_parts(leaf: Any) -> bool:
        return is_composite(leaf) and not isinstance(leaf, ShardedTensor)

    args = arguments.nest[0]
    composites = list(filter(is_in_parts, tf.nest.flatten(args)))
    parts = collections.Counter(map(id, tf.nest.flatten(composites, expand_composites=True)))
    places = []
    for index, tensor in enumerate(arguments.tensors):
        parts[id(tensor)] -= 1
        places += [index] * (parts[id(tensor)] < 0)
    dense = tf.nest.map_structure(lambda leaf: None if is_in_parts(leaf) else leaf, args)
    return Arguments(dense, {}), places


def _held(leaf: Any) -> Any:
    """The TensorFlow variable behind a Keras variable; anything else as it is."""
    is_wrapper = hasattr(leaf, "path") and isinstance(getattr(leaf, "value", None), tf.Variable)
    return leaf.value if is_wrapper else leaf


def _groups(
    variables: Iterable[Any], used: Mapping[int, tf.Variable]
) -> list[tuple[Any, list[int]]]:
    """For each entry that the function uses, its first variable and the places of all."""
    places = {id(variable): index for index, variable in used.items()}
    groups = []
    for entry in variables:
        members = list(entry) if isinstance(entry, list | tuple) else [entry]
        held = list(map(_held, members))
        if not all(isinstance(v, tf.Variable) and v.shape == held[0].shape for v in held):
            raise ValueError(
                f"`variables` holds {entry!r}. Give variables, or lists of variables of one shape."
            )
        if indices := [places.pop(id(each)) for each in held if id(each) in places]:
            groups.append((members[0], indices))
    return groups
