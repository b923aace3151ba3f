"""The search: finds the fastest plan for a graph that fits a limit on memory.

It has two sources of candidates. Data parallelism and FSDP, in `uniform.py`, give only the
parameters' layouts, and propagation does the rest. The solver gives whole plans, with a decision
for every op: `problem.py` states the decisions and their costs, `sharing.py` lets repeated layers
share them, and `solver.py` solves for one mesh axis at a time. The judge lowers each candidate, and
its program's time and memory decide.

For example, take a training step of `tanh(x @ w1) @ w2` with a batch of 8, a width of 1,024 and
8,192 hidden units, on 4 devices. Data parallelism all-reduces both gradients, and receives 96 MiB.
The solver sees that if the axis goes to the hidden factor in all five products, the only move that
costs anything is the sum of the second product, at 48 KiB. That is Megatron's plan, and it wins.
If it did not fit, memory would get a price, which bisection raises until a plan does.
With `Config.memory_limit`, the fastest plans that were too large are also tried with recomputation.
"""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping

from tf_dtensor_rewrite import progress
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.cost.units import in_bytes
from tf_dtensor_rewrite.errors import LayoutError, MemoryLimitError
from tf_dtensor_rewrite.graph import Graph, Value
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.plan.assign_meshes import assign_meshes
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.search.judge import Judge, Verdict, with_layouts
from tf_dtensor_rewrite.search.plan import Plan
from tf_dtensor_rewrite.search.prices import Prices
from tf_dtensor_rewrite.search.problem import state_problem
from tf_dtensor_rewrite.search.roles import find_batch, find_state
from tf_dtensor_rewrite.search.sharing import share_layers
from tf_dtensor_rewrite.search.solver import Solver, Terms
from tf_dtensor_rewrite.search.uniform import uniform_layouts

_PRICE_RANGE = (-3.0, 3.0)
"""Powers of ten: how many times the step's own time the whole memory limit may be worth."""

_BISECTIONS = 4

_FITTED_CANDIDATES = 3

_SMALL_GRAPH = 2000
"""Up to this many ops, lowering is so quick that every variant is tried."""


@progress.step("Searching layouts")
def search(
    graph: Graph,
    free: Mapping[int, int],
    mesh: Mesh,
    *,
    memory_limit: float | None = None,
    hardware: Hardware | None = None,
    config: Config | None = None,
) -> Plan:
    """The fastest plan found for a simplified graph, which is left as it is.

    Args:
        free: The index of each parameter whose layout is to be chosen, with that of the one
            whose layout it shares: mostly its own.
    """
    config = config or Config()
    limit, hardware = checked_options(mesh, memory_limit, hardware)
    may_recompute, limit = config.memory_limit is not None, min(limit, config.memory_limit or limit)
    config = dataclasses.replace(config, after_pass=None, memory_limit=None)
    graph, free = _open_params(graph, free, mesh)
    params = {index: graph.params[index] for index in free.values()}
    judge = Judge(graph, mesh, limit, hardware, config, free, find_state(graph))
    inputs = [i for i, value in params.items() if i not in judge.state and not value.is_resource]
    batch = find_batch(graph, inputs)
    is_small = sum(1 for _ in graph.walk()) <= _SMALL_GRAPH
    for layouts in uniform_layouts(params, batch, mesh, config):
        judge.consider_layouts(layouts)
    if params:
        _consider_solutions(judge, batch, thorough=is_small)
    if judge.best is None:
        judge.consider_layouts(
            {i: Layout.replicated(mesh, value.rank) for i, value in params.items()}
        )
    elif judge.best[0].solution:  # The same layouts may do as well without its decisions.
        judge.consider_layouts(judge.best[0].layouts)
    if may_recompute:
        judge.reconsider_in_time(_FITTED_CANDIDATES)
    return _plan(judge)


