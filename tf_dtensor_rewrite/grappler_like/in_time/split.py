"""Splits a factor in time, with the rules that split it over devices.

The ops are planned and expanded for a mesh whose one axis is time. A block is then a chunk, and
the collectives of that program say what a loop has to do:

    On the mesh                                  In a loop
    x_i = AllScatter(x)                          cuts chunk i out of x
    y_i = Tanh(x_i); p = MatMul(x_i, y_i)        runs these on it
    y = AllGather(y_i)                           puts the chunks side by side
    g = AllReduce(p)                             adds each term to an accumulator
    z = Sqrt(g)                                  runs this afterwards

Uneven chunks are padded and masked as blocks are, and each makes its own part of a random tensor.
"""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.routing import Routing
from tf_dtensor_rewrite.cost.model import traffic_model
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import BLOCK_INDEX, EXCHANGE
from tf_dtensor_rewrite.grappler_like.expand.expand import expand_steps
from tf_dtensor_rewrite.grappler_like.in_time.factor import (
    CUTS_CHUNK,
    Factor,
    has_own_mapping,
    rule_in_time,
)
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import (
    ancestors,
    descendants,
    extract,
    operands_of,
)
from tf_dtensor_rewrite.grappler_like.plan.assignment import assign
from tf_dtensor_rewrite.grappler_like.plan.decisions import Decision
from tf_dtensor_rewrite.grappler_like.plan.divide_op import divide_op
from tf_dtensor_rewrite.grappler_like.plan.scope import Planner, Scope
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import Divided, Version, Whole
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Layout, Mesh

_TIME = ("_time_",)


@dataclasses.dataclass(frozen=True)
class Split:
    """A graph in chunks.

    Attributes:
        chunk: Takes a chunk's index and the graph's parameters, and makes the chunk's parts.
        combinations: For each part, the dimension along which the chunks are joined, or the
            reduction that combines them, such as "Add".
        after: Takes the graph's parameters and the combined parts, and makes the graph's results.
    """

    count: int
    chunk: Graph
    combinations: Sequence[int | str]
    after: Graph


class _TimeMesh(Mesh):
    """An abstract mesh whose name is a kind of device, so that rules imitate that kind."""

    @functools.cached_property
    def device_type(self) -> str:
        return self.name


def split(graph: Graph, factor: Factor, count: int) -> Split | None:
    """Splits a flat graph of ops without effects. None if a chunk would need all the others.

    The values of the new graphs have no layouts.
    """
    program = _expand_in_time(graph, factor, count)
    across = [node for node in program.nodes if _crosses_chunks(node)]
    if any(node.op not in (abstract.ALL_GATHER, abstract.ALL_REDUCE) for node in across):
        return None
    index, params = _take_index(program), program.params
    combined = [node.output for node in across]
    in_chunks = set(descendants([n for n in program.nodes if n not in across], [index]))
    afterwards = set(descendants(program.nodes, combined))
    if not afterwards.isdisjoint([*in_chunks, *across]):
        return None
    parts = [node.inputs[0] for node in across]
    others = [node for node in program.nodes if node not in across]
    after = ancestors(others, program.results)
    assert set(operands_of(after)) <= {*params, *combined}
    return Split(
        count,
        extract(ancestors(others, parts), [index, *params], parts),
        [node.attrs.get("reduce_op") or node.attrs["_join"] for node in across],
        extract(after, [*params, *combined], program.results),
    )


def _expand_in_time(graph: Graph, factor: Factor, count: int) -> Graph:
    """The program for one place on the time axis. Its ops are on the meshes that they came from."""
    mesh = _TimeMesh.abstract({_TIME[0]: count}, name=graph.meshes()[0].device_type)
    copy, sources = graph.copy(), {}
    decisions: dict[Node, Decision] = {}
    for old, new in zip(graph.nodes, copy.nodes):
        new.mesh, new.origin = mesh, dataclasses.replace(old.origin)
        sources[new.origin] = old
        if old in factor.letters:
            decisions[new] = Decision({factor.letters[old]: _TIME}, (), ())
        for value, twin in zip(old.outputs, new.outputs):
            twin.layout = Layout.replicated(mesh, value.rank)
            if value in factor.dims and old in factor.letters:
                twin.layout = twin.layout.with_dim(factor.dims[value], _TIME)

    def whole(values: Sequence[Value]) -> list[Layout | None]:
        return [Layout.replicated(mesh, value.rank) for value in values]

    scope = Scope(copy, Planner(_plan_node, traffic_model(count), decisions))
    plan = scope.plan(whole(copy.params), whole(copy.results))
    program = Graph([value.like() for value in graph.params])
    program.results = expand_steps(Builder(program.nodes), plan, program.params)
    for node in program.nodes:
        source = sources[node.origin]
        node.mesh, node.origin = source.mesh, source.origin
        for value in node.outputs:
            value.layout = None
    return prune(program)


def _plan_node(scope: Scope, node: Node) -> Sequence[Version]:
    mesh, decision = node.mesh, scope.planner.decisions.get(node)
    assert mesh is not None
    if decision and has_own_mapping(node) and (found := rule_in_time(node)):
        choice = assign(found[1], mesh, decision.axes)
        operands = [scope.read(v, layout, "") for v, layout in zip(node.inputs, choice.operands)]
        results = list(map(Version, node.outputs, choice.results))
        scope.steps.append(Divided(operands, results, node, *found, choice))
        return results
    is_from_decomposition = node not in scope.planner.decisions and _is_divided(node)
    if (decision or is_from_decomposition) and (divided := divide_op(scope, node)) is not None:
        return divided
    operands = [scope.read(v, Layout.replicated(mesh, v.rank), "") for v in node.inputs]
    results = [Version(value, Layout.replicated(mesh, value.rank)) for value in node.outputs]
    scope.steps.append(Whole(operands, results, node, node.once, None, ""))
    return results


def _is_divided(node: Node) -> bool:
    return any(value.layout and value.layout.axes for value in (*node.inputs, *node.outputs))


def _crosses_chunks(node: Node) -> bool:
    if node.op == EXCHANGE:
        return isinstance(Routing.of(node).layout.mesh, _TimeMesh)
    return node.op in abstract.KINDS and node.attrs["_axes"] == _TIME


def _take_index(program: Graph) -> Value:
    """Makes the ops that depend on the place along the time axis read a new value for it."""
    index = Value(tf.int32, ())

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.op not in (BLOCK_INDEX, abstract.ALL_SCATTER) or node.attrs["_axes"] != _TIME:
            return None
        if node.op == BLOCK_INDEX:
            return [index]
        sizes = node.output.sizes
        step = b.const([n if dim == node.attrs["_split"] else 0 for dim, n in enumerate(sizes)])
        if node.inputs[0].sizes[node.attrs["_split"]] >= 2**31:
            step = b.cast(step, tf.int64)
        begin = b.Mul(step, b.cast(index, step.dtype))
        return [b.Slice(node.inputs[0], begin, sizes, **{CUTS_CHUNK: True})]

    rewrite_nodes(program, visit, regions=False)
    return index
