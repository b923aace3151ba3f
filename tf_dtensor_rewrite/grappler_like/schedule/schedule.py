"""Schedule: when each op of a per-device program runs."""

import dataclasses
from collections.abc import Mapping, Sequence

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.grappler_like.expand.spmd_program import SpmdProgram
from tf_dtensor_rewrite.grappler_like.schedule.hold_back import hold_back
from tf_dtensor_rewrite.grappler_like.schedule.limit_gradients import limit_gradients
from tf_dtensor_rewrite.grappler_like.schedule.order_ops import OpOrder
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.targets.protocol import Target


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A per-device program in the order in which it is meant to run.

    The report takes the lifetime of each buffer from this order, and GPUs start their collectives
    in it. TensorFlow itself runs an op as soon as it can, so wherever the plan's memory depends on
    an op not starting early, the op has a control edge, which every target enforces.

    Attributes:
        graph: The ops in order. `Node.controls` holds the edges.
        buckets: For each collective that is a bucket, the ones that it replaces.
        effects: The edges of the program, which the order must respect.
    """

    graph: Graph
    buckets: Mapping[Node, Sequence[Node]]
    effects: Mapping[Node, Sequence[Node]]


def schedule(program: SpmdProgram, target: Target) -> Schedule:
    """Orders a program and each of its regions, in place."""
    graph = program.graph
    for node in graph.nodes:
        for region in node.regions:
            schedule(SpmdProgram(region), target)
    if not program.collectives:
        hold_back(graph.nodes)
        return Schedule(graph, {}, program.effects)
    order = OpOrder(program, target.shares_memory)
    limit_gradients(order.nodes, order.dependencies.gradient_makers, order.gathers)
    hold_back(order.nodes)
    graph.nodes = order.nodes
    return verify_schedule(
        Schedule(prune(graph) if order.buckets else graph, order.buckets, program.effects)
    )


def verify_schedule(schedule: Schedule) -> Schedule:
    """Raises an AssertionError unless each op comes once, and after everything that it needs."""
    done: set[Node] = set()
    for node in schedule.graph.nodes:
        if node in done or not done.issuperset([*node.needs, *schedule.effects.get(node, ())]):
            raise AssertionError(f"The schedule is not sound: {node.origin} is out of order.")
        done.add(node)
    if not done.issuperset(value.node for value in schedule.graph.results if value.node):
        raise AssertionError("The schedule is not sound: a result is not made.")
    return schedule
