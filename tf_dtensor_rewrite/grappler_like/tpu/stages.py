"""Parts a per-device program into what the host runs and the stages that the TPU cores run.

    n = Read(plain); y = MatMul(x, w); z = Mul(y, n); Assign(plain, Sum(z))
    ->  n = Read(plain); s = Stage(x, w, n); Assign(plain, s)

The host keeps plain variables, other meshes, and the ops whose meaning XLA would change. Most
programs have none of these, and are one stage. A loop with such an op has stages in its body.
"""

import collections
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.exchange import Routing
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ir import CALLS
from tf_dtensor_rewrite.graph.ops import EXCHANGE
from tf_dtensor_rewrite.graph.outline import outline
from tf_dtensor_rewrite.grappler_like.order_effects import order_effects
from tf_dtensor_rewrite.grappler_like.tpu import philox

CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")
"""Ops that XLA compiles to nothing, so that they would never raise."""

Cores = tuple[str, ...]
"""The TPU cores that run a node together, in replica order. None of them stands for the host."""


def cores_of(node: Node) -> Cores:
    """Where a node runs."""
    assert node.mesh is not None
    cores = node.mesh.devices
    if node.mesh.device_type != "TPU" or node.once or uses_host_resource(node):
        return ()
    if node.op in CHECKS or philox.differs_under_xla(node):
        return ()
    layouts = [layout for layout, _ in Routing.of(node).sources] if node.op == EXCHANGE else []
    for region in node.regions:
        layouts += [value.layout for value in region.params + region.results if value.layout]
        if any(cores_of(inner) != cores for inner in region.nodes):
            return ()
    return cores if all(layout.mesh.devices == cores for layout in layouts) else ()


def uses_host_resource(node: Node) -> bool:
    """Whether an op makes or uses a resource outside every mesh, such as a plain variable."""
    return any(v.is_resource and not v.layout for v in node.inputs + node.outputs)


def outline_stages(program: Graph) -> list[Node]:
    """Replaces each stage by a call, in place, and returns those calls."""
    is_one_stage = len(places := set(map(cores_of, program.nodes))) <= 1 and () not in places
    if is_one_stage:  # Even what is only passed on or constant comes out of strategy.run.
        b = Builder(program.nodes)
        program.results = [_passed_on(b, value) for value in program.results]
    return _outline(order_effects(program), keep_trivial=is_one_stage)


def _passed_on(b: Builder, value: Value) -> Value:
    if value.layout is None or value.is_handle or (value.node and value.node.op != "Const"):
        return value
    b.mesh = value.layout.mesh
    copy = Value(value.dtype, value.shape, layout=value.layout)
    return b.add("Identity", [value], {"T": value.dtype}, [copy]).output


def _outline(graph: Graph, *, keep_trivial: bool) -> list[Node]:
    places = {node: cores_of(node) for node in graph.nodes if node.op != "Const"}
    calls = [
        call
        for node, cores in places.items()
        for region in (() if cores else node.regions)
        for call in _outline(region, keep_trivial=False)
    ]
    stages = [
        stage for stage in _stages(places) if keep_trivial or not all(map(_is_trivial, stage))
    ]
    for node in outline(graph, stages, compiled=True).nodes:
        if node.op in CALLS:
            _check_border(node)
            calls.append(node)
    return calls


def _stages(places: dict[Node, Cores]) -> Sequence[list[Node]]:
    """The host and each set of cores take turns, and a node goes in the first turn that it can."""
    players = list(dict.fromkeys([(), *places.values()]))
    turns: dict[Node | None, int] = {}
    stages = collections.defaultdict(list)
    for node, cores in places.items():
        needs = [*(value.node for value in node.inputs), *node.controls]
        ready = max((turns.get(need, 0) for need in needs), default=0)
        turns[node] = ready + (players.index(cores) - ready) % len(players)
        if cores:
            stages[turns[node]].append(node)
    return list(stages.values())


def _is_trivial(node: Node) -> bool:
    """Whether the host does this for less than it costs to start the cores."""
    values = node.inputs + node.outputs
    if node.regions or node.op in abstract.KINDS or any(value.is_handle for value in values):
        return False
    return node.op == "Identity" or all(value.is_static and value.size <= 1 for value in values)


def _check_border(call: Node) -> None:
    for value in call.inputs + call.outputs:
        if value.dtype in (tf.variant, tf.string):
            raise UnsupportedError(
                f"A {value.dtype.name} value near {call.origin} would pass between the TPU and its "
                "host, which a string, a tensor list or an optional cannot. Take plain variables, "
                "checks and stateful random ops out of the loops and branches that use it."
            )
