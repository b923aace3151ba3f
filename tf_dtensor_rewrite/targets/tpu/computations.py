"""Divides a per-device program into what the host runs and the computations that TPU cores run.

    n = Read(plain); y = MatMul(x, w); z = Mul(y, n); Assign(plain, Sum(z))
    ->  n = Read(plain); s = Call[computation](x, w, n); Assign(plain, s)

The host keeps plain variables, other meshes, strings, and the ops whose meaning XLA would change.
Most programs have none of these, and are one computation. A loop that holds such an op runs on the
host, and has computations in its body.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.routing import Routing
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import CALLS
from tf_dtensor_rewrite.graph.ops import EXCHANGE
from tf_dtensor_rewrite.graph.outline import outline
from tf_dtensor_rewrite.grappler_like.cluster.levels import find_clusters
from tf_dtensor_rewrite.grappler_like.lower.order_effects import order_effects
from tf_dtensor_rewrite.targets.tpu import philox
from tf_dtensor_rewrite.targets.tpu.substitutes import substitute

CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")
"""Ops that XLA compiles to nothing, so that they would never raise."""

Cores = tuple[str, ...]
"""The TPU cores that run a node together, in replica order. It is empty for the host."""


def outline_computations(program: Graph) -> Graph:
    """The program with a call in place of each computation."""
    if not any(mesh.device_type == "TPU" for mesh in program.meshes()):
        return program
    program = substitute(program)
    outlined = _outline_copy(program, lists_on_host=False)
    # A tensor list cannot enter or leave the cores. If one would, the host keeps them all.
    if any(node.op in CALLS and _touches_list(node) for node in outlined.walk()):
        return _outline_copy(program, lists_on_host=True)
    return outlined


def cores_of(node: Node, lists_on_host: bool = False) -> Cores:
    """Where a node runs."""
    assert node.mesh is not None
    cores = node.mesh.devices
    if node.mesh.device_type != "TPU" or node.once or needs_the_host(node):
        return ()
    if node.op in CHECKS or philox.differs_under_xla(node):
        return ()
    if lists_on_host and _touches_list(node):
        return ()
    layouts = [layout for layout, _ in Routing.of(node).sources] if node.op == EXCHANGE else []
    for region in node.regions:
        layouts += [value.layout for value in region.params + region.results if value.layout]
        if any(cores_of(inner, lists_on_host) != cores for inner in region.nodes):
            return ()
    return cores if all(layout.mesh.devices == cores for layout in layouts) else ()


def needs_the_host(node: Node) -> bool:
    """Whether an op makes or uses a value that the cores cannot hold.

    Those are strings, as in `tf.print`, and resources outside every mesh, such as plain variables.
    """
    values = node.inputs + node.outputs
    return any(v.dtype == tf.string or (v.is_resource and not v.layout) for v in values)


def _touches_list(node: Node) -> bool:
    return any(value.dtype == tf.variant for value in node.inputs + node.outputs)


def _outline_copy(program: Graph, lists_on_host: bool) -> Graph:
    program, place = program.copy(), functools.partial(cores_of, lists_on_host=lists_on_host)
    places = set(map(place, program.nodes))
    is_one_computation = len(places) <= 1 and () not in places
    if is_one_computation:  # Even what is only passed on or constant comes out of strategy.run.
        b = Builder(program.nodes)
        program.results = [_computed(b, value) for value in program.results]
    return _outline(order_effects(program), place, keep_trivial=is_one_computation)


def _computed(b: Builder, value: Value) -> Value:
    """A result as the output of an op on its mesh, if it is a parameter or a constant."""
    is_computed = value.node is not None and value.node.op != "Const"
    if value.layout is None or value.is_handle or value.dtype == tf.string or is_computed:
        return value
    b.mesh = value.layout.mesh
    copy = Value(value.dtype, value.shape, layout=value.layout)
    return b.add("Identity", [value], {"T": value.dtype}, [copy]).output


def _outline(graph: Graph, place: Callable[[Node], Cores], *, keep_trivial: bool) -> Graph:
    on_cores = {n: cores for n in graph.nodes if n.op != "Const" and (cores := place(n))}
    for node in graph.nodes:
        if node not in on_cores:
            for region in node.regions:
                _outline(region, place, keep_trivial=False)
    computations = [
        cluster
        for cluster in find_clusters(graph.nodes, on_cores)
        if keep_trivial or not all(map(_is_trivial, cluster))
    ]
    return outline(graph, computations, compiled=True)


def _is_trivial(node: Node) -> bool:
    """Whether the host does this for less than it costs to start the cores."""
    values = node.inputs + node.outputs
    if node.regions or node.op in abstract.KINDS or any(value.is_handle for value in values):
        return False
    return node.op == "Identity" or all(value.is_static and value.size <= 1 for value in values)
