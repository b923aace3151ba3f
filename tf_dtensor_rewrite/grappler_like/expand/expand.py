"""Builds the ops of each step of a ShardingPlan. Nothing is decided here."""

import dataclasses
from collections.abc import Sequence

from tf_dtensor_rewrite.collectives import abstract, planner
from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.graph import Builder, Graph, Value
from tf_dtensor_rewrite.graph.ir import BRANCHES, LOOPS
from tf_dtensor_rewrite.grappler_like.expand.containers import expand_container_op
from tf_dtensor_rewrite.grappler_like.expand.ops import (
    expand_divided,
    expand_whole,
    local_layout,
    local_value,
)
from tf_dtensor_rewrite.grappler_like.expand.per_device import expand_per_device
from tf_dtensor_rewrite.grappler_like.expand.spmd_program import SpmdProgram, verify_program
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import (
    ControlFlow,
    Decomposed,
    Divided,
    OnContainer,
    Op,
    PerDevice,
    Reshard,
    ShardingPlan,
    Step,
    Whole,
)
from tf_dtensor_rewrite.layouts import Layout


def expand(plan: ShardingPlan) -> SpmdProgram:
    """The per-device program. Its parameters and results keep their layouts, with local shapes."""
    return verify_program(SpmdProgram(_function(plan)))


def _function(
    plan: ShardingPlan, sizes: Sequence[Value] = (), ports: Sequence[Value] = ()
) -> Graph:
    """The graph of a plan.

    Args:
        sizes: For a region, those of the graph around it, which it takes after its operands.
        ports: For a region, the values that its results become.
    """
    b = Builder()
    own = [local_value(version.value, version.layout) for version in plan.params]
    params = own + [local_value(size, size.layout) for size in sizes]
    b.symbols = {param.symbol: param for param in params if param.symbol}
    results = expand_steps(b, plan, own)
    ends = zip(results, plan.results, ports or [version.value for version in plan.results])
    results = [_labelled(b, local, local_layout(port, end.layout)) for local, end, port in ends]
    whole = plan.graph
    return Graph(params, b.nodes, results, [], whole.name, whole.attrs, whole.library)


def expand_steps(b: Builder, plan: ShardingPlan, params: Sequence[Value]) -> list[Value]:
    """Adds a plan's ops to a builder, given its local parameters. Returns its local results."""
    local = dict(zip(plan.params, params, strict=True))
    for step in plan.steps:
        if isinstance(step, Op):
            b.at(step.node)
        outputs = _expand_step(b, step, [local[version] for version in step.operands])
        for version, value in zip(step.results, outputs, strict=True):
            local[version] = value
            # A parameter without a layout stays plain, and a reshard leaves a handle alone.
            # A device's own value has no layout but where it enters or leaves a region.
            is_labelled = isinstance(step, Op) or not value.is_handle
            if value.node and is_labelled and not version.value.variation:
                value.layout = value.layout or version.layout
    return [local[version] for version in plan.results]


def _expand_step(b: Builder, step: Step, inputs: list[Value]) -> Sequence[Value]:
    match step:
        case Divided():
            return expand_divided(b, step, inputs)
        case Whole():
            return expand_whole(b, step, inputs)
        case Reshard():
            return [_reshard(b, step, inputs)]
        case Decomposed():
            return expand_steps(b, step.parts, inputs)
        case PerDevice():
            return expand_per_device(b, step.node, inputs)
        case OnContainer():
            return expand_container_op(b, step.node, inputs)
        case ControlFlow():
            return _control_flow(b, step, inputs)
    raise TypeError(f"Unknown step {step!r}.")


def _reshard(b: Builder, step: Reshard, inputs: list[Value]) -> Value:
    value, target = step.results[0].value, step.results[0].layout
    if value.is_handle or target is None:
        return inputs[0]
    b.mesh, b.origin, start = target.mesh, step.origin, len(b.nodes)
    if step.operands:
        block = Block(inputs[0], step.operands[0].layout or target.whole(), value.dims)
    else:
        block = Block(b.const(value.const, value.dtype), target.whole(), value.sizes)
    local = planner.reshard(b, block, target).value
    abstract.explain(b.nodes[start:], step.why)
    return local


def _control_flow(b: Builder, step: ControlFlow, inputs: list[Value]) -> list[Value]:
    node = step.node
    if node.op in BRANCHES:
        inputs[0] = _labelled(b, inputs[0], step.operands[0].layout)
    outputs = [local_value(version.value, version.layout) for version in step.results]
    sizes = list(b.symbols.values())
    ports = [version.value for version in step.results]
    cond = step.regions[0] if node.op in LOOPS else None
    regions = tuple(_function(each, sizes, () if each is cond else ports) for each in step.regions)
    carried = []
    if sizes and node.op in LOOPS:
        regions[1].results += regions[1].params[-len(sizes) :]
        carried = [size.like() for size in sizes]
    b.at(node).add(node.op, inputs + sizes, node.attrs, outputs + carried, regions)
    return outputs


def _labelled(b: Builder, local: Value, layout: Layout | None) -> Value:
    """A local value that tells its layout, as results and predicates must.

    One local value may serve for several layouts, as a constant does. Then this is a copy of it.
    """
    if local.layout != layout and (local.layout or local.node is None):
        b.mesh = layout.mesh if layout else b.mesh
        copy = dataclasses.replace(local.like(), layout=layout)
        return b.add("Identity", [local], {"T": local.dtype}, [copy]).output
    local.layout = layout
    return local
