"""Checks the structure of a ShardingPlan. A failure is a fault of the planner, not of the user."""

from collections.abc import Iterator, Sequence

from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import (
    ControlFlow,
    Decomposed,
    Divided,
    Op,
    PerDevice,
    Reshard,
    ShardingPlan,
    Step,
    Version,
    Whole,
)
from tf_dtensor_rewrite.rules.routes import RoutingRule


def verify_plan(plan: ShardingPlan) -> ShardingPlan:
    """Raises an AssertionError unless each step gets existing versions in layouts that suit it."""
    made = set(plan.params)
    for step in plan.steps:
        problems = _problems(step) if made.issuperset(step.operands) else ["an operand is not made"]
        for problem in problems:
            origin = step.node.origin if isinstance(step, Op) else "a reshard"
            raise AssertionError(f"The sharding plan is not sound at {origin}: {problem}.")
        made.update(step.results)
    if not made.issuperset(plan.results):
        raise AssertionError("The sharding plan is not sound: a result is not made.")
    return plan


def _problems(step: Step) -> Iterator[str]:
    match step:
        case Divided():
            yield from _division_problems(step)
        case Reshard():
            if any(operand.value.shape != step.results[0].value.shape for operand in step.operands):
                yield "it changes the shape of its value"
            if step.results[0].value.variation and not step.results[0].value.is_handle:
                yield "it moves a value that each device has for itself"
        case Whole():
            for version in step.operands:
                layout = None if version.value.is_handle else version.layout
                if layout and (layout.axes or layout.pending):
                    yield "an operand is not whole"
        case PerDevice():
            if any(version.value.is_resource and version.layout for version in step.operands):
                yield "a device uses a sharded variable by itself"
        case Decomposed():
            verify_plan(step.parts)
            if not _lie_alike(step.operands, step.parts.params):
                yield "its parts expect other layouts"
        case ControlFlow():
            yield from _control_flow_problems(step)


def _division_problems(step: Divided) -> Iterator[str]:
    routed = step.rule.rows if isinstance(step.rule, RoutingRule) else ""
    axes = [a for factor, axes in step.assignment.axes.items() if factor != routed for a in axes]
    if len(set(axes)) < len(axes) or not step.assignment.axes.keys() <= step.factors.sizes.keys():
        yield "an axis shards two factors, or a factor that must stay whole"
    for index, (version, needed) in enumerate(zip(step.operands, step.assignment.operands)):
        if version.value.is_handle or version.layout == needed:
            continue
        if version.layout is None or version.layout.dims != needed.dims:
            yield f"operand {index} does not lie as its factors do"
        elif version.layout.pending and index not in step.rule.linear:
            yield f"operand {index} is a partial sum, but the op is not linear in it"


def _control_flow_problems(step: ControlFlow) -> Iterator[str]:
    is_loop = step.node.op in LOOPS
    for region in step.regions:
        verify_plan(region)
        if not _lie_alike(step.operands if is_loop else step.operands[1:], region.params):
            yield "a region expects other layouts"
    for region in step.regions[1:] if is_loop else step.regions:
        if not _lie_alike(region.results, step.results):
            yield "a region returns other layouts"


def _lie_alike(these: Sequence[Version], those: Sequence[Version]) -> bool:
    """Ranks and meshes may differ where a shape is unknown or a value is on no mesh."""

    def division(version: Version) -> object:
        layout = None if version.value.is_handle else version.layout
        return layout if layout and (layout.axes or layout.pending) else None

    return list(map(division, these)) == list(map(division, those))
