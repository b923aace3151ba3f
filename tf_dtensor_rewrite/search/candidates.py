"""The search: proposes layouts for a graph's parameters, and returns those that are judged best."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.graph import Graph, Value
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.assign_meshes import assign_meshes
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.report.units import in_bytes
from tf_dtensor_rewrite.search.hardware import Hardware
from tf_dtensor_rewrite.search.judge import Judge, Verdict, with_layouts
from tf_dtensor_rewrite.search.plan import Plan
from tf_dtensor_rewrite.search.prices import Prices
from tf_dtensor_rewrite.search.problem import state_problem
from tf_dtensor_rewrite.search.sharing import share_layers
from tf_dtensor_rewrite.search.solver import Solver
from tf_dtensor_rewrite.search.state import find_state
from tf_dtensor_rewrite.search.uniform import uniform_layouts

_PREPARE = pipeline.PARTITION[: pipeline.PARTITION.index("propagate_layouts")]

_PRICE_RANGE = (-3.0, 3.0)
"""Powers of ten: how many times the step's own time the whole memory limit may be worth."""

_BISECTIONS = 4


def search(
    graph: Graph,
    free: Collection[int],
    mesh: Mesh,
    *,
    memory_limit: float | None = None,
    hardware: Hardware | None = None,
    config: Config | None = None,
) -> Plan:
    """The fastest plan found for a simplified graph, which is left as it is.

    Args:
        free: The indices of the parameters whose layouts are to be chosen.
    """
    limit, hardware = checked_options(mesh, memory_limit, hardware)
    config = dataclasses.replace(config or Config(), after_pass=None)
    graph, params = _open_params(graph, free, mesh)
    judge = Judge(graph, mesh, limit, hardware, config, find_state(graph))
    prices = Prices(mesh, hardware, config)
    prepared = pipeline.run(graph.copy(), _PREPARE, pipeline.Job(config, mesh))
    solver = Solver(share_layers(state_problem(prepared, mesh, params, judge.state)), prices)

    def solve(order: Sequence[int], byte_price: float) -> Verdict | None:
        layouts = solver.solve(order, byte_price)
        return judge.consider({index: layouts[index] for index in params})

    for layouts in uniform_layouts(params, judge.state, prices, saving=False):
        judge.consider(layouts)
    axes = [index for index, size in enumerate(mesh.axes.values()) if size > 1]
    for order in [axes[first:] + axes[:first] for first in range(len(axes))]:
        if (fastest := solve(order, 0)) and not judge.fits(fastest):
            low, high = _PRICE_RANGE
            for _ in range(_BISECTIONS):
                power = (low + high) / 2
                fits = judge.fits(solve(order, 10**power * fastest.seconds / limit))
                low, high = (low, power) if fits else (power, high)
    for layouts in uniform_layouts(params, judge.state, prices, saving=True):
        judge.consider(layouts)
    if judge.best is None:
        judge.consider({i: Layout.replicated(mesh, value.rank) for i, value in params.items()})
    return _plan(judge)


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


def _open_params(
    graph: Graph, free: Collection[int], mesh: Mesh
) -> tuple[Graph, Mapping[int, Value]]:
    """The free parameters that can lie on the mesh, and the graph with each of them replicated.

    One that is used on another mesh, or whose rank is unknown, stays an ordinary tensor.
    """
    graph = graph.copy()
    for index in free:
        graph.params[index].layout = None
    probe = assign_meshes(graph.copy(), mesh)
    users = probe.users()
    params = {}
    for index in sorted(free):
        value, meshes = graph.params[index], {node.mesh for node in users[probe.params[index]]}
        holds_data = not value.is_handle or (value.is_resource and value.content is not None)
        if holds_data and value.shape is not None and meshes <= {mesh}:
            params[index] = value
    whole = {index: Layout.replicated(mesh, value.rank) for index, value in params.items()}
    return with_layouts(graph, whole), params


def _plan(judge: Judge) -> Plan:
    if judge.best is None:
        assert judge.refusal is not None
        raise judge.refusal
    verdict, program = judge.best
    if not judge.fits(verdict):
        raise LayoutError(
            f"No layouts were found that meet the memory limit of {judge.memory_limit:.0f} bytes a "
            f"device on {judge.mesh}. The least memory found is {verdict.peak_bytes} bytes "
            f"({in_bytes(verdict.peak_bytes)}). Raise the limit, use more devices or a smaller "
            "batch, or pin fewer layouts."
        )
    return Plan(judge.mesh, program, verdict.seconds)