def _consider_solutions(judge: Judge, batch: Collection[int], *, thorough: bool) -> None:
    """Solves with set roles for the axes, then freely, then with a price on memory if need be."""
    mesh, config = judge.mesh, judge.config
    prepared = pipeline.run(judge.graph.copy(), pipeline.PREPARE, pipeline.Job(config, mesh))
    problem = share_layers(state_problem(prepared, mesh, judge.free, judge.state))
    solver = Solver(problem, Prices(mesh, judge.hardware, config), batch)

    def solve(terms: Terms) -> Verdict | None:
        with progress.step(f"Solving for candidate {judge.lowered + 1}"):
            solution = solver.solve(terms)
        verdict = judge.consider_solution(solution)
        if verdict and thorough:
            judge.consider_layouts(verdict.layouts)
        return verdict

    axes = [index for index, size in enumerate(mesh.axes.values()) if size > 1]
    for first in range(len(axes)):
        order = axes[first:] + axes[:first]
        # Giving all of several axes to the weights is by far the slowest program to solve.
        fewest_data_axes = 0 if not first and (thorough or len(axes) == 1) else 1
        for count in range(fewest_data_axes, len(order)):
            solve(Terms(order, data_axes=order[:count]))
        fastest = solve(Terms(order)) if thorough or not first else None
        if fastest is None or judge.fits(fastest):
            continue
        best = judge.best and judge.best[0]
        if not thorough and best and judge.fits(best) and best.seconds <= fastest.seconds:
            continue  # A price on memory would only slow the solver's plan down further.
        low, high = _PRICE_RANGE
        for _ in range(_BISECTIONS if thorough else _BISECTIONS - 1):
            power = (low + high) / 2
            verdict = solve(Terms(order, 10**power * fastest.seconds / judge.memory_limit))
            low, high = (low, power) if judge.fits(verdict) else (power, high)


def checked_options(
    mesh: Mesh, memory_limit: float | None, hardware: Hardware | None
) -> tuple[float, Hardware]:
    """The limit and the hardware with their defaults, or a refusal of what makes no sense."""
    limit = math.inf if memory_limit is None else memory_limit
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) > 0:
        raise LayoutError(f"memory_limit is {limit!r}; give the bytes a device may hold, as 16e9.")
    if not isinstance(hardware := hardware or Hardware(), Hardware):
        raise ValueError(f"hardware is {hardware!r}; give a Hardware(bandwidth=..., flops=...).")
    hardware.check_axes(mesh)
    return float(limit), hardware


def _open_params(graph: Graph, free: Mapping[int, int], mesh: Mesh) -> tuple[Graph, dict[int, int]]:
    """The graph with its free parameters replicated, and those of them that can lie on the mesh.

    One that is used on another mesh, or whose rank is unknown, stays an ordinary tensor.
    """
    graph = with_layouts(graph, dict.fromkeys(free))
    probe = assign_meshes(graph.copy(), mesh)
    users = probe.users()

    def is_open(value: Value) -> bool:
        holds_data = not value.is_handle or (value.is_resource and value.content is not None)
        is_here = all(node.mesh == mesh for node in users[value])
        return holds_data and value.shape is not None and is_here

    opened = [index for index in sorted(free) if is_open(probe.params[index])]
    whole = {index: Layout.replicated(mesh, graph.params[index].rank) for index in opened}
    return with_layouts(graph, whole), {i: free[i] if free[i] in whole else i for i in opened}


def _plan(judge: Judge) -> Plan:
    if judge.best is None:
        assert judge.refusal is not None
        raise judge.refusal
    verdict, program = judge.best
    if not judge.fits(verdict):
        least = int(min(verdict.peak_bytes, judge.least_bytes))
        raise MemoryLimitError(
            f"No layouts were found that meet the memory limit of {judge.memory_limit:.0f} bytes a "
            f"device on {judge.mesh}. The least memory found is {least} bytes "
            f"({in_bytes(least)}). Raise the limit, use more devices or a smaller "
            "batch, or pin fewer layouts.",
            least,
        )
    plan = Plan(judge.mesh, program, verdict.seconds)
    if verdict.solution is None:
        return plan
    alternative = None
    if judge.best_portable and judge.fits(judge.best_portable[0]):
        alternative = Plan(judge.mesh, judge.best_portable[1], judge.best_portable[0].seconds)
    return dataclasses.replace(
        plan, solver_seconds=verdict.solution.seconds, alternative=alternative
    )
